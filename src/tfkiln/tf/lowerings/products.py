"""Matrix products and Einstein sums."""

from collections.abc import Iterable

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, DType
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect, positions, ranked

_BROADCAST_LABELS = "0123456789"


@lowers("MatMul")
def matmul(b: Builder, x: Tensor, y: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    return core.matmul(ranked(x, 2, "a matrix"), ranked(y, 2, "a matrix"), transpose_a, transpose_b)


@lowers("SparseMatMul")
def mostly_zero_matmul(b: Builder, x: Tensor, y: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    return matmul(b, x.astype(F32), y.astype(F32), transpose_a=transpose_a, transpose_b=transpose_b)


@lowers("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(b: Builder, x: Tensor, y: Tensor, *, adj_x: bool, adj_y: bool, Tout: DType | None = None) -> Tensor:
    x, y = x.astype(Tout or x.dtype), y.astype(Tout or y.dtype)
    return core.matmul(core.conj(x) if adj_x else x, core.conj(y) if adj_y else y, adj_x, adj_y)


@lowers("Cross")
def cross(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    x = core.conform(x, (*x.shape[:-1], 3))
    y = core.conform(y, x.shape)
    return core.stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], -1)


@lowers("XlaEinsum")
def einsum_of_two(b: Builder, x: Tensor, y: Tensor, *, equation: str) -> Tensor:
    return einsum(b, [x, y], equation=equation)


@lowers("Einsum")
def einsum(b: Builder, inputs: list[Tensor], *, equation: str) -> Tensor:
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    expect(bool(arrow) and len(terms) == len(inputs) <= 2, f"{equation!r} does not fit {len(inputs)} inputs")
    terms = [_spelled_out(term, x.rank) for term, x in zip(terms, inputs, strict=True)]
    broadcast = sorted({label for term in terms for label in term if label in _BROADCAST_LABELS})
    expect("..." in output or not broadcast, f"the output of {equation!r} needs an ellipsis")
    output = output.replace("...", "".join(broadcast))
    expect(set(output) <= set("".join(terms)), f"the output of {equation!r} has a label that no input has")
    factors = [
        _Labelled(x, term).diagonal().summed_to(output + "".join(terms[:index] + terms[index + 1 :]))
        for index, (x, term) in enumerate(zip(inputs, terms, strict=True))
    ]
    return (factors[0].times(factors[1], output) if factors[1:] else factors[0]).spread_to(output)


def _spelled_out(term: str, rank: int) -> str:
    """Replaces an ellipsis with a digit for each of its axes, counted from the right as broadcasting does."""
    count = rank - len(term.replace("...", ""))
    expect(count == 0 or (count > 0 and "..." in term), f"{term!r} does not fit a tensor of rank {rank}")
    return term.replace("...", _BROADCAST_LABELS[len(_BROADCAST_LABELS) - count :])


class _Labelled:
    """A tensor with a letter for each axis."""

    def __init__(self, tensor: Tensor, labels: Iterable[str]) -> None:
        self.tensor = tensor
        self.labels = "".join(labels)

    def sizes(self, labels: str) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: str) -> Tensor:
        return core.transpose(self.tensor, map(self.labels.index, labels))

    def diagonal(self) -> "_Labelled":
        """The same tensor with each repeated label taken along its diagonal, so that every label occurs once."""
        distinct = "".join(dict.fromkeys(self.labels))
        if distinct == self.labels:
            return self
        x = core.conform(self.tensor, self.sizes(self.labels), "an input with a repeated label")
        return _Labelled(core.gather(core.flatten(x), _offsets(x, self.labels, distinct)), distinct)

    def spread_to(self, labels: str) -> Tensor:
        """The opposite of `diagonal`: zeros where a repeated label's positions differ."""
        if len(labels) == len(self.labels):
            return self.arranged(labels)
        zeros = self.tensor.builder.zeros(self.sizes(labels), self.tensor.dtype)
        offsets = core.flatten(_offsets(zeros, labels, self.labels))
        return core.reshape(core.scatter(core.flatten(zeros), offsets, core.flatten(self.tensor)), zeros.shape)

    def summed_to(self, needed: str) -> "_Labelled":
        dropped = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Labelled(core.reduce(self.tensor, "sum", dropped), (label for label in self.labels if label in needed))

    def times(self, other: "_Labelled", output: str) -> "_Labelled":
        shared = [label for label in self.labels if label in other.labels]
        batch = "".join(sorted((label for label in shared if label in output), key=output.index))
        summed = "".join(label for label in shared if label not in output)
        for label in (label for label in shared if label not in _BROADCAST_LABELS):
            (ours,), (theirs,) = self.sizes(label), other.sizes(label)
            self.tensor.builder.require(ours, "==", theirs, f"label {label} has sizes {{}} and {{}}", ours, theirs)
        rows, columns = ("".join(label for label in x.labels if label not in shared) for x in (self, other))
        left, transpose_left = self._as_matrices(batch, rows, summed)
        right, transpose_right = other._as_matrices(batch, summed, columns)
        if not batch and not transpose_left and rows:  # A dense layer keeps the leading axes of its input.
            left = core.reshape(left, (*self.sizes(rows), left.shape[-1]))
        result = core.matmul(left, right, transpose_left, transpose_right)
        shape = (*result.shape[: len(batch)], *self.sizes(rows), *other.sizes(columns))
        return _Labelled(core.reshape(result, shape), batch + rows + columns)

    def _as_matrices(self, batch: str, rows: str, columns: str) -> tuple[Tensor, bool]:
        """The tensor as a batch of matrices, and whether they are transposed.

        They are if that leaves the last axis last.
        """
        transposed = bool(rows and columns) and self.labels[-1] in rows
        first, second = (columns, rows) if transposed else (rows, columns)
        shape = (*self.sizes(batch), product(self.sizes(first)), product(self.sizes(second)))
        return core.reshape(self.arranged(batch + first + second), shape), transposed


def _offsets(x: Tensor, labels: str, distinct: str) -> Tensor:
    """For each value of the distinct labels, its flat position in `x`."""
    shape = [x.shape[labels.index(label)] for label in distinct]
    steps = (positions(x.builder, shape, distinct.index(label)) for label in labels)
    terms = [step * product(x.shape[axis + 1 :]) for axis, step in enumerate(steps)]
    return core.broadcast_to(sum(terms[1:], terms[0]), shape)
