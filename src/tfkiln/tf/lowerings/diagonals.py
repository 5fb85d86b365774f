"""Diagonals and bands of matrices."""

import functools
from dataclasses import dataclass

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim
from tfkiln.ir.dims import max_dim, min_dim, product
from tfkiln.ir.dtypes import I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import as_size, entries, expect, scalar, static_ints


def matrix_shape(x: Tensor) -> tuple[Dim, Dim]:
    expect(x.rank >= 2, f"a matrix is needed, not a tensor of shape {list(x.shape)}")
    return x.shape[-2], x.shape[-1]


def diagonal_numbers(b: Builder, rows: Dim, columns: Dim) -> Tensor:
    """For each element of a matrix, how far it is above the main diagonal."""
    return b.iota(columns) - b.iota(rows)[:, None]


def _diagonal_range(k: Tensor | None) -> tuple[int, int]:
    listed = static_ints(k) if k else [0]
    expect(len(listed) in (1, 2) and listed[0] <= listed[-1], f"{listed} is not a diagonal or a range of them")
    return listed[0], listed[-1]


@dataclass(frozen=True)
class _Band:
    """Diagonals `low` to `high` of a matrix, packed highest first into rows of one length."""

    b: Builder
    rows: Dim
    columns: Dim
    low: int = 0
    high: int = 0
    align: str = "LEFT_LEFT"

    def __post_init__(self) -> None:
        for reach, size in ((-self.low, self.rows), (self.high, self.columns)):
            if reach > 0:
                self.b.require(reach + 1, "<=", size, "a size of {} has no diagonal {} from the main one", size, reach)

    @property
    def length(self) -> Dim:
        return min_dim(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def packed_shape(self) -> tuple[Dim, ...]:
        return (self.length,) if self.low == self.high else (self.high - self.low + 1, self.length)

    def read(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        numbers = self.high - self.b.iota(self.high - self.low + 1)[:, None]
        along = self.b.iota(self.length) - self._indent(numbers)
        rows, columns = along + core.maximum(-numbers, 0), along + core.maximum(numbers, 0)
        flat = core.reshape(x, (*x.shape[:-2], self.rows * self.columns))
        packed = core.gather(flat, rows * self.columns + columns, -1)
        if padding and self.low != self.high:
            packed = core.select((along >= 0) & (rows < self.rows) & (columns < self.columns), packed, scalar(padding))
        return core.reshape(packed, (*x.shape[:-2], *self.packed_shape))

    def write(self, x: Tensor, packed: Tensor) -> Tensor:
        batch, numbers = x.shape[:-2], diagonal_numbers(self.b, self.rows, self.columns)
        packed = core.conform(packed, (*batch, *self.packed_shape), "the diagonal")
        if self.low == self.high:
            first = max(self.low, 0)
            values = core.pad_along(packed, -1, first, self.columns - first - self.length)[..., None, :]
        else:
            along = self.b.iota(self.columns) - core.maximum(numbers, 0) + self._indent(numbers)
            flat = core.reshape(packed, (*batch, self.packed_shape[0] * self.length))
            values = core.gather(flat, (self.high - numbers) * self.length + along, -1)
        return core.select((numbers >= self.low) & (numbers <= self.high), values, x)

    def _indent(self, numbers: Tensor) -> Tensor:
        """How much padding comes before each of these diagonals."""
        lengths = core.minimum(self.rows + core.minimum(numbers, 0), self.columns - core.maximum(numbers, 0))
        above, below = (self.length - lengths if side == "RIGHT" else 0 * lengths for side in self.align.split("_"))
        return core.select(numbers > 0, above, below)


def diagonal_of(x: Tensor) -> Tensor:
    return _Band(x.builder, *matrix_shape(x)).read(x)


@lowers("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(
    b: Builder, x: Tensor, k: Tensor | None = None, padding: Tensor | None = None, *, align: str = "LEFT_LEFT"
) -> Tensor:
    return _Band(b, *matrix_shape(x), *_diagonal_range(k), align).read(x, padding)


@lowers("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(b: Builder, x: Tensor, new: Tensor, k: Tensor | None = None, *, align: str = "LEFT_LEFT") -> Tensor:
    return _Band(b, *matrix_shape(x), *_diagonal_range(k), align).write(x, new)


@lowers("MatrixDiag")
def square_diag(b: Builder, diagonal: Tensor) -> Tensor:
    expect(diagonal.rank > 0, "a diagonal cannot be a scalar")
    size = diagonal.shape[-1]
    return _Band(b, size, size).write(b.zeros((*diagonal.shape, size), diagonal.dtype), diagonal)


@lowers("MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(
    b: Builder, packed: Tensor, k: Tensor, rows: Tensor, columns: Tensor, padding: Tensor, *, align: str = "LEFT_LEFT"
) -> Tensor:
    """A size of -1 means the smallest that fits. If both are -1, the matrix is square."""
    low, high = _diagonal_range(k)
    batch_rank = packed.rank - (1 if low == high else 2)
    expect(batch_rank >= 0, f"shape {list(packed.shape)} cannot hold diagonals {low} to {high}")
    asked, least = entries(rows) + entries(columns), [packed.shape[-1] - min(high, 0), packed.shape[-1] + max(low, 0)]
    if asked == [-1, -1]:
        least = [max_dim(*least)] * 2
    height, width = (size if entry == -1 else as_size(b, entry) for entry, size in zip(asked, least, strict=True))
    background = b.full((*packed.shape[:batch_rank], height, width), scalar(padding))
    return _Band(b, height, width, low, high, align).write(background, packed)


@lowers("Diag")
def diag(b: Builder, x: Tensor) -> Tensor:
    return core.reshape(square_diag(b, core.flatten(x)), x.shape * 2)


@lowers("DiagPart")
def diag_part(b: Builder, x: Tensor) -> Tensor:
    half = x.shape[: x.rank // 2]
    square = core.reshape(core.conform(x, half * 2, "the input"), (product(half),) * 2)
    return core.reshape(diagonal_of(square), half)


@lowers("MatrixBandPart")
def band_part(b: Builder, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """A negative count keeps the whole triangle."""
    rows, columns = matrix_shape(x)
    numbers, kept = diagonal_numbers(b, rows, columns), []
    for count, distance, size in ((scalar(lower), -numbers, rows), (scalar(upper), numbers, columns)):
        if count.constant is None or count.constant > 0:
            b.check(count <= size, "a size of {} has fewer than {} diagonals", b.from_dims(size), count)
        if count.constant is None:
            kept.append((count < 0) | (distance <= count.astype(I32)))
        elif count.constant >= 0:
            kept.append(distance <= count.astype(I32))
    return core.select(functools.reduce(Tensor.__and__, kept), x, 0) if kept else x
