"""Checks, growing lists and the caches."""

import jax
import numpy as np
import pytest
from support.core_programs import executable, same_as_reference
from support.core_semantics import normal

from tfkiln import Error, core
from tfkiln.backends.xla import client
from tfkiln.backends.xla import executable as xla
from tfkiln.ir.dtypes import F32, I32


@pytest.fixture
def compiled_texts(monkeypatch):
    texts, original = [], client.Devices.compile
    monkeypatch.setattr(client.Devices, "compile", lambda *args: texts.append(args[1]) or original(*args))
    return texts


def test_results_are_the_callers_own():
    x = normal(64)
    run = executable(lambda b, x: [x, x, b.constant(normal(2000))], x)
    first = run.call(x)
    for result in first:
        result[:] = 0
    np.testing.assert_array_equal(x, normal(64))
    np.testing.assert_array_equal(run.call(x)[2], normal(2000))


def test_wide_types_leave_jax_as_it_was():
    same_as_reference(lambda b, x: x + 1, np.int64(1 << 40))
    assert not jax.config.jax_enable_x64


def test_a_requirement_fails_with_the_sizes():
    run = executable(lambda b, x, y: core.matmul(x, y), normal(2, 3), normal(3, 2))
    with pytest.raises(Error, match=r"cannot multiply shapes \[2, 3\] and \[4, 2\]"):
        run.call(normal(2, 3), normal(4, 2))


def test_a_requirement_in_an_arm_fails_only_when_the_arm_is_taken():
    def program(b, taken, x):
        return core.branch(taken, lambda: [core.reshape(x, [2, 2])[0]], lambda: [x[:2]])

    run = same_as_reference(program, np.False_, normal(3), also=[(np.True_, normal(4))])
    with pytest.raises(Error, match=r"cannot reshape \[3\]"):
        run.call(np.array(True), normal(3))


@pytest.mark.parametrize("in_condition", [False, True])
def test_the_first_failed_check_stops_an_endless_loop(in_condition):
    def program(b, limit):
        def checked(i, wanted):
            if wanted:
                b.check(i < limit, "reached {}", i)
            return i

        proceed, step = lambda i: checked(i, in_condition) >= 0, lambda i: [checked(i, not in_condition) % 9 + 1]
        (last,) = core.while_loop(b, proceed, step, [b.constant(0, I32)])
        b.check(last < 0, "a later check")
        return last

    with pytest.raises(Error, match="reached 7"):
        executable(program, np.int32(0)).call(np.array(7, np.int32))


def collect_even(b, count):
    """Appends to one list in each iteration, and to another in every second one."""

    def appended(buffer, length, value):
        row = core.broadcast_to(value.astype(F32), (1, *buffer.shape[1:]))
        return [core.dynamic_update_slice(core.grow(buffer, length + 1), row, [length]), length + 1]

    def step(i, every, evens, length):
        kept = core.branch(core.equal(i % 2, 0), lambda: appended(evens, length, i), lambda: [evens, length])
        return [appended(every, i, i)[0], *kept]

    every, evens, length = core.for_loop(b, count, step, [b.zeros((0, 2), F32), b.zeros((3,), F32), b.constant(0, I32)])
    return [every[: b.dim(count)], evens[: b.dim(length)]]


def test_growing_lists_stay_in_the_compiled_loop(compiled_texts):
    same_as_reference(collect_even, np.int32(5), also=[(np.int32(count),) for count in (0, 64, 65, 300, 7)])
    loops = [text for text in compiled_texts if "stablehlo.while" in text]
    assert loops == compiled_texts
    assert len(loops) == 4  # Capacities (64, 64), (256, 64), (256, 256) and (1024, 256).


def test_a_buffer_longer_than_the_first_capacity():
    def program(b, x, rows):
        return core.dynamic_slice(core.grow(x, rows), [rows - 2], [2])

    same_as_reference(program, normal(100), np.int32(101), also=[(normal(3), np.int32(5000))])


def test_a_size_that_a_loop_might_change_but_does_not(compiled_texts):
    def program(b, x, y, count):
        return core.for_loop(b, count, lambda i, total: [core.tanh(total + y)], [x])

    run = same_as_reference(program, normal(3), normal(3), np.int32(4))
    assert ["stablehlo.while" in text for text in compiled_texts] == [True]
    assert run.call(normal(1), normal(3), np.array(2, np.int32))[0].shape == (3,)
    assert run.call(normal(1), normal(3), np.array(0, np.int32))[0].shape == (1,)


def test_what_follows_a_product_in_a_loop_keeps_its_extremes():
    def program(b, x):
        def step(i, *_):
            y = core.matmul(x + i.astype(F32), b.constant(np.eye(128, dtype=np.float32)))
            return [core.maximum(y, 0), core.minimum(y, 6), core.tanh(y), core.exp(y), core.logistic(y), core.log(y)]

        return core.for_loop(b, count, step, [x] * 6)

    x, count = normal(32, 128), 2
    x[:7] = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 100, -100])[:, None]
    same_as_reference(program, x, open_axes=False)


def test_a_start_from_data_does_not_recompile(compiled_texts):
    starts = [(normal(9), np.int32(start)) for start in range(6)]
    same_as_reference(lambda b, x, at: core.dynamic_slice(x, [at], [3]) * 2, *starts[0], also=starts)
    assert len(compiled_texts) == 1


def test_old_shapes_are_forgotten_and_weights_are_shared(compiled_texts, monkeypatch):
    monkeypatch.setattr(xla, "SHAPES_KEPT", 2)
    placed, to_device = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda array: placed.append(array) or to_device(array))
    calls = [(normal(rows, 40),) for rows in (2, 1, 3, 1, 2)]
    same_as_reference(lambda b, x: core.matmul(x, b.constant(normal(40, 50))), normal(1, 40), also=calls)
    assert len(compiled_texts) == 4
    assert len(placed) == 1


def test_the_cache_on_disk_is_used_and_may_be_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TFKILN_CACHE", str(tmp_path))
    same_as_reference(lambda b, x: x * 3, normal(2))
    (entry,) = tmp_path.glob("xla-*/*")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "jit", None)
        same_as_reference(lambda b, x: x * 3, normal(2))
    entry.write_bytes(entry.read_bytes()[:100])
    same_as_reference(lambda b, x: x * 3, normal(2))
    assert entry.stat().st_size > 100
