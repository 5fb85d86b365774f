"""Computes symbolic sizes from the shapes of tensors, inside one subgraph.

LiteRT evaluates SHAPE, and slices, sums, products and packs of its results, when it allocates. Tensors whose shapes
come from those stay static, which is what lets it plan their memory and prepare each kernel once.
"""

from collections.abc import Callable, Iterable
from functools import reduce

from tfkiln.backends.tflite.vocabulary import UNFUSED, indices, tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, DType, Shape, Symbolic, TensorType, Value
from tfkiln.ir.dims import Atom, least_dividend
from tfkiln.ir.dtypes import BOOL, I32

_SCALAR = indices()


class Sizes:
    """`borrow` gives a tensor that has a symbol as one of its sizes, from outside the subgraph."""

    def __init__(self, b: Builder, borrow: Callable[[Symbolic], Value]) -> None:
        self.b = b
        self.borrow = borrow
        self.sources: dict[Dim, tuple[Value, int]] = {}
        self.scalars: dict[Dim, Tensor] = {}
        self.shapes: dict[Value, Tensor] = {}
        self.vectors: dict[Shape, Tensor] = {}

    def learn(self, values: Iterable[Value]) -> None:
        for value in values:
            for axis, dim in enumerate(value.type.dims or ()):
                if isinstance(dim, Symbolic):
                    self.sources.setdefault(dim, (value, axis))

    def bind(self, symbol: Dim, scalar: Tensor) -> None:
        self.scalars[symbol] = scalar if scalar.dtype == I32 else tfl("cast", _SCALAR, scalar)

    def carrier(self, symbol: Symbolic) -> Value:
        """A tensor that has `symbol` as a size. An empty one is made for a size that came from data."""
        if symbol not in self.sources:
            if symbol in self.scalars:
                shape = self.tensor((symbol, 0), (2,), I32)
                self.learn([tfl("fill", TensorType(BOOL, (symbol, 0)), shape, self.b.constant(False)).value])
            else:
                self.learn([self.borrow(symbol)])
        return self.sources[symbol][0]

    def tensor(self, entries: Shape, shape: Shape, dtype: DType) -> Tensor:
        result = self._vector(entries) if shape else self._scalar(entries[0])
        if len(shape) > 1:
            result = tfl("reshape", indices(*shape), result, vector(self.b, shape))
        return result if dtype == I32 else tfl("cast", TensorType(dtype, shape), result)

    def _vector(self, entries: Shape) -> Tensor:
        if entries not in self.vectors:
            alike = (self.sources[entry][0] for entry in entries if entry in self.sources)
            if source := next((value for value in alike if value.type.shape == entries), None):
                return self._shape(source)
            scalars = map(self._scalar, entries)
            self.vectors[entries] = tfl("pack", indices(len(entries)), *scalars, values_count=len(entries), axis=0)
        return self.vectors[entries]

    def _shape(self, value: Value) -> Tensor:
        if value not in self.shapes:
            self.shapes[value] = tfl("shape", indices(len(value.type.shape)), self.b.wrap(value), out_type="int32")
        return self.shapes[value]

    def _scalar(self, dim: Dim) -> Tensor:
        if isinstance(dim, int):
            return self.b.constant(dim, I32)
        if dim not in self.scalars:
            self.scalars[dim] = self._compute(dim)
        return self.scalars[dim]

    def _compute(self, dim: Symbolic) -> Tensor:
        # Reading a later tensor's shape makes a delegate hand that tensor over, so arithmetic is preferred.
        is_polynomial = all(atom.kind == "symbol" for atoms in dim.terms for atom in atoms)
        if dim.atom and is_polynomial:
            self.carrier(dim)
        if dim in self.sources and (dim.atom or not is_polynomial or self.sources[dim][0].op is None):
            return self._read(*self.sources[dim])
        if dim.atom:
            return self._atom(dim.atom)
        terms = []
        for atoms, coefficient in dim.terms.items():
            factors: list[Dim] = [
                *(Symbolic({(atom,): 1}) for atom in atoms),
                *([coefficient] if coefficient != 1 or not atoms else []),
            ]
            terms.append(reduce(_multiply, map(self._scalar, factors)))
        return reduce(lambda x, y: tfl("add", _SCALAR, x, y, **UNFUSED), terms)

    def _read(self, value: Value, axis: int) -> Tensor:
        bounds = (vector(self.b, [bound]) for bound in (axis, axis + 1, 1))
        return tfl("strided_slice", _SCALAR, self._shape(value), *bounds, shrink_axis_mask=1)

    def _quotient(self, dividend: Dim, divisor: int) -> Tensor:
        whole, rest = least_dividend(dividend, divisor)
        quotient = tfl("floor_div", _SCALAR, self._scalar(rest), self._scalar(divisor))
        return quotient if whole == 0 else tfl("add", _SCALAR, self._scalar(whole), quotient, **UNFUSED)

    def _atom(self, atom: Atom) -> Tensor:
        if atom.kind == "floordiv" and isinstance(divisor := atom.args[1], int):
            return self._quotient(atom.args[0], divisor)
        args, one = [self._scalar(arg) for arg in atom.args], self._scalar(1)
        if atom.kind == "broadcast":
            return reduce(
                lambda x, y: tfl("select_v2", _SCALAR, tfl("equal", TensorType(BOOL, ()), x, one), y, x), args
            )
        if atom.kind == "floordiv":  # A size divided by 0 is 0.
            quotient = tfl("floor_div", _SCALAR, args[0], tfl("maximum", _SCALAR, args[1], one))
            return _multiply(quotient, tfl("minimum", _SCALAR, args[1], one))
        return tfl({"min": "minimum", "max": "maximum"}[atom.kind], _SCALAR, *args)


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    return tfl("mul", _SCALAR, x, y, **UNFUSED)
