import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, both_raise, normal

raw = tf.raw_ops


def cepstra(audio, rate=16000):
    power = raw.AudioSpectrogram(input=audio, window_size=200, stride=90, magnitude_squared=True)
    return raw.Mfcc(spectrogram=power, sample_rate=rate, dct_coefficient_count=10)


def test_spectrogram_and_mfcc():
    def features(audio):
        return raw.AudioSpectrogram(input=audio, window_size=64, stride=70), cepstra(audio)

    agrees(features, normal(600, 2), also=[(normal(200, 1),)], shapes=["open"])


def test_mfcc_at_a_rate_that_data_gives(on_host):
    rates = [np.int32(rate) for rate in (8000, 22050, 44100)]
    agrees(cepstra, normal(400, 1), rates[0], also=[(normal(400, 1), rate) for rate in rates], shapes=["open"])
    agrees(cepstra, normal(150, 1), rates[0])


def test_greedy_decoding():
    def decode(logits, lengths):
        options = [{"merge_repeated": True}, {"blank_index": 0}]
        return [raw.CTCGreedyDecoder(inputs=logits, sequence_length=lengths, **option) for option in options]

    agrees(decode, normal(9, 3, 4), np.array([9, 0, 5], np.int32), shapes=["open"])


@pytest.mark.parametrize(("width", "merge"), [(2, True), (3, False), (20, False)])
def test_beam_search(on_host, width, merge):
    def decode(logits, lengths):
        return raw.CTCBeamSearchDecoder(
            inputs=logits, sequence_length=lengths, beam_width=width, top_paths=2, merge_repeated=merge
        )

    agrees(decode, normal(14, 30, 5), np.arange(30, dtype=np.int32) % 14 + 1, shapes=["open"])
    both_raise(decode, normal(3, 1, 5), np.array([4], np.int32), match="length", shapes=["open"])
