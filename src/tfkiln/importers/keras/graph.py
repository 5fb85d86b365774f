"""Builds a function of `tf.*` ops whose types are known as it goes.

A layer needs its input's rank and dtype, and files seldom record them. So each op is also lowered to core on the side,
and takes its result types from that. There is no second set of shape rules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tfkiln import core
from tfkiln.errors import Error, InvalidError, UnsupportedError
from tfkiln.importers.keras.nests import leaves
from tfkiln.ir import (
    OPEN,
    Array,
    Block,
    DType,
    Function,
    Module,
    Op,
    PartialShape,
    Region,
    Signature,
    TensorType,
    UnrankedError,
    Value,
    Variable,
)
from tfkiln.ir.dims import symbol_name
from tfkiln.ir.dtypes import BOOL, F32, I32, I64, RESOURCE, STRING, VARIANT, dtype_of
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.lowering import all_lowerings

MOST_OPS = 200_000


@dataclass(eq=False)
class Tensor:
    """`shadow` is what the value became in core. `mask` is Keras's: which time steps hold data."""

    graph: Graph
    value: Value
    shadow: core.Tensor
    mask: Tensor | None = None

    __array_ufunc__ = None  # An array on the left of an operator leaves the work to this class.

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def shape(self) -> list[int | None]:
        return [dim if isinstance(dim, int) else None for dim in self.shadow.shape]

    @property
    def rank(self) -> int:
        return self.shadow.rank

    def size(self, axis: int) -> Size:
        known = self.shape[axis]
        return op("GatherV2", op("Shape", self), axis % self.rank, 0) if known is None else known

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def astype(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else op("Cast", self, DstT=dtype).with_mask(self.mask)

    def with_mask(self, mask: Tensor | None) -> Tensor:
        return replace(self, mask=mask)

    def __add__(self, other: Operand) -> Tensor:
        return op("AddV2", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return op("AddV2", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return op("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return op("Mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return op("Mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return op("RealDiv", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return op("RealDiv", other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return op("FloorDiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return op("FloorDiv", other, self)

    def __neg__(self) -> Tensor:
        return op("Neg", self)

    def __and__(self, other: Operand) -> Tensor:
        return op("LogicalAnd", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return op("LogicalOr", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return op("Less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return op("LessEqual", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return op("Greater", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return op("GreaterEqual", self, other)


Size: TypeAlias = int | Tensor
"""A size that is open is an int32 scalar."""
Operand: TypeAlias = Tensor | float | str | np.ndarray | Sequence[Any]
"""What is not yet a tensor takes the dtype that the op needs there. A list may hold tensors."""


def op(kind: str, /, *operands: Operand, **attrs: Any) -> Tensor:
    """Add an op with one result. A variadic input is a list."""
    (result,) = op_results(kind, *operands, **attrs)
    return result


def op_results(kind: str, /, *operands: Operand, **attrs: Any) -> list[Tensor]:
    for leaf in leaves(list(operands)):
        if isinstance(leaf, Tensor):
            return leaf.graph.add(kind, operands, attrs)
    raise TypeError(f"no operand of {kind} is a tensor")


class Graph:
    """The function that a model becomes, with the module's variables and tables."""

    def __init__(self) -> None:
        self.module = Module()
        self.emit = Emitter(Block())
        self._initializer = Emitter(Block())
        self._shadows = core.Builder(Function("shadow", Region(Block())))
        self._variables: dict[object, str] = {}
        self._count = 0

    def finish(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor], key: str) -> Module:
        self.emit.op("func.return", [x.value for x in outputs.values()])
        self.emit.block.arguments = [x.value for x in inputs.values()]
        function = self.module.add(Function(key, Region(self.emit.block)))
        self.module.signatures[key] = Signature(function.name, tuple(inputs), tuple(outputs))
        if self._initializer.block.first:
            self._initializer.op("func.return")
            function = self.module.add(Function("__initializer", Region(self._initializer.block)))
            self.module.initializer = Signature(function.name, (), ())
        return self.module

    # Sources

    def input(self, dtype: DType, shape: Sequence[int | None]) -> Tensor:
        type = TensorType(dtype, tuple(OPEN if size is None else size for size in shape))
        return self._opaque(self.emit.block.add_argument(type))

    def constant(self, value: Any, dtype: DType | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, list) and any(isinstance(leaf, Tensor) for leaf in leaves(value)):
            dtype = next(leaf.dtype for leaf in leaves(value) if isinstance(leaf, Tensor))
            return op("Pack", [self.constant(item, dtype) for item in value], axis=0)
        array = as_array(value, dtype)
        return Tensor(self, self.emit.constant(array, dtype_of(array)), self._shadows.constant(array))

    def variable(self, owner: object, name: str, load: Callable[[], Array]) -> Value:
        """The handle of the one variable that `owner` has, which is loaded on its first use."""
        if owner not in self._variables:
            array, stem = load(), name
            while name in self.module.variables:
                name = f"{stem}_{len(self._variables)}" if name == stem else f"{name}_"
            self._variables[owner] = name
            self.module.variables[name] = Variable(name, TensorType.of(array), lambda: array)
        variable = self.module.variables[self._variables[owner]]
        attrs = {"shared_name": variable.name, "dtype": variable.type.dtype, "shape": PartialShape(variable.type.dims)}
        return self.emit.value("VarHandleOp", [], TensorType(RESOURCE, ()), container="", **attrs)

    def read(self, handle: Value) -> Tensor:
        assert handle.op is not None
        type = self.module.variables[handle.op.attrs["shared_name"]].type
        return self._opaque(self.emit.value("ReadVariableOp", [handle], type))

    def assign(self, handle: Value, x: Tensor) -> None:
        self.emit.op("AssignVariableOp", [handle, x.value])

    def look_up(self, x: Tensor, keys: Array, values: Array, default: Any) -> Tensor:
        attrs = {"key_dtype": dtype_of(keys), "value_dtype": dtype_of(values), "shared_name": f"table_{self._count}"}
        start = self._initializer
        contents = [start.constant(array, dtype_of(array)) for array in (keys, values)]
        start.op("LookupTableImportV2", [start.value("HashTableV2", [], TensorType(RESOURCE, ()), **attrs), *contents])
        (table,) = self.add("HashTableV2", [], attrs)
        return op("LookupTableFindV2", table, x, self.constant(default, dtype_of(values)))

    # Ops

    def add(self, kind: str, operands: Sequence[Operand], attrs: dict[str, Any]) -> list[Tensor]:
        schema = vocabulary.schema(kind)
        assert schema is not None, kind
        attrs = {name: tuple(value) if isinstance(value, list) else value for name, value in attrs.items()}
        tensors = self._operands(kind, schema, operands, attrs)
        known = schema.defaults | attrs
        dtypes = [out.dtype or known[out.type_attr] for out in schema.outputs for _ in range(out.length(known))]
        return self.lowered(f"tf.{kind}", tensors, dtypes, attrs)

    def _operands(
        self, kind: str, schema: vocabulary.Schema, operands: Sequence[Any], attrs: dict[str, Any]
    ) -> list[Tensor]:
        """Converts those that are not tensors, and adds the attributes that they imply."""
        pairs = list(zip(schema.inputs, operands, strict=True))
        for argument, operand in pairs:
            given = next((leaf for leaf in leaves(operand) if isinstance(leaf, Tensor)), None)
            if argument.type_attr and given:
                attrs.setdefault(argument.type_attr, given.dtype)
        tensors: list[Tensor] = []
        for argument, operand in pairs:
            dtype = argument.dtype or attrs.get(argument.type_attr)
            group = [self.constant(item, dtype) for item in (operand if argument.length_attr else [operand])]
            tensors += group
            if argument.type_list_attr:
                attrs[argument.type_list_attr] = tuple(x.dtype for x in group)
                continue
            if argument.number_attr:
                attrs[argument.number_attr] = len(group)
            for x in group:
                wanted = argument.dtype or attrs.setdefault(argument.type_attr, x.dtype)
                if x.dtype != wanted or not _allows(kind, argument.type_attr, x.dtype):
                    raise InvalidError(f"{kind} cannot take {x.dtype} as its {argument.name} here")
        return tensors

    def lowered(
        self, name: str, operands: Sequence[Tensor], dtypes: Sequence[DType] | None, attrs: dict[str, Any]
    ) -> list[Tensor]:
        """Add an op, typed by its lowering. Without `dtypes`, the lowering also says how many results it has."""
        self._count += 1
        if self._count > MOST_OPS:
            raise Error(f"this model has more than {MOST_OPS} operations, the limit. Export it as a SavedModel.")
        types = [TensorType(dtype) for dtype in dtypes or ()]
        added = Op(name, [x.value for x in operands], types, attrs, (), self.emit.location)
        self.emit.block.insert(added)
        try:
            shadows: list[Any] = all_lowerings()[added.kind](self._shadows, added, [x.shadow for x in operands])
            shapes = [shadow.shape for shadow in shadows]
        except (core.NotConstantError, UnrankedError):
            raise UnsupportedError(f"the rank of what {added.kind} gives here depends on the data.") from None
        for shadow in shadows if dtypes is None else ():
            added.add_result(TensorType(shadow.dtype))
        for result, shape in zip(added.results, shapes, strict=False):
            result.type = TensorType(result.type.dtype, tuple(dim if isinstance(dim, int) else OPEN for dim in shape))
        return [Tensor(self, result, shadow) for result, shadow in zip(added.results, shadows, strict=False)]

    def _opaque(self, value: Value) -> Tensor:
        """A tensor of which nothing is known but its type."""
        function = self._shadows.function
        dims = tuple(function.fresh_symbol() if dim == OPEN else dim for dim in value.type.shape)
        shadow = self._shadows.wrap(function.body.add_argument(TensorType(value.type.dtype, dims)))
        return Tensor(self, value, shadow)

    def simplified(self, x: Tensor) -> Tensor:
        """`x`, less the formulas for its open sizes, which would otherwise grow with each layer."""
        if not all(isinstance(dim, int) or symbol_name(dim) for dim in x.shadow.shape):
            x.shadow = self._opaque(x.value).shadow
        return x

    # Loops

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outside, self.emit.block = self.emit.block, block
        try:
            yield
        finally:
            self.emit.block = outside

    def scan(
        self,
        step: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
        sequences: Sequence[Tensor],
        initial: Sequence[Tensor],
        recorded: int | None,
    ) -> tuple[list[Tensor], Tensor | None]:
        """Run `step(rows, states)` along the first axis. Gives the last states, and every value of one of them."""
        emit, length, unknown = self.emit, self.constant(sequences[0].size(0)).value, self.emit.constant(-1)
        a_list, index = TensorType(VARIANT, ()), TensorType(I32, ())
        sources = [emit.value("TensorListFromTensor", [x.value, unknown], a_list) for x in sequences]
        carried = [emit.constant(0), *(state.value for state in initial)]
        if recorded is not None:
            kept = initial[recorded]
            shape = self.constant(kept.sizes, I32).value
            carried.append(emit.value("TensorListReserve", [shape, length], a_list, element_dtype=kept.dtype))
        types = [value.type for value in carried]
        condition, body = Block(types), Block(types)
        with self._inside(condition):
            emit.op("Yield", [emit.value("Less", [condition.arguments[0], length], TensorType(BOOL, ()))])
        with self._inside(body):
            time, *rest = body.arguments
            rows = [
                emit.value("TensorListGetItem", [source, time, unknown], _row_type(x), element_dtype=x.dtype)
                for source, x in zip(sources, sequences, strict=True)
            ]
            states = step([*map(self._opaque, rows)], [*map(self._opaque, rest[: len(initial)])])
            yielded = [emit.value("AddV2", [time, emit.constant(1)], index), *(state.value for state in states)]
            if recorded is not None:
                yielded.append(emit.value("TensorListSetItem", [rest[-1], time, states[recorded].value], a_list))
            emit.op("Yield", yielded)
        _, *results = emit.op("WhileRegion", carried, types, [condition, body], is_stateless=False).results
        last = [Tensor(self, value, state.shadow) for value, state in zip(results, initial, strict=False)]
        if recorded is None:
            return last, None
        shadow = core.broadcast_to(kept.shadow, (sequences[0].shadow.shape[0], *kept.shadow.shape))
        type = TensorType(kept.dtype, (sequences[0].value.type.shape[0], *kept.value.type.shape))
        stacked = emit.value("TensorListStack", [results[-1], shape], type, element_dtype=kept.dtype)
        return last, Tensor(self, stacked, shadow)


def _row_type(x: Tensor) -> TensorType:
    return TensorType(x.dtype, x.value.type.shape[1:])


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """Python's numbers become int32 and float32, as in TensorFlow."""
    if dtype == STRING or (
        dtype is None and isinstance(leaves(value or 0 if isinstance(value, list) else value)[0], str)
    ):
        texts = np.array(value, object)
        encoded = [text if isinstance(text, bytes) else text.encode(errors="surrogateescape") for text in texts.flat]
        return np.array(encoded, object).reshape(texts.shape)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError("a constant is not made of numbers")
    if dtype is None and not isinstance(value, np.ndarray):
        is_wide = array.dtype.kind == "i" and np.abs(array).max(initial=0) > I32.highest
        dtype = (
            BOOL if array.dtype == bool else F32 if array.dtype.kind == "f" and array.size else I64 if is_wide else I32
        )
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy, copy=False) if dtype else array
    if dtype and dtype.is_integer and not np.array_equal(converted, array):
        raise InvalidError(f"a constant does not fit in {dtype}")
    return converted


@cache
def _allows(kind: str, type_attr: str, dtype: DType) -> bool:
    definition: Any = vocabulary.op_def(kind)
    allowed = [number for attr in definition.attr if attr.name == type_attr for number in attr.allowed_values.list.type]
    return not allowed or dtype.tf_number in allowed
