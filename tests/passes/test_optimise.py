"""Each optimisation leaves the ops that it should, and the same answers."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.core_programs import traced

from tfkiln import Error, core
from tfkiln.backends.reference.interpreter import Interpreter
from tfkiln.ir import Block, Function, Region, TensorType
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import F32, I32
from tfkiln.ir.verifier import verify_function
from tfkiln.passes.legalise import legalise
from tfkiln.passes.optimise import OPTIMISATIONS
from tfkiln.rewrite.rules import Rules

SIZES = {"n": 3, "t": 4}


def noise(*shape):
    return np.asarray(np.random.default_rng(shape).normal(size=shape), np.float32)


def built(program, shapes):
    types = [TensorType(F32, tuple(symbol(dim) if dim in SIZES else dim for dim in shape)) for shape in shapes]
    b = core.Builder(Function("main", Region(Block(types))))
    results = program(b, *map(b.wrap, b.function.arguments))
    b.insert("func.return", results if isinstance(results, list) else [results])
    return b.function


def optimised(program, *shapes, sizes=SIZES):
    function = built(program, shapes)
    arrays = [noise(*(sizes.get(dim, dim) for dim in shape)) for shape in shapes]
    expected = Interpreter(clone_function(function))(*arrays)
    for optimise in OPTIMISATIONS:
        optimise(function)
        verify_function(function)
    for got, want in zip(Interpreter(clone_function(function))(*arrays), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
    return function


def kinds(ops):
    return " ".join(op.kind for op in ops if op.kind not in ("constant", "dims", "return", "yield"))


def conv(b, x):
    return core.conv(x, b.constant(noise(3, 3, 2, 5)), (1, 1), ((0, 0), (0, 0)))


def keras_layer_norm(b, x):
    mean = core.mean(x, [-1], keepdims=True)
    centred = x - core.stop_gradient(mean)
    scale = core.rsqrt(core.mean(centred * centred, [-1], keepdims=True) + 1e-3) * noise(6)
    return x * scale + (noise(1, 6) - mean * scale)


def column_norm(b, x):
    centred = x - core.mean(x, [0], keepdims=True)
    return centred * core.rsqrt(core.mean(centred * centred, [0], keepdims=True) + 1e-3)


def nchw_block(b, x):
    nchw = core.transpose(x, [0, 3, 1, 2])
    return core.transpose(core.pad(core.tanh(nchw + noise(2, 1, 1)), [(0, 0), (0, 0), (1, 2), (0, 1)]), [0, 2, 3, 1])


def restacked_cache(b, cache):
    longer = [core.concat([cache[half], b.constant(noise(1, 6))], 0) for half in (0, 1)]
    return core.stack(longer)[:, :-1]


def short_circuit(b, x):
    first = core.reduce(x, "sum") < 9
    return core.branch(first, lambda: [core.reduce(x, "max") < 9], lambda: [first])[0].astype(F32)


IMAGE, ROWS = ("n", 6, 7, 2), ("n", 6)
EXAMPLES = {
    "neutral elements": (lambda b, x: (x + 0) * 1 / 1 - b.zeros(x.shape, F32), ROWS, ""),
    "duplicates and dead code": (lambda b, x: [core.exp(x), core.sin(x + 0) + core.sin(x)][1], ROWS, "sin add"),
    "a broadcast that is implied": (lambda b, x: x * core.broadcast_to(x[:, :1], x.shape), ROWS, "slice mul"),
    "batch norm": (lambda b, x: (conv(b, x) + noise(5) - noise(1, 5)) * noise(1, 1, 5) + 2, IMAGE, "conv add"),
    "a scale by position stays": (lambda b, x: conv(b, x) * noise(5, 1), IMAGE, "conv mul"),
    "padding": (lambda b, x: conv(b, core.pad(x, [(0, 0), (1, 0), (2, 1), (0, 0)])), IMAGE, "conv"),
    "padding with ones stays": (lambda b, x: conv(b, core.pad_along(x, 1, 1, 1, 1)), IMAGE, "pad conv"),
    "transposed weights": (
        lambda b, x: core.matmul(x, b.constant(noise(6, 6)), False, True) * noise(6),
        ROWS,
        "matmul",
    ),
    "transposes": (nchw_block, IMAGE, "add tanh pad"),
    "a transposed factor": (lambda b, x: core.matmul(x, core.transpose(x, [1, 0])), ROWS, "matmul"),
    "a dense layer of rank 3": (
        lambda b, x: core.reshape(core.matmul(core.reshape(x, [-1, 6]), b.constant(noise(6, 2))), [*x.shape[:2], 2]),
        ("n", "t", 6),
        "matmul",
    ),
    "the last row of a product": (
        lambda b, x: (core.matmul(x, b.constant(noise(6, 5))) + noise(5))[:, -1],
        ("n", 4, 6),
        "slice matmul add reshape",
    ),
    "some columns of a product stay": (
        lambda b, x: core.matmul(x, b.constant(noise(6, 5)))[1:, :3],
        ROWS,
        "matmul slice",
    ),
    "a slice of a concat": (lambda b, x: core.concat([x, -x], 1)[:, 6:][:, 1:3], ROWS, "neg slice"),
    "a cache that is taken apart and restacked": (restacked_cache, (2, "t", 6), ""),
    "a short-circuit and": (short_circuit, ("n",), "reduce less reduce less and cast"),
    "gelu": (lambda b, x: 0.5 * x * (1 + core.erf(x / math.sqrt(2))), ROWS, "gelu"),
    "gelu by erfc": (lambda b, x: x * (0.5 * core.erfc(-x * math.sqrt(0.5))), ROWS, "gelu"),
    "gelu by tanh": (lambda b, x: x * (0.5 * (1 + core.tanh(0.7978845608 * (x + 0.044715 * x**3)))), ROWS, "gelu"),
    "nearly gelu": (lambda b, x: 0.5 * x * (1 + core.erf(x * 0.7)), ROWS, "mul mul erf add mul"),
    "layer norm": (keras_layer_norm, ROWS, "normalize mul add"),
    "a norm of another axis": (column_norm, ROWS, "mean reshape sub mul mean reshape add rsqrt mul"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_rewrite(name):
    program, shape, left = EXAMPLES[name]
    assert kinds(optimised(program, shape).walk()) == left


def recurrent(b, xs):
    steps, batch, _ = xs.shape

    def step(i, state, unused):
        b.check((i >= 0) & (i < steps), "step {} is out of range", i)
        x = core.squeeze(core.dynamic_slice(xs, [i], [1]), [0])
        gates = core.matmul(x, b.constant(noise(6, 5))) + core.matmul(state, b.constant(noise(5, 5))) + noise(5)
        return [core.tanh(gates) * core.reduce(xs, "sum"), unused + state]

    return core.for_loop(b, steps, step, [b.zeros([batch, 5], F32)] * 2)[0]


@pytest.mark.parametrize("steps", [0, 4])
def test_a_recurrent_loop_keeps_only_what_depends_on_its_state(steps):
    function = optimised(recurrent, ("t", "n", 6), sizes={"t": steps, "n": 2})
    (loop,) = (op for op in function.body if op.kind == "while")
    assert len(loop.results) == 2
    assert Counter(kinds(loop.blocks[1]).split()) == Counter(
        ["add", "matmul", "dynamic_slice", "reshape", "add", "tanh", "mul"]
    )


def test_counters_that_start_apart_become_one():
    def program(b, x):
        def step(i, j, total):
            b.check(j < x.shape[0], "row {} is missing", j)
            return [i + 1, j + 1, total + core.dynamic_slice(x, [j], [1])]

        start = [b.constant(0, I32), b.constant(1, I32), x[:1]]
        _, j, total = core.while_loop(b, lambda i, j, _: (i < x.shape[0]) & (j < x.shape[0]), step, start)
        return [j, total]

    (loop,) = (op for op in optimised(program, ROWS).body if op.kind == "while")
    assert len(loop.results) == 2
    assert "check" not in kinds(loop.walk())


def test_a_check_that_the_trip_count_does_not_prove_stays():
    def program(b, x):
        def step(i, total):
            b.check(i + 1 < x.shape[0], "row {} has no successor", i)
            return [total + 1]

        return core.for_loop(b, x.shape[0], step, [b.constant(0, I32)])

    function = built(program, [ROWS])
    for optimise in OPTIMISATIONS:
        optimise(function)
    with pytest.raises(Error, match="row 2 has no successor"):
        Interpreter(function)(noise(3, 6))


def test_nothing_that_needs_a_requirement_leaves_a_loop_that_may_not_run():
    def program(b, x, y):
        return core.for_loop(b, y.shape[0], lambda i, total: [total + core.reshape(x, [2])], [b.zeros([2], F32)])

    function = optimised(program, ("n",), ("t",), sizes={"n": 3, "t": 0})
    assert "reshape" not in kinds(function.body)


def test_a_loop_whose_shape_grows_binds_a_size():
    def program(b, x):
        return core.for_loop(b, 3, lambda i, rows: [core.concat([rows, x], 0)], [x])

    (result,) = Interpreter(optimised(program, ROWS))(noise(2, 6))
    assert result.shape == (8, 6)


@pytest.mark.parametrize(("function", "exact"), [(core.erf, math.erf), (core.erfc, math.erfc)])
def test_error_functions_expand_accurately(function, exact):
    expanded, x = built(lambda b, x: function(x), [("n",)]), np.linspace(-6, 6, 999, dtype=np.float32)
    legalise(expanded, lambda op: False)
    np.testing.assert_allclose(Interpreter(expanded)(x)[0], [exact(at) for at in x], rtol=1e-5)


STEPS = [
    lambda b, x, y: core.transpose(x, [2, 0, 1]),
    lambda b, x, y: core.transpose(x, [0, 2, 1]),
    lambda b, x, y: core.reshape(x, x.shape[::-1]),
    lambda b, x, y: core.reshape(core.tanh(core.reshape(x, [-1, x.shape[-1]])), x.shape),
    lambda b, x, y: x + (y if y.shape == x.shape else 1),
    lambda b, x, y: x * noise(x.shape[-1]),
    lambda b, x, y: noise(x.shape[1], 1) - x,
    lambda b, x, y: x / 4,
    lambda b, x, y: core.maximum(x, 0),
    lambda b, x, y: core.matmul(x, b.constant(noise(x.shape[-1], 3))),
    lambda b, x, y: core.matmul(x, core.tanh(x), transpose_y=True),
    lambda b, x, y: core.concat([x, y if y.shape == x.shape else -x], 1),
    lambda b, x, y: x[:, x.shape[1] // 2 :, ::2],
    lambda b, x, y: core.pad_along(x, 1, 1, 0),
    lambda b, x, y: core.mean(x, [1], keepdims=True),
    lambda b, x, y: core.broadcast_to(x[:1], (2, *x.shape[1:])),
    lambda b, x, y: core.for_loop(b, 2, lambda i, z: [core.tanh(z + x * 2)], [x])[0],
    lambda b, x, y: core.branch(core.reduce(y, "sum") > 0, lambda: [x], lambda: [x + 1])[0],
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 3)), max_size=9))
def test_random_programs_keep_their_answers(choices):
    def program(b, x):
        made = [x]
        for step, back in choices:
            made.append(STEPS[step](b, made[-1], made[max(len(made) - 1 - back, 0)]))
        return [made[-1], made[len(made) // 2]]

    assert len(optimised(program, (2, 3, 4)).results) == 2


def test_rules_that_undo_each_other_are_named():
    rules = Rules()

    @rules.on("cos")
    def mirror(b, op):
        return core.cos(-b.operands(op)[0])

    with pytest.raises(AssertionError, match="do not end: mirror"):
        rules.apply(traced(lambda b, x: core.cos(x), np.float32([1])))
