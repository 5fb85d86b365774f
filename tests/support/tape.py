"""Compares gradients with TensorFlow's. With `pytest --gradients`, the op harness does this for every op test."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import tfkiln
from support import backends
from support.graphs import session
from support.harness import TOLERANCES, assert_close, excuse_for, exported, feed_of, normal
from support.known_failures import Refuses

KNOWN_DIFFERENCES = {
    "test_block_lstm": ({10, 11}, "TensorFlow differentiates BlockLSTMV2 with the gates in BlockLSTM's order"),
    "test_complex_solvers": ({8, 9}, "TensorFlow's gradient of a complex slogdet takes the logarithm to be complex"),
    "test_complex_functions_on_their_branch_cuts": ({0, 1}, "on a branch cut, the sign of a zero picks the side"),
    "test_the_edges_of_the_domains": ({1, 2}, "igamma's slope by `a` is NaN here at a = 0 and at infinities"),
    "test_elementary_functions_keep_their_precision_near_zero": ({0, 1, 3, 4, 5}, "f(x) / x has a slope of noise"),
}
"""By test, the outputs whose gradients differ, and why. The test fails if one of them agrees."""
KNOWN_WHEN_ROUNDED = {
    "test_complex_numbers": ({3, 4, 8}, "the sign of a zero picks the side of a branch cut, and 8 is at a pole"),
    "test_projective_transforms": ({2}, "points land on the seam, where the last bit of the inverse transform decides"),
    "test_colours": ({0}, "TensorFlow gives a channel that is 0 no gradient through hue or saturation"),
    "test_solvers": ({9}, "the logarithm of a determinant of 0 has no slope: NaN here, and noise in TensorFlow"),
    "test_the_second_gradient_of_a_pool_over_volumes": ({0}, "as in test_volumes"),
    "test_volumes": ({3, 4}, "TensorFlow's MaxPool3DGrad gives the whole gradient to each of those that tie"),
}
"""As above, for those that differ only once the inputs are rounded."""
KNOWN_REFUSALS = {"test_incomplete_functions": {2: "its custom gradient .* is not stored"}}
"""By test and output, the error that asking for the gradient gives. A GraphDef does not hold betainc's."""


def gradients_agree(function, *inputs, also=(), shapes=("static", "open"), known_failures=None, tolerance=None):
    """Each output's gradient by each input is checked by itself on the reference, and their sum on the other back ends.

    The inputs are also tried rounded, which puts them on ties and kinks. Outputs that TensorFlow cannot differentiate
    are left out, as are the elements of its gradients that are not finite.
    """
    sources = [index for index, x in enumerate(inputs) if _is_smooth(tf.constant(x))]
    if not sources:
        return
    test = os.environ["PYTEST_CURRENT_TEST"].split()[0].rpartition("::")[2]
    rounded = tuple(np.round(x) if index in sources else x for index, x in enumerate(inputs))
    calls = [_Call.by_tensorflow(function, call, sources) for call in (inputs, rounded, *also)]
    different, when_rounded = (known.get(test, [set()])[0] for known in (KNOWN_DIFFERENCES, KNOWN_WHEN_ROUNDED))
    failures = []
    with exported(function, inputs, shapes[-1]) as (_, _, scratch):
        for output in sorted(different | when_rounded):
            if not _differs(calls[:2] if output in different else calls[1:2], output, scratch, tolerance):
                failures.append(AssertionError(f"the gradient of output {output} agrees, but is listed as differing"))
        for output, message in KNOWN_REFUSALS.get(test, {}).items():
            with pytest.raises(tfkiln.Error, match=message):
                _compare(calls[:1], [output], "reference", scratch, tolerance)
            different = different | {output}
    for output in when_rounded:
        calls[1].gradients.pop(output)
    kinds = {output: kind for output, kind in calls[0].kinds.items() if output not in different}
    for mode in shapes:
        tried = calls if mode == "open" else calls[:2]
        with exported(function, inputs, mode) as (_, _, scratch):
            for backend in backends.CHOSEN:
                if isinstance(excuse_for(backend, mode, known_failures), Refuses):
                    continue
                finite = [output for output in kinds if calls[0].is_finite(output)]
                for outputs in [[output] for output in kinds] if backend == "reference" else filter(None, [finite]):
                    try:
                        _compare(tried[: None if backend == "reference" else 1], outputs, backend, scratch, tolerance)
                    except Exception as error:
                        named = {output: kinds[output] for output in outputs}
                        error.add_note(f"in the gradient of outputs {named} on {backend}, with {mode} shapes")
                        failures.append(error)
    if failures:
        raise ExceptionGroup("gradients differ from TensorFlow's", failures)


