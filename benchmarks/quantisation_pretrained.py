#!/usr/bin/env python
"""What narrow weights do to published models, on LiteRT and on the native back end.

    quantisation_pretrained.py FOLDER [--tasks embedding speech] [--modes int8-weights ...] [--engines tflite native]

FOLDER holds the built `pretrained` suite. Embeddings of the first 100 lines of sentences.txt are compared with
float32's. The first 20 are spoken by espeak-ng, which must be installed, and Whisper's word error rate is against their
text. The mode `int4-calibrated` is int4-weights with later lines as its calibration.
"""

import argparse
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

LINES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
EMBEDDED, SPOKEN, CALIBRATION = LINES[:100], LINES[:20], LINES[100:]
MODES = ["int8-weights", "int4-weights", "int4-calibrated"]
SAMPLE_RATE = 16000


def embedding():
    """The case, its feeds to judge and to calibrate on, and a score of outputs against the exact ones."""
    tokenizer = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def feed(sentence):
        encoded = tokenizer([sentence], return_tensors="np")
        return {name: encoded[name].astype(np.int32) for name in ("input_ids", "attention_mask")}

    def score(exact, outputs):
        cosines = [np.vdot(a["embedding"], b["embedding"]) for a, b in zip(exact, outputs, strict=True)]
        return f"cosine {np.mean(cosines):.4f} on average, {np.min(cosines):.4f} at least"

    return "sentence_embedding", [*map(feed, EMBEDDED)], [*map(feed, CALIBRATION)], score


def spoken(sentence):
    with tempfile.NamedTemporaryFile() as wav:
        subprocess.run(["espeak-ng", "-s", "150", "-w", wav.name, sentence], check=True)
        rate, samples = wavfile.read(wav.name)
    return resample_poly(samples / 32768, SAMPLE_RATE, rate)


def speech():
    whisper = hf.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.Strip()])

    def feed(sentence):
        return {"features": whisper(spoken(sentence), sampling_rate=SAMPLE_RATE, return_tensors="np").input_features}

    def score(_, outputs):
        heard = [whisper.decode(output["tokens"][0], skip_special_tokens=True) for output in outputs]
        return f"word error rate {jiwer.wer(plain(SPOKEN), plain(heard)):.1%}"

    return "whisper_transcribe", [*map(feed, SPOKEN)], [*map(feed, CALIBRATION[:4])], score


TASKS = {"embedding": embedding, "speech": speech}


def run_all(model, engine, mode, feeds, calibration=()):
    """The outputs, and a note of the file's size if there is a file."""
    how = {"quantize": "int4-weights", "calibration": calibration} if mode == "int4-calibrated" else {"quantize": mode}
    if engine == "native":
        return list(map(model.compile("native", **how), feeds)), ""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.tflite")
        model.convert(path, **how)
        runner = Interpreter(str(path)).get_signature_runner()
        return [runner(**feed) for feed in feeds], f", {path.stat().st_size / 1e6:.1f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--engines", nargs="+", choices=["tflite", "native"], default=["tflite", "native"])
    args = parser.parse_args()
    for task in args.tasks:
        name, feeds, calibration, score = TASKS[task]()
        case = Case(args.folder / name)
        model = tfkiln.load(case.model, signature=case.signature)
        exact, size = run_all(model, args.engines[0], None, feeds)
        print(f"{name:20} {args.engines[0]:7} {'float32':15} {score(exact, exact)}{size}", flush=True)
        for engine in args.engines:
            for mode in args.modes:
                outputs, size = run_all(model, engine, mode, feeds, calibration)
                print(f"{name:20} {engine:7} {mode:15} {score(exact, outputs)}{size}", flush=True)


if __name__ == "__main__":
    main()
