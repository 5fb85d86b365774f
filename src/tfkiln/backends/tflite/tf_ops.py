"""The `tf.*` ops that lowering left: a few are builtins at any rank, and the rest can be Flex or custom ops."""

import re
from typing import Any

import numpy as np

from tfkiln import core
from tfkiln.backends.tflite.lowering import MOVABLE
from tfkiln.backends.tflite.lowerings.layout import HIGHEST_RANK
from tfkiln.backends.tflite.target import TFLite
from tfkiln.backends.tflite.vocabulary import UNFUSED, indices, tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.ir import DType, Function, Module, Op, PartialShape, TensorType
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import BOOL, I32
from tfkiln.tf import vocabulary
from tfkiln.tf.passes.custom_lists import make_custom
from tfkiln.tf.passes.ranks import REDUCTIONS, works_at_any_rank

# The other ops that work at any rank have their builtin's name.
_RENAMED = {
    "AddV2": "add",
    "RealDiv": "div",
    "Sigmoid": "logistic",
    "Max": "reduce_max",
    "Min": "reduce_min",
    "Prod": "reduce_prod",
}


def _make_builtin(op: Op) -> None:
    builtin = _RENAMED.get(op.kind) or re.sub("(?<=.)(?=[A-Z])", "_", op.kind).lower()
    attrs = {"keep_dims": op.attrs["keep_dims"]} if op.kind in REDUCTIONS else {}
    op.name, op.attrs = f"tfl.{builtin}", dict(UNFUSED) if builtin in ("add", "sub", "mul", "div") else attrs


def _has_computed_permutation(op: Op) -> bool:
    """`vectorized_map` chooses one by the sizes that it meets."""
    if op.kind != "Transpose" or (dims := op.operands[0].type.dims) is None:
        return False
    return len(dims) <= HIGHEST_RANK and op.result.type.dtype in MOVABLE and op.operands[1].type.dtype == I32


def _truth(b: Builder, x: Tensor) -> Tensor:
    """A scalar is true unless it is zero; anything else is true if it has elements."""
    size = b.function.fresh_symbol()
    (flat,) = b.insert("tfl.reshape", [x, vector(b, [-1])], [TensorType(x.dtype, (size,))], binds=(str(size),))
    return core.reduce(flat.astype(BOOL) | (tfl("rank", indices(), x) > 0), "any")


def convert_tf_ops(function: Function, module: Module, options: TFLite) -> None:
    for op in function.walk():
        if not op.name.startswith("tf.") or op.regions or any(functions_named(op)):
            continue
        is_known = vocabulary.op_def(op.kind) is not None
        if op.kind == "ToBool" and works_at_any_rank(op):
            b = Builder(function, before=op)
            op.replace([_truth(b, *b.operands(op)).value])
        elif works_at_any_rank(op):
            _make_builtin(op)
        elif _has_computed_permutation(op):
            op.name, op.attrs = "tfl.transpose", {}
        elif is_known and options.allow_select_tf_ops:
            make_custom(op, f"Flex{op.kind}", _flex_options(op, module))
        elif not is_known and options.allow_custom_ops:
            make_custom(op, op.kind, _custom_options(op))


def _flex_options(op: Op, module: Module) -> bytes:
    """A FlexBuffer of two strings: the op's type, and its `NodeDef`."""
    from flatbuffers import flexbuffers

    from tfkiln.backends.tensorflow.nodes import Library, Names, Nodes
    from tfkiln.formats.protos import message_class

    graph = message_class("GraphDef")()
    nodes = Nodes(graph.node, Library(module, graph.library, is_stripped=False), Names())
    nodes.tensors = dict.fromkeys(op.operands, "")
    nodes.add_op(op)
    builder = flexbuffers.Builder()
    with builder.Vector():
        builder.String(op.kind)
        # The public method takes only text.
        builder._WriteBlob(graph.node[0].SerializeToString(deterministic=True), True, flexbuffers.Type.STRING)
    return bytes(builder.Finish())


def _custom_options(op: Op) -> bytes:
    """A FlexBuffer map of the attributes, or the very options that the op had in a `.tflite` file."""
    from flatbuffers import flexbuffers

    if "_custom_options" in op.attrs:
        return bytes(op.attrs["_custom_options"].encode(errors="surrogateescape"))

    def plain(attribute: Any) -> Any:
        if isinstance(attribute, PartialShape):
            return [dim if isinstance(dim, int) else -1 for dim in attribute.dims or ()]
        if isinstance(attribute, np.ndarray):
            return attribute.tolist()
        if isinstance(attribute, DType):
            return attribute.tf_number
        return list(map(plain, attribute)) if isinstance(attribute, tuple) else attribute

    return bytes(flexbuffers.Dumps({name: plain(value) for name, value in op.attrs.items() if name[0] != "_"}))
