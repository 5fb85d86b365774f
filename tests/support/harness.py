"""Runs a TensorFlow function on every back end, with static and with open shapes, and compares with TensorFlow.

agrees(lambda x, y: [x + y, tf.reduce_sum(x, 1)], normal(2, 3), normal(3))
"""

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfkiln
from support import backends
from support.known_failures import FailsToRun, Refuses
from tfkiln.errors import BlockedError, InvalidError

TOLERANCES = {
    "float16": 4e-3,
    "bfloat16": 3e-2,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float64": 1e-10,
    "complex128": 1e-10,
}


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)


def integers(high, *shape, low=0, dtype=np.int32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def agrees(function, *inputs, also=(), shapes=("static", "open"), known_failures=None, tolerance=None):
    """`function` gives any nest of tensors. `also` holds more tuples of inputs, which only open shapes are run on.

    `known_failures` maps a back end to one of the excuses in `support.known_failures`.
    """
    for mode in shapes:
        calls = [inputs, *(also if mode == "open" else ())]
        with exported(function, inputs, mode) as (concrete, model, scratch):
            expected = [concrete(*map(tf.constant, call)) for call in calls]
            for backend in backends.CHOSEN:
                excuse = excuse_for(backend, mode, known_failures)
                with _noting(f"on {backend}, with {mode} shapes"):
                    run, outputs = _compiled(backend, concrete, model, scratch, excuse)
                    for number, (call, wanted) in enumerate(zip(calls, expected, strict=True) if outputs else ()):
                        if isinstance(excuse, FailsToRun) and excuse.call == number:
                            with pytest.raises(RuntimeError, match=excuse.message):
                                run(feed_of(call))
                            continue
                        results = run(feed_of(call))
                        for index in outputs:
                            assert_close(results[f"y{index}:0"], wanted[index].numpy(), tolerance, f"result {index}")


def excuse_for(backend, mode, known_failures):
    return (known_failures or {}).get(backend) or (known_failures or {}).get(f"{backend} {mode}")


def _compiled(backend, concrete, model, scratch, excuse):
    """A way to run the outputs that need no refused op, and their numbers. One refusal may hide another behind it."""
    outputs, refused, run = list(range(len(concrete.outputs))), set(), None
    while outputs and run is None:
        try:
            run = backends.RUNNERS[backend](model(outputs), scratch)
        except BlockedError as error:
            if not isinstance(excuse, Refuses):
                raise
            assert any(excuse.dtype in blocker.cause for blocker in error.blockers), error
            layers = {blocker.layer for blocker in error.blockers}
            blocked = {op for op in concrete.graph.get_operations() if op.name in layers}
            refused |= {op.type for op in blocked} | (layers - {op.name for op in blocked})  # Some are in functions.
            left = [index for index in outputs if blocked.isdisjoint(_ancestors(concrete.outputs[index].op))]
            outputs = left if left != outputs else []
    assert not isinstance(excuse, Refuses) or refused == excuse.kinds, f"it refuses {' '.join(sorted(refused))!r}"
    return run, outputs


def _ancestors(op):
    seen, pending = {op}, [op]
    while pending:
        found = {tensor.op for tensor in pending.pop().inputs} - seen
        seen |= found
        pending += found
    return seen


def both_raise(function, *inputs, match, shapes=("static", "open"), known_failures=None):
    """TensorFlow raises on these inputs, and so does each back end, in words that `match`.

    It may do so while compiling, but only for that reason. LiteRT fails the call in words of its own.
    """
    for mode in shapes:
        with exported(function, inputs, mode) as (concrete, model, scratch):
            with pytest.raises(tf.errors.OpError):
                concrete(*map(tf.constant, inputs))
            for backend in backends.CHOSEN:
                with _noting(f"on {backend}, with {mode} shapes"):
                    if excuse := excuse_for(backend, mode, known_failures):
                        _compiled(backend, concrete, model, scratch, excuse)
                        continue
                    try:
                        run = backends.RUNNERS[backend](model(), scratch)
                    except BlockedError as error:
                        assert all(re.search(match, blocker.cause) for blocker in error.blockers), error
                        continue
                    except InvalidError as error:
                        assert re.search(match, str(error))
                        continue
                    with (
                        pytest.raises(RuntimeError) if backend == "tflite" else pytest.raises(InvalidError, match=match)
                    ):
                        run(feed_of(inputs))


def feed_of(inputs):
    return {f"x{index}:0": np.asarray(x) for index, x in enumerate(inputs)}


@contextmanager
def exported(function, inputs, mode):
    """The function as TensorFlow runs it, a way to load its GraphDef, and a scratch folder."""
    specs = [
        tf.TensorSpec(x.shape if mode == "static" else [None] * x.ndim, tf.constant(x).dtype, f"x{index}")
        for index, x in enumerate(map(np.asarray, inputs))
    ]

    def named(*xs):
        return [tf.identity(y, name=f"y{index}") for index, y in enumerate(tf.nest.flatten(function(*xs)))]

    concrete = tf.function(named, autograph=False).get_concrete_function(*specs)
    graph = concrete.graph.as_graph_def()
    # What the function's own outputs wait for, such as asserts, the named ones must wait for too.
    effects = [f"^{op.name}" for op in concrete.graph.control_outputs if not op.name.startswith("y")]
    outputs = [f"y{index}" for index in range(len(concrete.outputs))]
    next(node for node in graph.node if node.name == outputs[-1]).input.extend(effects)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "graph.pb"
        path.write_bytes(graph.SerializeToString())

        def load(chosen=None):
            names = [f"{name}:0" for index, name in enumerate(outputs) if chosen is None or index in chosen]
            return _verified(tfkiln.load(path, inputs=list(feed_of(inputs)), outputs=names))

        yield concrete, load, Path(scratch)


def assert_close(got, want, tolerance=None, what="result"):
    """Floats may be off by a share of their own size plus that share of the largest finite value."""
    got, want = np.asarray(got), np.asarray(want)
    if want.dtype.kind in "OS":
        got, want = got.astype(object), want.astype(object)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    if want.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(got, want, err_msg=what)
        return
    tolerance = tolerance or TOLERANCES[want.dtype.name]
    got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * min(largest, 10), err_msg=what)


def _verified(model):
    model._instruments.verify = True
    return model


@contextmanager
def _noting(where):
    try:
        yield
    except BaseException as error:
        error.add_note(where)
        raise
