"""Emits core ops, inferring their types, folding what is known, and reusing what it has already emitted."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from tfkiln.core import folding
from tfkiln.core.broadcast_constraints import BroadcastConstraints
from tfkiln.core.definitions import DEFINITIONS, Definition
from tfkiln.core.failures import fill_in
from tfkiln.core.tensor import Operand, Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import NOWHERE, Block, Dim, DType, Function, Op, Region, Shape, Symbolic, TensorType, Value
from tfkiln.ir.attributes import attribute_key
from tfkiln.ir.dims import is_broadcast_of, provably_different, provably_le, symbol_name
from tfkiln.ir.dtypes import BOOL, I32, I64, STRING

_OVERFLOWED = "the arithmetic that gives a size or a position has overflowed to {}. Do it in int64"


class NotConstantError(Exception):
    """A lowering needs to know at compile time what is known only at run time."""


class Builder:
    """Appends to `function`'s body, or inserts before the op `before`.

    With `eager`, it folds constants of any size. `exact_sizes` is for a pass that does its own arithmetic on sizes, and
    whose integers never wrap around.
    """

    def __init__(
        self, function: Function, before: Op | None = None, eager: bool = False, exact_sizes: bool = False
    ) -> None:
        self.function = function
        self.block = before.block if before else function.body
        self.before = before
        self.location = before.location if before else NOWHERE
        self.eager = eager
        self._emitted: ChainMap[Any, Op] = ChainMap()
        self._entries = folding.Entries(exact_sizes)
        self._broadcasts = BroadcastConstraints()

    def wrap(self, value: Value) -> Tensor:
        return Tensor(self, value)

    def operands(self, op: Op) -> list[Tensor]:
        return [Tensor(self, value) for value in op.operands]

    @contextmanager
    def inside(self, block: Block) -> Iterator[list[Tensor]]:
        """Append to a nested block within the `with` statement, which gives that block's arguments."""
        outside = self.block, self.before, self._emitted, self.location
        self.block, self.before, self._emitted = block, None, self._emitted.new_child()
        try:
            yield [Tensor(self, argument) for argument in block.arguments]
        finally:
            self.block, self.before, self._emitted, self.location = outside

    def insert(
        self,
        name: str,
        operands: Iterable[Tensor],
        types: Iterable[TensorType] = (),
        attrs: dict[str, Any] | None = None,
        blocks: Iterable[Block] = (),
        binds: tuple[str, ...] = (),
    ) -> list[Tensor]:
        """Insert an op of any vocabulary exactly as described, with no type inference and no folding."""
        values, regions = [operand.value for operand in operands], [Region(block) for block in blocks]
        op = self.block.insert(Op(name, values, types, attrs, regions, self.location, binds), self.before)
        return [Tensor(self, result) for result in op.results]

    def emit(self, kind: str, /, *operands: Tensor, **attrs: Any) -> Tensor:
        (result,) = self.emit_all(kind, *operands, **attrs)
        return result

    def emit_all(self, kind: str, /, *operands: Tensor, **attrs: Any) -> list[Tensor]:
        name, values = f"core.{kind}", tuple(operand.value for operand in operands)
        definition, key = DEFINITIONS[name], (name, values, attribute_key(attrs))
        if known := self._emitted.get(key):
            return [Tensor(self, result) for result in known.results]
        fresh = {"fresh": self.function.fresh_symbol()} if definition.data_dependent else {}
        inferred = definition.infer(*(value.type for value in values), **attrs, **fresh)
        types = [inferred] if isinstance(inferred, TensorType) else list(inferred)
        if definition.pure and kind != "constant" and (folded := self._fold(definition, operands, attrs, types)):
            return folded
        entries = self._entries.through(definition, values, attrs, types[0]) if len(types) == 1 else None
        if entries is not None and not folding.has_unknown(entries):
            return [self.from_dims(entries, types[0].dtype)]
        op = Op(name, values, types, attrs, (), self.location, tuple(map(str, fresh.values())))
        self.block.insert(op, self.before)
        if definition.pure or not types:  # A check that has passed once will pass again.
            self._emitted[key] = op
        if entries is not None:
            self._entries.remember(op.result, entries)
        return [Tensor(self, result) for result in op.results]

    def _fold(
        self, definition: Definition, operands: Sequence[Tensor], attrs: dict[str, Any], types: list[TensorType]
    ) -> list[Tensor]:
        arrays = [array for operand in operands if (array := operand.constant) is not None]
        if len(arrays) < len(operands) or folding.is_symbolic(attrs):
            return []
        if not self.eager and not folding.is_worth_folding(definition, arrays, types):
            return []
        if definition.evaluate:
            return [self.emit("constant", value=array) for array in definition.run(arrays, attrs, types)]
        if definition.expand and self.eager:
            results = definition.expand(self, *operands, **attrs)
            return [results] if isinstance(results, Tensor) else list(results)
        return []

    def elementwise(self, kind: str, /, *operands: Operand, **attrs: Any) -> Tensor:
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Tensor))
        tensors = [self.tensor(operand, dtype) for operand in operands]
        for left, right in itertools.combinations([tensor.shape for tensor in tensors], 2):
            self.require_broadcastable(left, right)
        return self.emit(kind, *tensors, **attrs)

    # Sources

    def constant(self, value: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(value, dtype.numpy if dtype else None)
        if array.size > folding.LARGEST_BROADCAST and not any(array.strides):
            return self.full(array.shape, self.constant(array[(0,) * array.ndim + (...,)]))
        return self.emit("constant", value=array)

    def tensor(self, value: Operand, dtype: DType) -> Tensor:
        """`value` if it is a tensor, else a constant of `dtype`."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Symbolic):
            return self.from_dims(value, dtype if dtype in (I32, I64) else I32).astype(dtype)
        with np.errstate(over="ignore"):
            return self.constant(value, dtype)

    def from_dims(self, dims: Any, dtype: DType = I32) -> Tensor:
        """An integer tensor that holds a dimension, or nested sequences of them."""
        entries = np.asarray(dims, object)
        if not any(isinstance(entry, Symbolic) for entry in entries.flat):
            numbers = np.array([folding.wrapped(entry, I64) for entry in entries.flat], np.int64)
            return self.constant(numbers.reshape(entries.shape).astype(dtype.numpy))
        return self.emit("dims", values=tuple(entries.flat), shape=entries.shape, dtype=dtype)

    def measured(self, dims: Dim | Shape, dtype: DType) -> Tensor:
        """`from_dims` for the shape or the size of a tensor that exists, which is known not to have overflowed."""
        if dtype == I32:
            self._entries.note_int32_sizes(dims if isinstance(dims, tuple) else [dims])
        return self.from_dims(dims, dtype)

    def full(self, shape: Sequence[Dim], value: Operand, dtype: DType = I32) -> Tensor:
        """A tensor filled with `value`. `dtype` is used only if `value` is not a tensor."""
        scalar = self.tensor(value, dtype)
        return self.emit("broadcast", scalar, shape=tuple(shape)) if shape else scalar

    def zeros(self, shape: Sequence[Dim], dtype: DType) -> Tensor:
        return self.full(shape, self.constant(b"" if dtype == STRING else 0, dtype))

    def iota(self, size: Dim, dtype: DType = I32) -> Tensor:
        return self.emit("iota", size=size, dtype=dtype)

    # From tensors to compile-time knowledge

    def static(self, x: Tensor) -> Any:
        """A constant's contents as Python numbers and lists."""
        if (array := x.constant) is not None:
            return array.tolist()
        if not folding.is_tracked(x.type) or not all(isinstance(e, int) for e in self.known_entries(x, verify=False)):
            raise NotConstantError
        return folding.objects(self.known_entries(x), x.shape).tolist()

    def known_entries(self, x: Tensor, verify: bool = True) -> list[Dim | None]:
        """The entries of a small integer tensor, flattened; None for those that depend on data.

        Where one might have overflowed, the call checks that it has not, unless `verify` is off.
        """
        known = []
        for entry in self._flat_entries(x):
            if isinstance(entry, folding.UnknownEntry):
                if verify and entry.expected is not None:
                    computed = self._element(entry)
                    expected = self.from_dims(entry.expected, computed.dtype)
                    self.check(self.emit("equal", computed, expected), _OVERFLOWED, computed)
                entry = entry.expected
            known.append(entry)
        return known

    def dims(self, x: Tensor) -> Shape:
        """The entries of a small integer tensor as sizes.

        They are required not to be negative, and each that depends on data is bound to a new symbol.
        """
        dims = []
        for entry, known in zip(self._flat_entries(x), self.known_entries(x), strict=True):
            dim = self._bind(self._element(entry)) if known is None else known
            self.require(0, "<=", dim, "a size cannot be {}", dim)
            dims.append(dim)
        return tuple(dims)

    def dim(self, scalar: Tensor) -> Dim:
        (dim,) = self.dims(scalar)
        return dim

    def _flat_entries(self, x: Tensor) -> list[Any]:
        if not isinstance(x.size, int):
            raise NotConstantError
        return list(self._entries.of(x.value).flat)

    def _element(self, entry: folding.UnknownEntry) -> Tensor:
        source = self.wrap(entry.value)
        return source[tuple(map(int, np.unravel_index(entry.index, source.shape)))]  # type: ignore[arg-type]

    def _bind(self, scalar: Tensor) -> Dim:
        self.check(scalar >= 0, "a size cannot be {}", scalar)
        return self.emit("size", scalar).shape[0]

    # Errors. Each `{}` in a message shows the next of `shown`.

    def check(self, holds: Tensor, message: str, *shown: Tensor) -> None:
        """Fail the call unless all of `holds` is true."""
        if holds.rank:
            holds = self.emit("reduce", holds, kind="all", axes=tuple(range(holds.rank)))
        assert holds.dtype == BOOL
        if holds.constant is None or not holds.constant:
            self.emit_all("check", holds, *shown, message=message)

    def require(self, left: Dim, relation: Literal["==", "<="], right: Dim, message: str, *shown: Dim | Shape) -> None:
        """Fail the call unless sizes are so related. Raises now if they never are."""
        if left == right or (relation == "<=" and provably_le(left, right)):
            return
        if provably_different(left, right) if relation == "==" else provably_le(right + 1, left):
            raise InvalidError(fill_in(message, shown))
        self._broadcasts.note(left, right)
        self.emit_all("require", left=left, relation=relation, right=right, message=message, shown=shown)

    def require_broadcastable(self, left: Shape, right: Shape) -> None:
        for a, b in zip(reversed(left), reversed(right), strict=False):
            if a != b and 1 not in (a, b) and not (is_broadcast_of(a, b) or is_broadcast_of(b, a)):
                self.require((a - 1) * (b - 1) * (a - b), "==", 0, "shapes {} and {} do not broadcast", left, right)

    def unify(self, a: Dim, b: Dim, message: str, *shown: Dim | Shape) -> Dim:
        """Require two sizes to be equal, and give the simpler of the two expressions."""
        self.require(a, "==", b, message, *shown)
        return min(a, b, key=lambda dim: -math.inf if isinstance(dim, int) else symbol_name(dim) is None)
