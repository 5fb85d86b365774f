#!/usr/bin/env python
"""What narrow weights do to published models, on LiteRT and on the native back end.

    quantisation_pretrained.py FOLDER [--tasks embedding speech] [--modes int8-weights ...] [--engines tflite native]

FOLDER holds the built `pretrained` suite. Embeddings of the 100 lines of sentences.txt are compared with float32's.
The first 20 lines are spoken by espeak-ng, which must be installed, and Whisper's word error rate is against their text.
"""

import argparse
import io
import subprocess
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import transformers as hf
from ai_edge_litert.interpreter import Interpreter
from engines import Case
from scipy.io import wavfile
from scipy.signal import resample_poly

import tfkiln

SENTENCES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
SPOKEN = SENTENCES[:20]
SAMPLE_RATE = 16000


def embedding():
    """The case, its feeds, and a function from exact and approximate outputs to a score."""
    tokenizer = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    encoded = [tokenizer([sentence], return_tensors="np") for sentence in SENTENCES]
    feeds = [{name: each[name].astype(np.int32) for name in ("input_ids", "attention_mask")} for each in encoded]

    def score(exact, outputs):
        cosines = [np.vdot(a["embedding"], b["embedding"]) for a, b in zip(exact, outputs, strict=True)]
        return f"cosine {np.mean(cosines):.4f} on average, {np.min(cosines):.4f} at least"

    return "sentence_embedding", feeds, score


def spoken(sentence):
    wav = subprocess.run(["espeak-ng", "-s", "150", "--stdout", sentence], capture_output=True, check=True).stdout
    rate, samples = wavfile.read(io.BytesIO(wav))
    return resample_poly(samples / 32768, SAMPLE_RATE, rate)


def speech():
    whisper = hf.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    clips = (whisper(spoken(sentence), sampling_rate=SAMPLE_RATE, return_tensors="np") for sentence in SPOKEN)
    feeds = [{"features": clip.input_features} for clip in clips]
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.Strip()])

    def score(_, outputs):
        heard = [whisper.decode(output["tokens"][0], skip_special_tokens=True) for output in outputs]
        return f"word error rate {jiwer.wer(plain(SPOKEN), plain(heard)):.1%}"

    return "whisper_transcribe", feeds, score


TASKS = {"embedding": embedding, "speech": speech}


def run_all(model, engine, mode, feeds):
    """The outputs, and a note of the file's size if there is a file."""
    if engine == "native":
        return list(map(model.compile("native", quantize=mode), feeds)), ""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.tflite")
        model.convert(path, quantize=mode)
        runner = Interpreter(str(path)).get_signature_runner()
        return [runner(**feed) for feed in feeds], f", {path.stat().st_size / 1e6:.1f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--modes", nargs="+", default=["int8-weights", "int4-weights"])
    parser.add_argument("--engines", nargs="+", choices=["tflite", "native"], default=["tflite", "native"])
    args = parser.parse_args()
    for task in args.tasks:
        name, feeds, score = TASKS[task]()
        case = Case(args.folder / name)
        model = tfkiln.load(case.model, signature=case.signature)
        exact, size = run_all(model, args.engines[0], None, feeds)
        print(f"{name:20} {args.engines[0]:7} {'float32':13} {score(exact, exact)}{size}", flush=True)
        for engine in args.engines:
            for mode in args.modes:
                outputs, size = run_all(model, engine, mode, feeds)
                print(f"{name:20} {engine:7} {mode:13} {score(exact, outputs)}{size}", flush=True)


if __name__ == "__main__":
    main()