def _differs(calls, output, scratch, tolerance):
    """In its values. An error is no difference, and is raised."""
    try:
        _compare(calls, [output], "reference", scratch, tolerance)
    except AssertionError as error:
        return "Not equal to tolerance" in str(error)
    return False


def _is_smooth(tensor):
    return tensor.dtype.is_floating or tensor.dtype.is_complex


@dataclass
class _Call:
    """By output: the op that makes it, its random weights, and the gradients that those give by the `sources`."""

    inputs: tuple
    sources: list
    kinds: dict
    weights: dict
    gradients: dict

    @staticmethod
    def by_tensorflow(function, inputs, sources):
        """In a graph, as some op tests need one. A tape uses the same gradient functions."""
        call = _Call(inputs, sources, {}, {}, {})
        with tf.Graph().as_default() as graph:
            xs = [tf.compat.v1.placeholder(tf.constant(x).dtype, np.shape(x)) for x in inputs]
            ys = [tf.convert_to_tensor(y) for y in tf.nest.flatten(function(*xs))]
            traced = {output: _traced(y, [xs[index] for index in sources]) for output, y in enumerate(ys)}
        with session(graph) as running:
            feed = dict(zip(xs, inputs, strict=True))
            for output, (weights, gradients) in ((output, each) for output, each in traced.items() if each):
                try:
                    y = np.asarray(running.run(ys[output], feed))
                    chosen = np.asarray(normal(*y.shape, seed=7) * (1 + 0.5j if y.dtype.kind == "c" else 1), y.dtype)
                    call.gradients[output] = running.run(gradients, feed | {weights: chosen})
                except tf.errors.OpError:
                    continue
                call.kinds[output], call.weights[output] = ys[output].op.type, chosen
        return call

    def is_finite(self, output):
        return all(np.isfinite(each).all() for each in self.gradients[output])


def _traced(y, xs):
    """A placeholder for the weights of `y`, and the gradients; None if TensorFlow has none."""
    if not _is_smooth(y):
        return None
    weights = tf.compat.v1.placeholder(y.dtype, y.shape)
    try:
        return weights, list(map(tf.convert_to_tensor, tf.gradients(y, xs, weights, unconnected_gradients="zero")))
    except (AssertionError, LookupError, NotImplementedError, TypeError, ValueError):
        return None


def _compare(calls, outputs, backend, scratch, tolerance):
    names, wrt = [f"y{output}:0" for output in outputs], [f"x{index}:0" for index in calls[0].sources]
    model = tfkiln.load(scratch / "graph.pb", inputs=list(feed_of(calls[0].inputs)), outputs=names)
    gradient = model.gradient(names, wrt=wrt, output_gradients=True)
    gradient._instruments.verify = True
    run = backends.RUNNERS[backend](gradient, scratch)
    for number, call in enumerate(calls):
        if not call.gradients.keys() >= set(outputs):
            continue
        weights = {f"grad_y{output}:0": call.weights[output] for output in outputs}
        results = run(feed_of(call.inputs) | weights)
        for name, *terms in zip(wrt, *(call.gradients[output] for output in outputs), strict=True):
            want = np.asarray(sum(terms[1:], terms[0]))
            coarsest = max(TOLERANCES[each.dtype.name] for each in (want, *weights.values()))
            # A slope is rounded before it is weighted, so an error goes by the size of the weights too.
            sides = (np.where(np.isfinite(want), each, np.zeros_like(want)) for each in (results[f"grad_{name}"], want))
            got, want = (np.append(side, np.ones(1, side.dtype)) for side in sides)
            assert_close(got, want, tolerance or coarsest, f"by {name} in call {number}")
