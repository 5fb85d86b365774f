"""The custom operators that are TensorFlow's ops: Flex ops, and LiteRT's own kernels for lists."""

from collections.abc import Sequence
from typing import Any

from tfkiln.errors import UnsupportedError
from tfkiln.formats.flatbuffer_tflite import TENSOR_TYPES
from tfkiln.formats.protos import parse_binary
from tfkiln.importers.tensorflow.nodes import Graph
from tfkiln.importers.tflite.builtins import Spelling, unreadable
from tfkiln.ir import Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import dtype_named
from tfkiln.tf.passes.custom_lists import LIST_OPS


def spell_custom(tf: Spelling, code: str, operands: Sequence[Value], options: bytes) -> list[Value]:
    if code == "TensorListReserve":
        return tf.all(code, *operands, element_dtype=dtype_named(TENSOR_TYPES[options[0]]))
    if code in LIST_OPS:
        return tf.all(LIST_OPS[code], *operands)
    if not code.startswith("Flex"):
        raise unreadable(f"the custom operator {code}")
    proto = _node_def(options)
    node = Graph([proto], {})[proto.name]
    if node.dtypes is None or len(node.inputs) != len(operands) or len(node.dtypes) != len(tf.types):
        raise unreadable(f"this {code}")
    op = tf.emit.op(node.kind, operands, tf.types, **node.attrs)
    if any(functions_named(op)) or node.kind.startswith(("VarHandle", "Variable")):
        raise UnsupportedError(f"{code} needs what a .tflite file does not hold.", "Compile the original model.")
    return op.results


def _node_def(options: bytes) -> Any:
    """The options are a FlexBuffer of two strings: the op's type, and its `NodeDef`."""
    from flatbuffers import flexbuffers

    proto = parse_binary("NodeDef", bytes(flexbuffers.GetRoot(options).AsVector[1].AsStringBytes))
    if proto is None:
        raise ValueError("a Flex op has no NodeDef")
    return proto
