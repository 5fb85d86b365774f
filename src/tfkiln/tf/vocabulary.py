"""What the `tf.*` ops are: their signatures from TensorFlow's registry, their effects, and their structural roles."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tfkiln.formats.protos import op_registry
from tfkiln.ir import DType, Op, OpSpec, Role, Value
from tfkiln.ir.dtypes import dtype_from_tf
from tfkiln.ir.specs import register_vocabulary
from tfkiln.tf.attr_values import from_proto

WRAPPERS = (
    "tf_device.launch",
    "tf_device.cluster",
    "tf_device.parallel_execute",
    "tf_executor.graph",
    "tf_executor.island",
)
"""The ops that only say where or when their bodies run."""

_IDENTITY = OpSpec(pure=True, role=Role.IDENTITY)
_CALL = OpSpec(pure=True, role=Role.CALL, callee="f")
_BRANCH = OpSpec(pure=True, role=Role.BRANCH)

_STRUCTURAL = {
    "Const": OpSpec(pure=True, role=Role.CONSTANT),
    "Identity": _IDENTITY,
    "IdentityN": _IDENTITY,
    "Snapshot": _IDENTITY,
    "WhileRegion": OpSpec(pure=True, role=Role.LOOP),
    "IfRegion": _BRANCH,
    "CaseRegion": _BRANCH,
    "Yield": OpSpec(pure=False, role=Role.TERMINATOR),
    "PartitionedCall": _CALL,
    "StatefulPartitionedCall": _CALL,
    "LegacyCall": _CALL,
}

# The registry calls these stateful, but they only name a resource, or are as pure as the functions that they run.
_PURE = frozenset({"VarHandleOp", "While", "If", "Case"})
# The registry calls these stateless, but they are there for what they do, or stand for something fed.
_IMPURE = frozenset({"Abort", "Placeholder", "PlaceholderV2", "TPUReplicateMetadata"})


@dataclass(frozen=True, slots=True)
class Argument:
    """One input or output of an op's signature, which stands for several tensors if it is a list."""

    name: str
    dtype: DType | None
    type_attr: str
    number_attr: str
    type_list_attr: str
    is_ref: bool

    @staticmethod
    def of(proto: Any) -> "Argument":
        dtype = dtype_from_tf(proto.type) if proto.type else None
        return Argument(proto.name, dtype, proto.type_attr, proto.number_attr, proto.type_list_attr, proto.is_ref)

    @property
    def length_attr(self) -> str:
        """The attribute that gives a list's length; empty for a single tensor."""
        return self.number_attr or self.type_list_attr

    def length(self, attrs: Mapping[str, Any]) -> int:
        if self.type_list_attr:
            return len(attrs[self.type_list_attr])
        return int(attrs[self.number_attr]) if self.number_attr else 1


@dataclass(frozen=True, slots=True)
class Schema:
    """An `OpDef` in plain Python, which is many times quicker to read."""

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    defaults: dict[str, Any]
    derived: frozenset[str]
    """The attributes that the operands and results determine."""


def op_def(kind: str) -> Any | None:
    """The registry's `OpDef` for an op type such as "Conv2D"."""
    return op_registry().get(kind)


@cache
def schema(kind: str) -> Schema | None:
    definition = op_def(kind)
    if definition is None:
        return None
    inputs, outputs = tuple(map(Argument.of, definition.input_arg)), tuple(map(Argument.of, definition.output_arg))
    defaults = {attr.name: from_proto(attr.default_value) for attr in definition.attr if attr.HasField("default_value")}
    derived = {name for argument in inputs + outputs for name in (argument.type_attr, argument.length_attr) if name}
    return Schema(inputs, outputs, defaults, frozenset(derived))


def attributes(op: Op) -> dict[str, Any]:
    """All of an op's attributes: its own, those that its types imply (MLIR omits them), and the registry's defaults."""
    known = schema(op.kind)
    if known is None:
        return dict(op.attrs)
    attrs = op.attrs
    if not known.derived <= attrs.keys():
        attrs = dict(_implied(known.inputs, op.operands, attrs, "operandSegmentSizes")) | attrs
        attrs = dict(_implied(known.outputs, op.results, attrs, "resultSegmentSizes")) | attrs
    return known.defaults | attrs


def operand_groups(op: Op) -> list[int | slice]:
    """Where each input of the op's signature is among its operands: an index, or a slice for a list."""
    known = schema(op.kind)
    if known is None:
        return list(range(len(op.operands)))
    return _groups(known.inputs, len(op.operands), op.attrs, "operandSegmentSizes")


def result_groups(op: Op) -> list[int | slice]:
    """As `operand_groups`, for the outputs."""
    known = schema(op.kind)
    if known is None:
        return list(range(len(op.results)))
    return _groups(known.outputs, len(op.results), attributes(op), "resultSegmentSizes")


def _groups(arguments: Sequence[Argument], count: int, attrs: Mapping[str, Any], segments: str) -> list[int | slice]:
    lists = [argument for argument in arguments if argument.length_attr]
    if not lists:
        return list(range(len(arguments)))
    if segments in attrs:
        lengths = [int(length) for length in attrs[segments]]
    else:
        # The lists that no attribute measures share what is left. A sole list takes it all, whatever attributes say,
        # because passes add operands and results to loops and calls.
        unknown = [argument for argument in lists if len(lists) == 1 or argument.length_attr not in attrs]
        left = count - sum(argument.length(attrs) for argument in arguments if argument not in unknown)
        lengths = [left // len(unknown) if argument in unknown else argument.length(attrs) for argument in arguments]
    groups: list[int | slice] = []
    start = 0
    for argument, length in zip(arguments, lengths, strict=False):
        groups.append(slice(start, start + length) if argument.length_attr else start)
        start += length
    return groups


def _implied(
    arguments: Sequence[Argument], values: Sequence[Value], attrs: Mapping[str, Any], segments: str
) -> Iterator[tuple[str, Any]]:
    for argument, group in zip(arguments, _groups(arguments, len(values), attrs, segments), strict=False):
        dtypes = tuple(
            value.type.dtype for value in values[group if isinstance(group, slice) else slice(group, group + 1)]
        )
        if argument.type_list_attr:
            yield argument.type_list_attr, dtypes
        if argument.number_attr:
            yield argument.number_attr, len(dtypes)
        if argument.type_attr and dtypes:
            yield argument.type_attr, dtypes[0]


def _spec(kind: str) -> OpSpec | None:
    if kind in _STRUCTURAL:
        return _STRUCTURAL[kind]
    definition = op_def(kind)
    if definition is None:
        return None
    takes_ref = any(argument.is_ref for argument in definition.input_arg)
    return OpSpec(pure=kind in _PURE or not (definition.is_stateful or takes_ref or kind in _IMPURE))


register_vocabulary("tf", _spec)
