#!/usr/bin/env python
"""Gradients of whole models against `tf.GradientTape`, by each float input and by some variables.

    gradients.py BACKEND CASE_FOLDER...

BACKEND may be `tflite`. The errors are root mean squares, relative to the gradient's own. Beside ours is how far
TensorFlow's gradient moves when the same sources change in their last bit, which flips some ReLUs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from engines import Case

import tfkiln

VARIABLES_TRIED = 4


def by_tape(loaded, signature, feed, weights, variables):
    import tensorflow as tf

    tensors = {name: tf.constant(x) for name, x in feed.items()}
    sources = {name: x for name, x in tensors.items() if x.dtype.is_floating} | variables
    with tf.GradientTape() as tape:
        tape.watch(list(sources.values()))
        outputs = loaded.signatures[signature](**tensors)
    found = tape.gradient([outputs[name] for name in weights], sources, list(map(tf.constant, weights.values())))
    return {name: tf.convert_to_tensor(each).numpy() for name, each in found.items() if each is not None}


def some_variables(model, theirs):
    """TensorFlow's, under our names. They are paired by value, since its own names repeat."""
    arrays = {name: each.load() for name, each in model._module.variables.items()}
    matrices = [(name, array) for name, array in arrays.items() if array.ndim > 1 and array.any()]
    chosen = matrices[:: max(1, len(matrices) // VARIABLES_TRIED)]
    return {name: next(each for each in theirs if np.array_equal(each, array)) for name, array in chosen}


def runner(model, backend):
    if backend != "tflite":
        return model.compile(backend)
    from ai_edge_litert.interpreter import Interpreter

    with tempfile.TemporaryDirectory() as scratch:
        model.convert(path := Path(scratch, "gradient.tflite"))
        interpreter = Interpreter(model_content=path.read_bytes())
    return lambda feed: interpreter.get_signature_runner(model.signatures[0])(**feed)


def worst_error(got, want):
    return max(np.linalg.norm(got[name] - each) / (np.linalg.norm(each) or 1) for name, each in want.items())


def compare(case, backend):
    import tensorflow as tf

    (feed, expected), generator = case.calls[-1], np.random.default_rng(0)
    weights = {
        name: generator.normal(size=y.shape).astype(y.dtype) for name, y in expected.items() if y.dtype.kind == "f"
    }
    if not weights:
        return "no float output"
    model, loaded = tfkiln.load(case.model), tf.saved_model.load(case.model)
    variables = some_variables(model, loaded.signatures[case.signature].variables)
    want = by_tape(loaded, case.signature, feed, weights, variables)
    gradient = model.gradient(list(weights), wrt=list(want), output_gradients=True)
    results = runner(gradient, backend)(feed | {f"grad_{name}": each for name, each in weights.items()})
    for variable in variables.values():
        variable.assign(np.nextafter(variable.numpy(), np.inf))
    nudged = {name: np.nextafter(x, np.inf) if x.dtype.kind == "f" else x for name, x in feed.items()}
    moved = by_tape(loaded, case.signature, nudged, weights, variables)
    ours = worst_error({name: results[f"grad_{name}"] for name in want}, want)
    return f"{len(want)} sources, error {ours:.1e}, a last bit {worst_error(moved, want):.1e}"


if __name__ == "__main__":
    for folder in map(Path, sys.argv[2:]):
        print(f"{folder.name:20} {compare(Case(folder), sys.argv[1])}", flush=True)
