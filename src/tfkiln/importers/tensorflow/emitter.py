"""Turns nodes into ops, one at a time.

A reference to a TensorFlow 1 variable becomes a handle, which is read just before each op that wants a value. Identity
and Switch pass a reference on, because in TensorFlow their outputs share the variable's memory and see later writes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.importers.tensorflow.nodes import MOST_OUTPUTS, Node, Tensor, malformed
from tfkiln.importers.tensorflow.references import ANONYMOUS, VARIABLES, resource_twin, twin_attributes
from tfkiln.ir import Array, Block, DType, Location, Op, PartialShape, TensorType, Value
from tfkiln.ir.dtypes import RESOURCE, VARIANT, dtype_of, opaque_dtype
from tfkiln.tf.vocabulary import schema

_ALIASES = ("Identity", "RefIdentity", "DebugGradientRefIdentity")
_UNKNOWN = opaque_dtype("!tf_type.unknown")


def resource_name(node: Node, scope: str = "") -> str | None:
    """What identifies the variable, table, queue or iterator that `node` makes, across all signatures."""
    known = schema(node.kind)
    if node.kind != "TemporaryVariable" and not (known and "shared_name" in known.defaults.keys() | node.attrs.keys()):
        return None
    name = str(node.attrs.get("shared_name", ""))
    if name in ("", ANONYMOUS):
        name = f"{scope}/{node.name}" if scope and not node.attrs.get("use_node_name_sharing") else node.name
    return f"{node.attrs['container']}/{name}" if node.attrs.get("container") else name


class NodeEmitter:
    """Builds one function's ops. `scope` is that function's name in the library, if it is from there."""

    def __init__(self, scope: str, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> None:
        self.scope = scope
        self.used = {*outputs, *(tensor for node in nodes for tensor in node.inputs)}
        self.references: dict[Value, DType] = {}
        self._types: dict[int, TensorType] = {}
        self._output_counts = {name: index + 1 for name, index in sorted(self.used)}

    def unranked(self, dtype: DType) -> TensorType:
        if dtype.tf_number not in self._types:
            self._types[dtype.tf_number] = TensorType(dtype)
        return self._types[dtype.tf_number]

    def op(
        self,
        block: Block,
        kind: str,
        operands: Iterable[Value],
        dtypes: Iterable[DType],
        attrs: dict[str, Any],
        location: Location,
    ) -> Op:
        """Add an op to the end of `block`, but before its terminator."""
        op = Op(f"tf.{kind}", operands, map(self.unranked, dtypes), attrs, (), location)
        return block.insert(op, block.last if block.last and block.last.name == "tf.Yield" else None)

    def constant(self, block: Block, array: Array, location: Location, attrs: Mapping[str, Any] | None = None) -> Value:
        attrs = {"dtype": dtype_of(array), "value": array} if attrs is None else dict(attrs)
        result = self.op(block, "Const", (), [attrs["dtype"]], attrs, location).result
        result.type = TensorType(attrs["dtype"], array.shape)
        return result

    def read(self, block: Block, value: Value, location: Location) -> Value:
        """`value` itself or, if it is a reference, a read of its variable at this point."""
        if value not in self.references:
            return value
        dtype = self.references[value]
        return self.op(block, "ReadVariableOp", [value], [dtype], {"dtype": dtype}, location).result

    def emit(self, block: Block, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        kind = node.kind
        if kind == "Const":
            return [self._checked_constant(block, node)]
        if kind in ("NoOp", "ControlTrigger"):
            return []
        if kind in VARIABLES:
            return [self._variable(block, node)]
        if kind in _ALIASES and operands[0] in self.references:
            return operands
        if twin := resource_twin(kind):
            return self._twin(block, node, twin, operands)
        if self.references:
            operands = [self.read(block, operand, node.location) for operand in operands]
        if kind in (*_ALIASES, "PlaceholderWithDefault"):
            # An old table or queue is typed as a string, and has become a resource.
            dtype = RESOURCE if operands[0].type.dtype == RESOURCE or not node.dtypes else node.dtypes[0]
            attrs = (node.attrs if kind == "Identity" else {}) | {"T": dtype}
            return self.op(block, "Identity", operands, [dtype], attrs, node.location).results
        dtypes = self._guess_dtypes(node) if node.dtypes is None else node.dtypes
        return self.op(block, kind, operands, dtypes, self._attributes(node, dtypes), node.location).results

    def _attributes(self, node: Node, dtypes: Sequence[DType]) -> dict[str, Any]:
        if (
            dtypes
            and dtypes[0].kind == "opaque"
            and dtypes[0] == RESOURCE
            and (name := resource_name(node, self.scope))
        ):
            return node.attrs | {"container": "", "shared_name": name}
        return dict(node.attrs)

    def _checked_constant(self, block: Block, node: Node) -> Value:
        array, dtype = node.attrs["value"], node.attrs["dtype"]
        if array.dtype != dtype.numpy or (dtype.kind == "opaque" and dtype != VARIANT):
            raise malformed(node.name, f"is a constant of {dtype} that holds another type")
        return self.constant(block, array, node.location, node.attrs)

    def _variable(self, block: Block, node: Node) -> Value:
        attrs: dict[str, Any] = node.attrs | {"container": "", "shared_name": resource_name(node, self.scope)}
        attrs.pop("var_name", None)
        if node.kind == "Variable" and attrs["shape"].dims == ():
            attrs["shape"] = PartialShape(None)  # The op's first version could not tell a scalar from an unknown shape.
        handle = self.op(block, "VarHandleOp", (), [RESOURCE], attrs, node.location).result
        if node.kind != "VarHandleOp":
            self.references[handle] = attrs["dtype"]
        return handle

    def _twin(self, block: Block, node: Node, twin: str, operands: Sequence[Value]) -> Sequence[Value]:
        old, new = schema(node.kind), schema(twin)
        assert old and new and node.dtypes is not None
        by_reference = {index for index, argument in enumerate(old.inputs) if argument.is_ref}
        if any(operands[index].type.dtype != RESOURCE for index in by_reference):
            raise InvalidError(
                f"{node.name}: this {node.kind} updates something that is not a variable, as is left when a graph is "
                "frozen in training mode. Build the graph for inference, and freeze it again."
            )
        operands = [v if i in by_reference else self.read(block, v, node.location) for i, v in enumerate(operands)]
        if twin == "StackV2":
            operands = [self.constant(block, np.array(-1, np.int32), node.location)]
        makes_handle = bool(new.outputs) and new.outputs[0].dtype == RESOURCE
        dtypes = [RESOURCE] if makes_handle else node.dtypes if new.outputs else []
        attrs = twin_attributes(twin, self._attributes(node, dtypes))
        results = self.op(block, twin, operands, dtypes, attrs, node.location).results
        # An update gives back the reference that it was given.
        return results or operands[: len(old.outputs)]

    def _guess_dtypes(self, node: Node) -> list[DType]:
        count = self._output_counts.get(node.name, 0)
        if count > MOST_OUTPUTS:
            raise malformed(node.name, f"has no output {count - 1}")
        hints = (node.attrs.get(name) for name in ("out_type", "dtype", "T"))
        return [next((hint for hint in hints if isinstance(hint, DType)), _UNKNOWN)] * count
