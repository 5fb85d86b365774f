"""Writes StableHLO ops in MLIR's generic form. Where a size is symbolic, the op's dynamic variant is written."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tfkiln.ir import Array, Dim, DType, Shape, TensorType
from tfkiln.ir.dims import Atom, least_dividend, terms_of
from tfkiln.ir.dtypes import BOOL, I8, I32, U8

_SIZE = TensorType(I32, ())


@dataclass(frozen=True)
class Ref:
    """A value in the text."""

    name: str
    type: TensorType

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape


def type_text(type: TensorType) -> str:
    return f"tensor<{''.join(f'{dim}x' if isinstance(dim, int) else '?x' for dim in type.shape)}{type.dtype.mlir}>"


def integers(values: Iterable[Dim]) -> str:
    listed = ", ".join(map(str, values))
    return f"array<i64: {listed}>" if listed else "array<i64>"


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


class Writer:
    """Gathers the lines of one function. `sources` says which value and axis give each symbol its size."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sources: dict[str, tuple[Ref, int]] = {}
        self._numbers = itertools.count()
        self._sizes: ChainMap[Dim, Ref] = ChainMap()

    def fresh(self, type: TensorType) -> Ref:
        return Ref(f"%{next(self._numbers)}", type)

    def op(self, name: str, operands: Sequence[Ref], type: TensorType, *regions: str, **attrs: str) -> Ref:
        return self.op_with_results(name, operands, [type], *regions, **attrs)[0]

    def op_with_results(
        self, name: str, operands: Sequence[Ref], types: Sequence[TensorType], *regions: str, **attrs: str
    ) -> list[Ref]:
        """A name without a dialect is StableHLO's."""
        results = [self.fresh(type) for type in types]
        parts = [f"{', '.join(result.name for result in results)} ="] if results else []
        parts.append(f'"{name if "." in name else f"stablehlo.{name}"}"({", ".join(ref.name for ref in operands)})')
        if regions:
            parts.append(f"({', '.join(regions)})")
        if attrs:
            parts.append(f"{{{', '.join(f'{key} = {text}' for key, text in attrs.items())}}}")
        given = ", ".join(type_text(operand.type) for operand in operands)
        self.lines.append(f"{' '.join(parts)} : ({given}) -> ({', '.join(map(type_text, types))})")
        return results

    def region(self, types: Iterable[TensorType], body: Callable[..., Sequence[Ref]]) -> str:
        """`body` takes the block's arguments, writes its ops, and gives what it returns."""
        arguments = [self.fresh(type) for type in types]
        outside = self.lines, self._sizes
        self.lines, self._sizes = [], self._sizes.new_child()
        self.op_with_results("return", body(*arguments), [])
        inside, (self.lines, self._sizes) = self.lines, outside
        label = f"^bb0({', '.join(f'{ref.name}: {type_text(ref.type)}' for ref in arguments)}):"
        return "\n".join(["{", *([label] if arguments else []), *inside]).replace("\n", "\n  ") + "\n}"

    # Elements

    def constant(self, array: Array, dtype: DType) -> Ref:
        if dtype.bits < 8:
            byte = I8 if dtype.kind == "int" else U8
            return self.convert(self.constant(array.astype(byte.numpy), byte), dtype)
        type = TensorType(dtype, array.shape)
        return self.op("constant", [], type, value=f"dense<{_literal(array, dtype)}> : {type_text(type)}")

    def full(self, shape: Shape, value: Any, dtype: DType) -> Ref:
        return self.broadcast(self.constant(np.asarray(value, dtype.numpy), dtype), shape)

    def apply(self, name: str, *operands: Ref) -> Ref:
        """An elementwise op whose result is like its last operand."""
        return self.op(name, operands, operands[-1].type)

    def compare(self, direction: str, x: Ref, y: Ref) -> Ref:
        attribute = f"#stablehlo<comparison_direction {direction}>"
        return self.op("compare", [x, y], TensorType(BOOL, x.shape), comparison_direction=attribute)

    def convert(self, x: Ref, dtype: DType) -> Ref:
        return x if x.dtype == dtype else self.op("convert", [x], TensorType(dtype, x.shape))

    # Shapes

    def broadcast(self, x: Ref, shape: Shape) -> Ref:
        if x.shape == shape:
            return x
        type, axes = TensorType(x.dtype, shape), integers(range(len(shape) - len(x.shape), len(shape)))
        if is_static(*shape, *x.shape):
            return self.op("broadcast_in_dim", [x], type, broadcast_dimensions=axes)
        return self.op("dynamic_broadcast_in_dim", [x, self.sizes(shape)], type, broadcast_dimensions=axes)

    def reshape(self, x: Ref, shape: Shape) -> Ref:
        if x.shape == shape:
            return x
        if is_static(*shape):
            return self.op("reshape", [x], TensorType(x.dtype, shape))
        return self.op("dynamic_reshape", [x, self.sizes(shape)], TensorType(x.dtype, shape))

    def iota(self, shape: Shape, axis: int) -> Ref:
        if is_static(*shape):
            return self.op("iota", [], TensorType(I32, shape), iota_dimension=f"{axis} : i64")
        return self.op("dynamic_iota", [self.sizes(shape)], TensorType(I32, shape), iota_dimension=f"{axis} : i64")

    def vector(self, scalars: Sequence[Ref]) -> Ref:
        type = TensorType(scalars[0].dtype, (len(scalars),))
        return self.op("concatenate", [self.reshape(scalar, (1,)) for scalar in scalars], type, dimension="0 : i64")

    def sizes(self, dims: Sequence[Dim]) -> Ref:
        if is_static(*dims):
            return self.constant(np.array(dims, np.int32), I32)
        return self.vector([self.size(dim) for dim in dims])

    def size(self, dim: Dim) -> Ref:
        if dim not in self._sizes:
            self._sizes[dim] = self.full((), dim, I32) if isinstance(dim, int) else self._polynomial(dim)
        return self._sizes[dim]

    def _polynomial(self, dim: Dim) -> Ref:
        terms = [
            self._fold("multiply", [*([] if atoms and factor == 1 else [self.size(factor)]), *map(self._atom, atoms)])
            for atoms, factor in terms_of(dim).items()
        ]
        return self._fold("add", terms)

    def _atom(self, atom: Atom) -> Ref:
        if atom.kind == "symbol":
            source, axis = self.sources[atom.text]
            return self.op("get_dimension_size", [source], _SIZE, dimension=f"{axis} : i64")
        if atom.kind == "floordiv" and isinstance(divisor := atom.args[1], int):
            whole, rest = least_dividend(atom.args[0], divisor)
            quotient = self._floor_div(self.size(rest), self.size(divisor))
            return quotient if whole == 0 else self.apply("add", self.size(whole), quotient)
        args = [self.size(arg) for arg in atom.args]
        if atom.kind == "floordiv":
            return self._floor_div(*args)
        if atom.kind == "broadcast":
            return reduce(lambda a, b: self.apply("select", self.compare("EQ", a, self.size(1)), b, a), args)
        return self._fold("minimum" if atom.kind == "min" else "maximum", args)

    def _floor_div(self, a: Ref, b: Ref) -> Ref:
        """Divide a size by one that is not negative, rounding down. Dividing by 0 gives 0."""
        zero, divisor = self.size(0), self.apply("maximum", b, self.size(1))
        quotient = self.apply("divide", a, divisor)
        too_high = self.compare("GT", self.apply("multiply", quotient, divisor), a)
        floor = self.apply("subtract", quotient, self.convert(too_high, I32))
        return self.apply("select", self.compare("EQ", b, zero), zero, floor)

    def _fold(self, name: str, operands: Sequence[Ref]) -> Ref:
        return reduce(lambda a, b: self.apply(name, a, b), operands)


def _literal(array: Array, dtype: DType) -> str:
    if array.size == 0:
        return ""
    return str(array.tolist()).lower() if dtype == BOOL else f'"0x{array.tobytes().hex()}"'
