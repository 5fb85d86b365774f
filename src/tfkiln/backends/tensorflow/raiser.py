"""The state of writing one core function as `tf.*` ops: where they go, what values became, and how sizes are had."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tfkiln.analysis.loops import is_in_range, scalar_dim
from tfkiln.ir import NOWHERE, OPEN, Block, Dim, DType, Op, Symbolic, TensorType, Value
from tfkiln.ir.attributes import attribute_key
from tfkiln.ir.dims import Atom, provably_le, symbol_name
from tfkiln.ir.dtypes import BOOL, I32, I64, STRING
from tfkiln.tf.emitter import Emitter

Spelling: TypeAlias = Callable[..., Any]
"""Takes the raiser, the core op, and its operands as raised. Gives a value, several, or None for none."""

SPELLINGS: dict[str, Spelling] = {}

_S = TypeVar("_S", bound=Spelling)


def spells(*kinds: str) -> Callable[[_S], _S]:
    def register(spelling: _S) -> _S:
        SPELLINGS.update({f"core.{kind}": spelling for kind in kinds})
        return spelling

    return register


def open_type(type: TensorType) -> TensorType:
    """TensorFlow's types have no symbols."""
    if type.dims is None or type.is_static:
        return type
    return TensorType(type.dtype, tuple(dim if isinstance(dim, int) else OPEN for dim in type.dims))


@dataclass
class _Scope:
    block: Block
    sources: dict[str, Callable[[], Value]] = field(default_factory=dict)
    made: dict[Any, Value] = field(default_factory=dict)


class Raiser:
    """Sizes are int64 scalars, worked out once, in the outermost block where their symbols are bound."""

    def __init__(self, block: Block) -> None:
        self.values: dict[Value, Value] = {}
        self.location = NOWHERE
        self.helpers: set[Op | None] = set()
        """The ops that may go if nothing comes to use them."""
        self._scopes = [_Scope(block)]

    @property
    def emit(self) -> Emitter:
        return Emitter(self._scopes[-1].block, location=self.location)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self._scopes.append(_Scope(block))
        yield
        self._scopes.pop()

    def __call__(self, kind: str, /, *operands: Value, gives: DType | None = None, **attrs: Any) -> Value:
        """An op with one result, which has the dtype of the first operand unless `gives` says otherwise."""
        value = self.emit.value(kind, operands, TensorType(gives or operands[0].type.dtype), **attrs)
        self.helpers.add(value.op)
        return value

    def constant(self, value: Any, dtype: DType = I64) -> Value:
        array, made = np.asarray(value, dtype.numpy), self._scopes[0].made
        key = (dtype, attribute_key(array))
        if key not in made:
            made[key] = Emitter(self._scopes[0].block, location=self.location).constant(array, dtype)
            self.helpers.add(made[key].op)
        return made[key]

    def like(self, number: Any, x: Value) -> Value:
        return self.constant(number, x.type.dtype)

    def zero(self, dtype: DType) -> Value:
        return self.constant(b"" if dtype == STRING else 0, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.type.dtype == dtype else self("Cast", x, gives=dtype)

    def bind_shapes(self, names: Sequence[str] | None, originals: Sequence[Value]) -> None:
        """Let the named symbols, or all, be read from the shapes of the values that `originals` became."""
        for name, places in self.sizes_by_symbol(originals).items() if names != () else ():
            if names is None or name in names:
                self._scopes[-1].sources[name] = places[0]

    def sizes_by_symbol(self, originals: Sequence[Value]) -> dict[str, list[Callable[[], Value]]]:
        """A way to read each place where a symbol is a bare dimension of one of `originals`."""
        places: dict[str, list[Callable[[], Value]]] = {}
        for original in originals:
            for axis, dim in enumerate(original.type.dims or ()):
                if name := symbol_name(dim):
                    places.setdefault(name, []).append(functools.partial(self._measure, self.values[original], axis))
        return places

    def bind_scalar(self, name: str, size: Value) -> None:
        self._scopes[-1].sources[name] = lambda: size

    def size(self, dim: Dim, dtype: DType = I64) -> Value:
        if isinstance(dim, int):
            return self.constant(dim, dtype)
        return self._once(
            (dim, dtype), [dim], lambda: self._sum(dim) if dtype == I64 else self.cast(self.size(dim), dtype)
        )

    def sizes(self, dims: Sequence[Dim], dtype: DType = I64) -> Value:
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims, dtype)
        return self._once(
            (tuple(dims), dtype), dims, lambda: self("Pack", *(self.size(dim, dtype) for dim in dims), axis=0)
        )

    def pairs(self, padding: Sequence[tuple[Dim, Dim]]) -> Value:
        """In int32: where oneDNN is on, TensorFlow aborts on a Pad of int64 before a 3-D convolution."""
        flat = [dim for pair in padding for dim in pair]
        if all(isinstance(dim, int) for dim in flat):
            return self.constant(padding, I32)
        return self("Reshape", self.sizes(flat, I32), self.constant([-1, 2]))

    def _once(self, key: Any, dims: Sequence[Dim], make: Callable[[], Value]) -> Value:
        names = {name for dim in dims if isinstance(dim, Symbolic) for name in dim.symbols}
        depth = max(depth for depth, scope in enumerate(self._scopes) if not names.isdisjoint(scope.sources))
        made = self._scopes[depth].made
        if key not in made:
            whole, self._scopes = self._scopes, self._scopes[: depth + 1]
            made[key] = make()
            self._scopes = whole
        return made[key]

    def _measure(self, x: Value, axis: int) -> Value:
        made = self._scopes[-1].made
        if x not in made:
            made[x] = self("Shape", x, gives=I64)
        bounds = (self.constant([at]) for at in (axis, axis + 1, 1))
        return self("StridedSlice", made[x], *bounds, shrink_axis_mask=1)

    def _sum(self, dim: Symbolic) -> Value:
        if dim.atom:
            return self._atom(dim.atom)
        terms = []
        for atoms, coefficient in dim.terms.items():
            factors = [self.size(Symbolic({(atom,): 1})) for atom in atoms]
            factors += [self.constant(coefficient)] if coefficient != 1 or not atoms else []
            terms.append(functools.reduce(functools.partial(self, "Mul"), factors))
        return functools.reduce(functools.partial(self, "AddV2"), terms)

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "symbol":
            return self._scopes[-1].sources[atom.text]()
        first, *rest = map(self.size, atom.args)
        if atom.kind == "broadcast":
            for other in rest:
                first = self("SelectV2", self("Equal", first, self.constant(1), gives=BOOL), other, first, gives=I64)
            return first
        if atom.kind == "floordiv" and isinstance(atom.args[1], Symbolic):
            is_zero = self("Equal", rest[0], self.constant(0), gives=BOOL)
            quotient = self("FloorDiv", first, self("AddV2", rest[0], self.cast(is_zero, I64)))
            return self("SelectV2", is_zero, self.constant(0), quotient, gives=I64)
        return self({"floordiv": "FloorDiv", "min": "Minimum", "max": "Maximum"}[atom.kind], first, *rest)

    def is_within(self, index: Value, highest: Dim) -> bool:
        """Whether all of a core value is known to be between 0 and `highest`."""
        if (known := index.constant) is not None:
            return known.size == 0 or (known.min() >= 0 and provably_le(int(known.max()), highest))
        if (dim := scalar_dim(index)) is not None:
            return provably_le(0, dim) and provably_le(dim, highest)
        return is_in_range(index, highest)

    def operands(self, op: Op) -> list[Value]:
        return [self.values[operand] for operand in op.operands]
