"""tensorflow-text's tokenisers give the same tokens and offsets."""

import io
import random

import numpy as np
import pytest
import sentencepiece
import tensorflow as tf
import tensorflow_text as text
from support import backends
from support.serving import serves_alike

VOCABULARY = ["[PAD]", "[UNK]", "[unused1]", "##", *"abkiln,!中é", *(f"##{piece}" for piece in [*"abkns", "iln", "é"])]
VOCABULARY += ["kiln", "ab", "strasse", "fire", "can't"]
PARTS = [
    *"abkAB,!'#?中文  \t\n\xa0\xadéÉßﬁ½😀\u0301\u0323\u200d\u3000\u2014\x01",
    "kiln",
    "Kilns",
    "Straße",
    "[unused1]",
    "##",
]
DRAW = random.Random(0)
LINES = ["".join(DRAW.choices(PARTS, k=DRAW.randrange(12))).encode() for _ in range(300)]
LINES += [b"", b"a" * 100, b"a" * 101 + b" b", b"kiln\0ab"]
MALFORMED = [b"ab\xff kiln", b"\xe2\x82 a,\x80"]


def bert(**options):
    ids = tf.range(len(VOCABULARY), dtype=tf.int64)
    table = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(VOCABULARY, ids), 1)
    return text.BertTokenizer(table, **options)


def sentence_pieces(**options):
    model, sentences = io.BytesIO(), iter(line.decode() for line in LINES[:100])
    training = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **training)
    return text.SentencepieceTokenizer(model.getvalue(), **options)


def with_offsets(tokeniser, x):
    return tokeniser.tokenize_with_offsets(x)


def there_and_back(tokeniser, x):
    return tokeniser.tokenize_with_offsets(x), tokeniser.detokenize(tokeniser.tokenize(x))


def with_vocabulary(tokeniser, x):
    ids = tokeniser.tokenize(x).flat_values
    return there_and_back(tokeniser, x), tokeniser.vocab_size(), tokeniser.string_to_id(tokeniser.id_to_string(ids))


def as_model_inputs(tokeniser, x):
    segments = text.RoundRobinTrimmer(9).trim(
        [tokeniser.tokenize(x), tokeniser.tokenize(x[::-1]), tokeniser.tokenize(x + x)]
    )
    return text.pad_model_inputs(text.combine_segments(segments, 2, 3)[0], 14)


TOKENISERS = {
    "uncased BERT": (lambda: bert(lower_case=True), with_offsets),
    "cased BERT": (
        lambda: bert(
            normalization_form="NFKC",
            preserve_unused_token=True,
            split_unknown_characters=True,
            token_out_type=tf.string,
        ),
        with_offsets,
    ),
    "fast BERT": (
        lambda: text.FastBertTokenizer(VOCABULARY, lower_case_nfd_strip_accents=True, support_detokenization=True),
        there_and_back,
    ),
    "fast pieces": (lambda: text.FastWordpieceTokenizer(VOCABULARY, token_out_type=tf.string), with_offsets),
    "fast words": (lambda: text.FastWordpieceTokenizer(VOCABULARY, no_pretokenization=True), with_offsets),
    "trimmed": (lambda: text.FastWordpieceTokenizer(VOCABULARY), as_model_inputs),
    "whitespace": (text.WhitespaceTokenizer, with_offsets),
    "SentencePiece": (lambda: sentence_pieces(add_bos=True, add_eos=True), with_vocabulary),
    "SentencePiece's pieces": (lambda: sentence_pieces(out_type=tf.string, add_eos=True, reverse=True), there_and_back),
}


@pytest.mark.parametrize("name", TOKENISERS)
@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.slow)])
def test_tokeniser(name, backend, tmp_path, monkeypatch):
    """The host runs these ops on every back end, so one of them is enough for the quick tests."""
    monkeypatch.setattr(backends, "CHOSEN", [backend])
    make, apply = TOKENISERS[name]
    module = tf.Module()
    module.tokeniser = make()

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "x")], autograph=False)
    def serve(x):
        results = tf.nest.flatten(apply(module.tokeniser, x), expand_composites=True)
        return {f"y{index}": result for index, result in enumerate(results)}

    tf.saved_model.save(module, tmp_path, serve)
    serves_alike(tmp_path, {"x": np.array(LINES, object)}, {"x": np.array(MALFORMED, object)})
