"""Ways of reading operands that many lowerings share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tfkiln import core
from tfkiln.core import Builder, NotConstantError, Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import Dim, Symbolic
from tfkiln.ir.dims import provably_le
from tfkiln.ir.dtypes import BF16, F16, F32, I32, I64
from tfkiln.tf.lowering import lowers

Entry: TypeAlias = Dim | Tensor
"""An integer that sizes decide, or a scalar tensor where data does."""

_KEEP_THEIR_VALUES = ("reshape", "broadcast", "transpose", "slice", "reverse")


def lowers_to(**functions: Callable[..., Any]) -> None:
    """Register ops that are no more than a function of their inputs."""

    def register(kind: str, function: Callable[..., Any]) -> None:
        lowers(kind)(lambda _, *inputs: function(*inputs))

    for kind, function in functions.items():
        register(kind, function)


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidError(message)


def ranked(x: Tensor, rank: int, what: str = "the input") -> Tensor:
    expect(x.rank == rank, f"{what} must have rank {rank}, but has shape {list(x.shape)}")
    return x


def scalar(x: Tensor) -> Tensor:
    return core.reshape(x, ())


def static_int(x: Tensor) -> int:
    return int(x.builder.static(scalar(x)))


def static_ints(x: Tensor) -> list[int]:
    return [int(entry) for entry in x.builder.static(core.flatten(x))]


def distinct_axes(x: Tensor, axes: Tensor) -> list[int]:
    listed = [core.normal_axis(axis, x.rank) for axis in static_ints(axes)]
    expect(len(set(listed)) == len(listed), f"an axis is repeated in {listed}")
    return listed


def fixed(dim: Dim) -> int:
    """`dim` as an integer, for a lowering that has to loop over it or to choose by it."""
    if isinstance(dim, Symbolic):
        raise NotConstantError
    return dim


def widened(x: Tensor) -> Tensor:
    """Half precision as float32, for formulas of several steps."""
    return x.astype(F32) if x.dtype in (F16, BF16) else x


def in_single_precision(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: function(*map(widened, inputs)).astype(inputs[0].dtype)


def as_index(x: Tensor) -> Tensor:
    """Widens narrow integers to int32, so that they can be compared with sizes."""
    return x if x.dtype in (I32, I64) else x.astype(I32 if x.dtype.bits < 32 else I64)


def entries(x: Tensor, verify: bool = True) -> list[Entry]:
    """The entries of a small integer tensor, flattened."""
    flat = as_index(x)
    known = x.builder.known_entries(flat, verify)
    return [core.flatten(flat)[index] if entry is None else entry for index, entry in enumerate(known)]


def as_size(b: Builder, entry: Entry) -> Dim:
    return b.dim(b.tensor(entry, I64))


def positions(b: Builder, shape: Sequence[Dim], axis: int) -> Tensor:
    """0, 1, 2... along `axis`, ready to broadcast against `shape`."""
    axis = core.normal_axis(axis, len(shape))
    return core.reshape(b.iota(shape[axis]), (shape[axis],) + (1,) * (len(shape) - 1 - axis))


def with_trailing_axes(x: Tensor, rank: int) -> Tensor:
    """`x`, ready to broadcast against the leading axes of a tensor of this rank."""
    return core.reshape(x, x.shape + (1,) * (rank - x.rank))


def check_indices(indices: Tensor, limit: Dim, what: str = "an index") -> None:
    """Fail unless all are in [0, limit)."""
    b = indices.builder
    largest = _largest_index(indices)
    if indices.size == 0 or (largest is not None and provably_le(largest + 1, limit)):
        return
    indices = as_index(indices)
    b.check((indices >= 0) & (indices < limit), what + " is not in [0, {})", b.from_dims(limit, I64))


def _largest_index(indices: Tensor) -> Dim | None:
    """An upper bound on indices that are known not to be negative."""
    while (op := indices.producer(*_KEEP_THEIR_VALUES, "cast")) and indices.dtype in (I32, I64):
        indices = indices.builder.wrap(op.operands[0])
    if (array := indices.constant) is not None and array.size and indices.dtype.is_integer:
        return int(array.max()) if array.min() >= 0 else None
    if op := indices.producer("iota", "argsort", "top_k", "nonzero", "arg_reduce"):
        if op.kind == "top_k" and indices.value is op.results[0]:
            return None
        extent: Dim = (op.operands or op.results)[0].type.shape[op.attrs.get("axis", -1)]
        return extent - 1
    return None
