"""Native code in this process: its errors, its threads, and what it does not copy."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.core_programs import executable, traced
from support.core_semantics import normal

import tfkiln
from tfkiln import core
from tfkiln.backends.native import compiler, vocabulary
from tfkiln.backends.native.stages import lower
from tfkiln.ir.dtypes import F32


def squash(b, x):
    return core.tanh(x) * 2


def lowered(program, *arrays):
    function = traced(program, *arrays)
    return function, lower(function)


def test_failures_read_as_the_reference_s():
    def program(b, x, limit):
        b.require(x.shape[0], "<=", 3, "shape {} is too long", x.shape)
        b.check(limit < 5, "100% of {} is over {}", limit, b.constant(2.5, F32))
        return x

    ours, reference = (executable(program, normal(2), np.int32(0), backend=name) for name in ("native", "reference"))
    for arguments in ((normal(4), np.int32(0)), (normal(2), np.int32(7))):
        with pytest.raises(tfkiln.Error) as expected:
            reference.call(*arguments)
        with pytest.raises(tfkiln.Error) as raised:
            ours.call(*arguments)
        assert str(raised.value) == str(expected.value)
    assert ours.call(normal(2), np.int32(0))[0].shape == (2,)


@pytest.mark.parametrize("size", [1 << 22, 1 << 32, (1 << 63) - 1])
def test_a_size_that_would_overflow_is_an_error(size):
    run = executable(lambda b, n: b.full([b.dim(n)] * 3, 1.0, F32), np.int64(2), backend="native")
    with pytest.raises(tfkiln.Error, match="no memory"):
        run.call(np.int64(size))
    assert run.call(np.int64(2))[0].sum() == 8


def test_calls_overlap_take_any_layout_and_survive_a_fork():
    run, inputs = (
        compiler.compile_function(traced(squash, normal(1, 1))),
        [normal(size, 999).T for size in range(1, 90)],
    )
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(run, inputs), strict=True):
            np.testing.assert_allclose(y, 2 * np.tanh(x), atol=1e-6)
    (expected,) = run(inputs[-1])
    if (child := os.fork()) == 0:
        os._exit(0 if np.array_equal(run(inputs[-1])[0], expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_large_results_are_the_caller_s_own_without_a_copy():
    def program(b, x):
        y = x + 1
        b.check(x[0, 0] < 1e3, "too large")
        return [y, y, core.transpose(x, [1, 0])]

    run, x = executable(program, normal(2, 2), backend="native"), normal(300, 200)
    first, second = run.call(x), run.call(-x)
    with pytest.raises(tfkiln.Error, match="too large"):
        run.call(x + 1e4)
    assert first[0].base is not None and first[0].flags.writeable and first[0].flags.c_contiguous
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, *first, *second], 2))
    del run
    for got, want in zip([*first, *second], [x + 1, x + 1, x.T, 1 - x, 1 - x, -x.T], strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_cell_is_one_nest_and_its_loop_copies_nothing():
    def program(b, xs, state):
        def step(i, state, outputs):
            gates = core.conform(core.dynamic_slice(xs, [i], [1])[0], (2 * state.shape[0],))
            state = core.logistic(gates[: state.shape[0]]) * state + core.tanh(gates[state.shape[0] :])
            return [state, core.dynamic_update_slice(outputs, state[None], [i])]

        return core.for_loop(b, xs.shape[0], step, [state, b.zeros((xs.shape[0], *state.shape), F32)])

    function, _ = lowered(program, normal(5, 8), normal(4))
    body = next(op for op in function.body if op.name == "core.while").blocks[1]
    assert len([op for op in body if op.name == vocabulary.NEST and op.attrs["chain"].stages[0].extents]) == 1
    assert not [op for op in body if op.name == vocabulary.COPY]


def test_a_buffer_that_is_read_and_then_written_is_not_copied():
    def program(b, x):
        def step(i, rows):
            return [core.dynamic_update_slice(rows, core.dynamic_slice(rows, [i], [1]) * 2, [i + 1])]

        return core.for_loop(b, x.shape[0] - 1, step, [x])

    function, _ = lowered(program, normal(5, 8))
    assert not [op for op in function.walk() if op.name == vocabulary.COPY and op.block is not function.body]


def test_a_long_chain_shares_its_memory():
    def program(b, x):
        for _ in range(3000):
            x = core.reverse(x, [0]) + 1
        return x

    assert lowered(program, normal(4))[1].slot_count <= 3


def test_a_profile_names_each_step():
    (timing,) = compiler.profile_function(traced(squash, normal(9)), [normal(9)])
    assert "tanh" in timing.work and timing.seconds > 0
