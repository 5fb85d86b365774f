"""How much arithmetic a function does and how much memory it must touch, counted from the ops that one call ran."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tfkiln.core import definition_of
from tfkiln.ir import Op, Role, Value
from tfkiln.ir.dims import evaluate

Sizes = Mapping[str, int]

_PICKING = ("gather", "slice", "dynamic_slice")
_RELABELLING = ("core.reshape", "core.broadcast")


@dataclass
class Work:
    """`operations` count as float32 ones: a multiply-add is two, and one on float64 counts double.

    A function such as `exp` counts as one. `bytes` are those that must be read or written however the ops are fused.
    """

    operations: float = 0
    bytes: int = 0


def count_work(executions: Iterable[tuple[Op, Sizes]], layer_of: Callable[[Op], str]) -> dict[str, Work]:
    """For each layer. A value counts as bytes if it enters or leaves the layer, and not if it stays inside."""
    layers: defaultdict[str, Work] = defaultdict(Work)
    first_readers: dict[tuple[str, Value], Op] = {}
    for op, sizes in executions:
        if op.name in _RELABELLING:
            continue
        name = layer_of(op)
        layers[name].operations += operations_of(op, sizes)
        # An update inside a loop is made in place.
        is_in_place = op.kind in ("dynamic_update_slice", "scatter", "grow") and op.block.op is not None
        for value in dict.fromkeys(map(_source, op.operands[1:] if is_in_place else op.operands)):
            if value.op and value.constant is None and layer_of(value.op) == name:
                continue
            if op.kind in _PICKING and value is _source(op.operands[0]):
                layers[name].bytes += min(_bytes(value, sizes), _bytes(op.result, sizes))
            elif first_readers.setdefault((name, value), op) is op:
                layers[name].bytes += _bytes(value, sizes)
        for result in () if is_in_place else op.results:
            if any(user.role is Role.TERMINATOR or layer_of(user) != name for user in _readers(result)):
                layers[name].bytes += _bytes(result, sizes)
    return dict(layers)


def operations_of(op: Op, sizes: Sizes) -> float:
    """By the textbook's algorithm, so a kernel that multiplies less may seem to pass the machine's peak."""
    definition = definition_of(op)
    if definition is None or not op.operands:
        return 0
    x, dtype = _shape(op.operands[0], sizes), op.operands[-1].type.dtype
    results, weight = math.prod(_shape(op.results[0], sizes)), max(dtype.bits / 32, 1)
    if op.kind == "matmul":
        return 2 * results * x[-2 if op.attrs["transpose_x"] else -1] * weight * (2 if dtype.is_complex else 1)
    if op.kind == "conv":
        return 2 * results * math.prod(_shape(op.operands[1], sizes)[:-1]) * weight
    if op.kind == "kernel_gradient":
        return 2 * results * math.prod(_shape(op.operands[1], sizes)[:-1]) * weight
    if op.kind == "conv_transpose":
        return 2 * math.prod(x) * math.prod(_shape(op.operands[1], sizes)[:-1]) * weight
    if op.kind in ("fft", "rfft", "irfft"):
        length = max(x[-1], _shape(op.result, sizes)[-1], 1)
        return (5 if op.kind == "fft" else 2.5) * math.prod(x[:-1]) * length * math.log2(length)
    if op.kind in ("reduce", "arg_reduce", "cumulative"):
        return math.prod(x) * weight
    return results * weight if definition.elementwise else 0


def _source(value: Value) -> Value:
    while op := value.producer(*_RELABELLING):
        value = op.operands[0]
    return value


def _readers(value: Value) -> list[Op]:
    readers, pending = [], list(value.users)
    while pending:
        if (user := pending.pop()).name in _RELABELLING:
            pending += user.result.users
        else:
            readers.append(user)
    return readers


def _shape(value: Value, sizes: Sizes) -> list[int]:
    return [max(evaluate(size, sizes), 0) for size in value.type.dims or ()]


def _bytes(value: Value, sizes: Sizes) -> int:
    return math.prod(_shape(value, sizes)) * value.type.dtype.bits // 8
