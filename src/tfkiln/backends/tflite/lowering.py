"""The table of lowerings from core to `tfl.*`, and the detours for dtypes that a kernel lacks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import DType, Op, TensorType
from tfkiln.ir.dtypes import BF16, BOOL, C64, F16, F32, F64, I4, I8, I16, I32, I64, STRING, U4, U8, U16, U32, U64

_F = TypeVar("_F", bound=Callable[..., Any])

FLOAT = (F32,)
INTEGER = (I32, I64)
NUMBER = (F32, I32, I64)
MOVABLE = (F32, I32, I64, I8, U8, I16, BOOL)
"""What every kernel that only moves data takes."""

DEQUANTIZERS = ("core.dequantise", "tfl.dequantize")

_WIDER = {**dict.fromkeys([BOOL, I4, U4, I8, U8, I16, U16], I32), U32: I64, F16: F32, BF16: F32}
_BLIND_TO_SIGN = ("add", "sub", "mul", "neg", "not", "and", "or", "xor", "shift_left", "equal", "not_equal")


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Tensor | Sequence[Tensor] | None]
    dtypes: Collection[DType] | None
    data: slice
    """The operands that have the op's dtype, as opposed to indices and conditions."""
    moves: bool
    when: Callable[[Op], bool]
    """Which composites it takes. The others are expanded."""


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *kinds: str,
    dtypes: Collection[DType] | None = None,
    data: slice = slice(None),
    moves: bool = False,
    when: Callable[[Op], bool] = bool,
) -> Callable[[_F], _F]:
    """The function takes a builder, the type of the op's first result, its operands, and its attributes by keyword.

    It sees only `dtypes`, and builds `tfl.*` ops or simpler core ops. If it gives None, the op is a blocker.
    """

    def register(function: _F) -> _F:
        lowering = Lowering(function, MOVABLE if moves and not dtypes else dtypes, data, moves, when)
        LOWERINGS.update({f"core.{kind}": lowering for kind in kinds})
        return function

    return register


def is_between_grids(op: Op) -> bool:
    """Whether it reads only levels and its result is rounded, so that an integer kernel will take it."""
    user = op.result.sole_user
    return all(x.producer(*DEQUANTIZERS) for x in op.operands) and user is not None and user.name == "core.quantise"


def data_dtype(op: Op) -> DType:
    lowering = LOWERINGS.get(op.name)
    return next(iter((*op.operands[lowering.data if lowering else slice(None)], *op.results))).type.dtype


def lower(b: Builder, op: Op, narrow_float64: bool) -> Tensor | Sequence[Tensor] | None:
    lowering = LOWERINGS[op.name]
    if any(value.type.dims is None for value in (*op.operands, *op.results)):
        return None
    if lowering.dtypes is None or (dtype := data_dtype(op)) in lowering.dtypes:
        return lowering.function(b, op.results[0].type if op.results else None, *b.operands(op), **op.attrs)
    moves = lowering.moves or op.attrs.get("combine") == "set"
    if dtype in _WIDER:
        return _through(b, op, _WIDER[dtype], Tensor.astype)
    if (moves and dtype in (F64, C64, U64)) or (dtype == U64 and op.kind in _BLIND_TO_SIGN):
        return _through(b, op, I64, core.bitcast)
    if dtype == F64 and narrow_float64:
        return _through(b, op, F32, Tensor.astype)
    return _by_positions(b, op) if dtype == STRING and moves else None


def _through(b: Builder, op: Op, dtype: DType, convert: Callable[[Tensor, DType], Tensor]) -> list[Tensor]:
    """`op`, done in another dtype."""
    operands, data, original = b.operands(op), LOWERINGS[op.name].data, data_dtype(op)
    operands[data] = [convert(operand, dtype) for operand in operands[data]]
    if op.binds:
        types = [TensorType(dtype, result.type.shape) for result in op.results]
        results = b.insert(op.name, operands, types, dict(op.attrs), binds=op.binds)
    else:
        results = b.emit_all(op.kind, *operands, **op.attrs)
    if op.kind == "reduce" and op.attrs["kind"] in ("min", "max") and original.is_integer:
        results = [core.clamp(results[0], original.lowest, original.highest)]  # Where nothing was reduced.
    return [
        convert(new, old.type.dtype) if new.dtype != old.type.dtype else new
        for new, old in zip(results, op.results, strict=True)
    ]


def _by_positions(b: Builder, op: Op) -> Tensor | None:
    """Few kernels move strings. The op moves their positions instead, and one look-up follows."""
    operands, data = b.operands(op), LOWERINGS[op.name].data
    if len(operands[data]) != 1 or op.binds:
        return None
    (strings,) = operands[data]
    operands[data] = [core.reshape(b.iota(strings.size), strings.shape)]
    positions = core.expand_dims(b.emit(op.kind, *operands, **op.attrs), -1)
    return b.insert("tfl.gather_nd", [core.flatten(strings), positions], [op.result.type])[0]
