"""JAX spells out functions that core has composites for. These put the composites back as the ops are lowered."""

import graphlib
import math

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor, definition_of
from tfkiln.ir import Array, Op, Value
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32
from tfkiln.rewrite.patterns import Pattern, node, one_of, var

_x = var("x")
_ERFC_OPS = ("add", "sub", "mul", "div", "neg", "abs", "exp", "less", "select")
_ERFC_SIZES = range(40, 100)


def _reduction(kind: str, of: Pattern) -> Pattern:
    reduced = node("reduce", of, kind=kind, axes=var("axes"))
    return one_of(node("reshape", reduced), reduced)


_LOGISTIC_DIVISOR = node("exp", node("neg", _x)) + 1
_SOFTMAX_DIVISOR = _reduction("sum", node("exp", _x - _reduction("max", _x).named("peak")).named("powers"))


def maximum(x: Tensor, y: Tensor) -> Tensor:
    """A reduction with `initial=-inf` ends in a maximum with it."""
    if x.dtype.is_float and x.shape == () and x.splat == -math.inf:
        return y
    return core.maximum(x, y)


def quotient(x: Tensor, y: Tensor) -> Tensor | None:
    """x / y, if that is a logistic function, a softmax or a mean."""
    b = x.builder
    if not x.dtype.is_float:
        return None
    if x.shape == () and x.splat == 1 and (found := _LOGISTIC_DIVISOR.match(y.value)):
        return core.logistic(b.wrap(found["x"]))
    if (found := _SOFTMAX_DIVISOR.match(y.value)) and found["powers"] is x.value and len(found["axes"]) == 1:
        (axis,) = found["axes"]
        if {_ranked(y.value, x.rank), _ranked(found["peak"], x.rank)} == {core.with_dim(x.shape, axis, 1)}:
            return core.move_axis(core.softmax(core.move_axis(b.wrap(found["x"]), axis, -1)), -1, axis)
    if y.shape == () and (found := _reduction("sum", _x).match(x.value)):
        count = product(found["x"].type.shape[axis] for axis in found["axes"])
        if count == _as_count(y):
            return core.reshape(core.mean(b.wrap(found["x"]), found["axes"]), x.shape)
    return None


def _ranked(value: Value, rank: int) -> tuple[object, ...]:
    return (1,) * (rank - len(value.type.shape)) + value.type.shape


def _as_count(y: Tensor) -> object:
    cast = y.producer("cast")
    if cast and cast.operands[0].type.dtype.is_integer:
        return y.builder.known_entries(y.builder.operands(cast)[0])[0]
    return y.splat and float(y.splat)


def choice(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A select. StableHLO has no erfc, so that of a GELU arrives as a choice among polynomials."""
    chosen = core.select(condition, x, y)
    found = (node("abs", _x) < 1).match(condition.value)
    if found and chosen.dtype == F32 and _is_erfc(chosen.value, found["x"]):
        return core.erfc(x.builder.wrap(found["x"]))
    return chosen


def _is_erfc(result: Value, argument: Value) -> bool:
    """Each XLA version has its own spelling, so this goes by values.

    The formula is smooth between the numbers that it compares with, so it is tried on and around each of those too.
    """
    ops = _formula(result, argument)
    if len(ops) not in _ERFC_SIZES or result.type != argument.type:
        return False
    numbers = np.array(
        [value.constant for op in ops for value in op.operands if value.constant is not None], np.float32
    )
    edges = np.concatenate(
        [abs(numbers), np.sqrt(abs(numbers)), np.geomspace(1e-38, 1e38, 200), np.arange(0, 10, 0.01)]
    )
    edges = edges.astype(np.float32)
    points = np.concatenate(
        [edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf), [np.inf, np.nan]], dtype=np.float32
    )
    values: dict[Value, Array] = {argument: np.concatenate([points, -points])}
    with np.errstate(all="ignore"):
        for op in ops:
            definition = definition_of(op)
            assert definition and definition.evaluate
            values[op.result] = definition.evaluate(*(values.get(value, value.constant) for value in op.operands))
    exact = np.vectorize(math.erfc)(values[argument].astype(float))
    return bool(np.allclose(values[result], exact, rtol=2e-5, atol=1e-37, equal_nan=True))


def _formula(result: Value, argument: Value) -> list[Op]:
    """The ops, in order, that compute `result` from `argument` and numbers. Empty if it needs anything else."""
    found: dict[Op, None] = {}
    pending = [result]
    for value in pending:
        if value is argument or value.op in found or (value.constant is not None and value.type.shape == ()):
            continue
        if value.op is None or value.op.kind not in _ERFC_OPS or len(found) > _ERFC_SIZES.stop:
            return []
        found[value.op] = None
        pending += value.op.operands
    needs = {op: [value.op for value in op.operands if value.op in found] for op in found}
    return [op for op in graphlib.TopologicalSorter(needs).static_order() if op]
