"""A recurrent model's batch is cut into a part for each thread, but only if no row depends on another."""

import numpy as np
import pytest
from support.core_programs import assert_same, executable, traced
from support.core_semantics import normal

import tfkiln
from tfkiln import core
from tfkiln.analysis.batches import batched_arguments
from tfkiln.backends.native.compiler import build_program
from tfkiln.backends.native.executable import load
from tfkiln.ir.dtypes import F32

X = normal(6, 4, 5)


def matrix(b, x):
    return core.reshape(x, (x.shape[0], x.shape[1] * x.shape[2]))


def carried(b, x, step):
    return core.for_loop(b, b.constant(np.int32(3)), lambda i, state: [step(state)], [x])[0]


def requiring(b, x, size):
    b.require(0, "<=", size, "too few")
    return -x


APART = {
    "a size for each row": lambda b, x: requiring(b, x, x.shape[0] * (x.shape[1] - 2)),
    "elementwise": lambda b, x: core.tanh(x) * x[:, :1] + 1,
    "other axes": lambda b, x: core.softmax(core.concat([x, core.pad_along(x, 1, 1, 2, 0)], 1)),
    "there and back": lambda b, x: core.move_axis(core.reduce(core.move_axis(x, 0, 2), "sum", [0]), 1, 0),
    "flattened": matrix,
    "stacked products": lambda b, x: core.matmul(x, x, transpose_y=True),
    "a loop": lambda b, x: carried(b, x, core.tanh),
}
MIXED = {
    "a limit on the rows": lambda b, x: requiring(b, x, 8 - x.shape[0]),
    "centred": lambda b, x: x - core.mean(x, [0]),
    "reversed": lambda b, x: x[::-1],
    "shifted": lambda b, x: core.pad_along(x, 0, 1, 0, 0)[: x.shape[0]],
    "numbered": lambda b, x: x + core.reshape(b.iota(x.shape[0]).astype(F32), (x.shape[0], 1, 1)),
    "counted": lambda b, x: x * b.from_dims(x.shape[0]).astype(F32),
    "regrouped": lambda b, x: core.reshape(core.move_axis(x, 0, 1), x.shape),
    "softmax down": lambda b, x: core.move_axis(core.softmax(core.move_axis(x, 0, 2)), 2, 0),
    "pairs": lambda b, x: core.reduce(core.matmul(matrix(b, x), matrix(b, x), transpose_y=True), "sum", [1]),
    "first row": lambda b, x: x + core.dynamic_slice(x, [b.constant(np.int32(0))], [1]),
    "a table's rows": lambda b, x: b.emit(
        "slice", b.constant(normal(9, 2)), starts=(0, 0), sizes=(x.shape[0], 2), strides=(1, 1)
    ),
    "one verdict": lambda b, x: core.select(core.reduce(x > 0, "all"), x, -x),
    "in a loop": lambda b, x: carried(b, x, lambda state: state[::-1]),
}


@pytest.mark.parametrize("name", [*APART, *MIXED])
def test_rows_are_parted_only_if_they_are_independent(name):
    assert batched_arguments(traced((APART | MIXED)[name], X)) == ([True] if name in APART else None)


def recurrent(b, x, bias):
    b.check(core.reduce(x < 100, "all"), "{} is too large", x)
    rows = core.broadcast_to(core.reduce(x, "sum", [1], keepdims=True), (x.shape[0], 5))
    cell, shift = b.constant(normal(5, 5)), core.reduce(bias, "sum")
    return [carried(b, rows, lambda state: core.tanh(core.matmul(state, cell) + shift)), x * 2]


@pytest.mark.parametrize("threads", [2, 3])
def test_parts_give_what_the_whole_does(threads):
    bias = normal(3)
    program = build_program(traced(recurrent, normal(2, 4), bias))
    assert program.parts == (1, [True, False])
    ours, reference = load(program, threads), executable(recurrent, normal(2, 4), bias, backend="reference").call
    for rows in (6, 0, 1, 2, 3, 11, 40):
        assert_same(ours(normal(rows, 4), bias), reference(normal(rows, 4), bias))
    with pytest.raises(tfkiln.Error, match=r"\[1, 2, 3, 4, 5, 600\] is too large"):
        ours(np.float32([[1], [2], [3], [4], [5], [600]]), bias)
