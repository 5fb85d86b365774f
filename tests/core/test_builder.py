import numpy as np
import pytest

from tfkiln import Error, core
from tfkiln.backends.reference.interpreter import Interpreter
from tfkiln.ir import Block, Function, Region, TensorType
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import F32, I32

n = symbol("n")


def builder(*types):
    b = core.Builder(Function("main", Region(Block(types))))
    return b, *map(b.wrap, b.function.arguments)


def finished(b, *results):
    b.insert("func.return", results)
    return Interpreter(b.function)


def test_shape_arithmetic_stays_symbolic():
    b, x, k = builder(TensorType(F32, (n, 6)), TensorType(I32, ()))
    shape = b.from_dims(x.shape)
    packed = core.stack([shape[0] * 2, k, shape[1] // 2])
    assert b.known_entries(packed) == [2 * n, None, 3]
    assert core.reshape(x, [b.dim(packed[0]), -1]).shape == (2 * n, 3)


def test_one_scalar_binds_one_symbol():
    b, k = builder(TensorType(I32, ()))
    assert b.dims(core.stack([k, k])) == (b.dim(k), b.dim(k))


def test_sizes_that_can_never_agree_are_refused_at_once():
    _, x = builder(TensorType(F32, (n, 6)))
    with pytest.raises(Error, match=r"shapes \[n, 6\] and \[5\] do not broadcast"):
        x + np.ones(5)


def test_sizes_that_may_agree_are_checked_on_each_call():
    b, x = builder(TensorType(F32, (n,)))
    run = finished(b, x + np.ones(3))
    assert run(np.ones(1, np.float32))[0].tolist() == [2, 2, 2]
    with pytest.raises(Error, match=r"shapes \[2\] and \[3\] do not broadcast"):
        run(np.ones(2, np.float32))


def test_an_arm_that_always_fails_is_an_error_only_when_taken():
    b, x = builder(TensorType(F32, (2,)))
    run = finished(b, *core.branch(x[0] > 0, lambda: [core.reshape(x, [3])], lambda: [x]))
    assert run(np.float32([-1, 5]))[0].tolist() == [-1, 5]
    with pytest.raises(Error, match="cannot reshape"):
        run(np.float32([1, 5]))


def test_updates_in_place_never_show_through_another_value():
    b, x = builder(TensorType(F32, (3,)))

    def write(buffer, i, value):
        return core.dynamic_update_slice(buffer, b.full([1], value, F32), [i])

    def step(i, buffer, before, view):
        return [write(buffer, i, (i + 1).astype(F32)), buffer, buffer[:2]]

    first = write(x, b.constant(0, I32), 9)
    fed = np.zeros(3, np.float32)
    results = finished(b, *core.for_loop(b, 3, step, [first, first, x[:2]]), first)(fed)
    assert [result.tolist() for result in results] == [[1, 2, 3], [1, 2, 0], [1, 2], [9, 0, 0]]
    assert not fed.any()
