"""What TensorFlow's dialect adds to MLIR text: which attributes are properties, and tensors as protocol buffers."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf import text_format

from tfkiln.errors import Error
from tfkiln.formats.protos import message_class, parse_binary, parse_text
from tfkiln.formats.tensors import split_strings, to_array
from tfkiln.ir import Module, Op
from tfkiln.ir.dtypes import VARIANT, dtype_from_tf
from tfkiln.ir.text import Style
from tfkiln.ir.text.literals import Verbatim
from tfkiln.ir.text.printer import is_inherent
from tfkiln.tf import vocabulary

VERSION_KEY = "tfkiln.version"
VERSION = 1
"""The version of the files that `--to mlir` writes. It goes up when an older tfkiln would misread them."""

_TENSOR_PROTO = re.compile(r'#tf_type<\s*tensor_proto\s*:\s*"0x((?:[0-9A-Fa-f]{2})*)"')
_MAKE_LISTS = ("tf.TensorListReserve", "tf.EmptyTensorList")
_TENSOR_PREFIX, _DTYPE_PREFIX = "tftensor$", "tfdtype$"

# The properties of the ops that exist only in the dialect, or that have more there than in the registry.
_CONTROL_FLOW = ("is_stateless", "parallel_iterations", "shape_invariant", "_then_func_name", "_else_func_name")
_DIALECT_PROPERTIES = {
    **dict.fromkeys(("If", "IfRegion", "Case", "CaseRegion", "While", "WhileRegion"), _CONTROL_FLOW),
    "LegacyCall": ("f", "_disable_call_shape_inference"),
    "TPUGetLayoutOp": ("index", "is_output"),
    "_TPUCompileMlir": ("metadata", "mlir_module"),
    "_TPUDeviceOrdinalPlaceholder": ("logical_core",),
    "_XlaHostComputeMlir": ("host_mlir_module", "recv_key", "send_key"),
    **dict.fromkeys(("_XlaRecvAtHost", "_XlaSendFromHost"), ("key", "device_ordinal")),
    **dict.fromkeys(("_XlaRecvAtHostV2", "_XlaSendFromHostV2"), ("key",)),
}
_DERIVED_FROM_SHAPES = {"VarHandleOp": "shape", "IteratorGetNext": "output_shapes"} | dict.fromkeys(
    ("If", "Case", "While"), "output_shapes"
)


def tensorflow_style(locations: bool = False, elide_above: int | None = None) -> Style:
    return Style(elide_above, locations, _is_property, _result_names)


def _is_property(op: Op, name: str) -> bool:
    if not op.name.startswith("tf."):
        return is_inherent(op, name)
    if name in _DIALECT_PROPERTIES.get(op.kind, ()):
        return True
    definition, schema = vocabulary.op_def(op.kind), vocabulary.schema(op.kind)
    if not definition or not schema or name in schema.derived or name == _DERIVED_FROM_SHAPES.get(op.kind):
        return False
    return name == "operandSegmentSizes" or any(attr.name == name and attr.type != "type" for attr in definition.attr)


def _result_names(op: Op) -> Sequence[str]:
    schema = vocabulary.schema(op.kind) if op.name.startswith("tf.") and len(op.results) > 1 else None
    if schema is None or any(output.length_attr for output in schema.outputs):
        return ()
    return [output.name for output in schema.outputs]


def decode_attributes(module: Module) -> None:
    """Give ops the attributes that they would have from a GraphDef, where MLIR has protocol buffers or types."""
    for op in module.walk():
        if op.name in _MAKE_LISTS and op.results and (held := op.results[0].type.dtype.subtypes):
            op.attrs.setdefault("element_dtype", held[0].dtype)
        for name, value in op.attrs.items():
            try:
                op.attrs[name] = _decoded(value)
            except Error as error:
                raise Error(f"{op.location}: the attribute {name} cannot be read: {error}") from error


def _decoded(value: Any) -> Any:
    if isinstance(value, Verbatim) and (proto := _TENSOR_PROTO.match(value.text)):
        text = bytes.fromhex(proto[1]).decode(errors="replace").removeprefix(_TENSOR_PREFIX)
        tensor = parse_text("TensorProto", text)
        if tensor.dtype == VARIANT.tf_number and tensor.tensor_content:
            parts = split_strings(tensor.tensor_content, math.prod(dim.size for dim in tensor.tensor_shape.dim))
            tensor.variant_val.extend(filter(None, (parse_binary("VariantTensorDataProto", part) for part in parts)))
        return to_array(tensor)
    if isinstance(value, str) and value.startswith(_DTYPE_PREFIX):
        return dtype_from_tf(parse_text("AttrValue", f"type: {value.removeprefix(_DTYPE_PREFIX)}").type)
    if type(value) is tuple:
        return tuple(map(_decoded, value))
    return value


def encode_attributes(module: Module) -> None:
    """The reverse of `decode_attributes`. MLIR has no literal for a variant, so that becomes a protocol buffer."""
    for op in module.walk():
        if op.name in _MAKE_LISTS and op.results and op.results[0].type.dtype.subtypes:
            op.attrs.pop("element_dtype", None)
        value = op.attrs.get("value")
        if isinstance(value, np.ndarray) and op.results and op.results[0].type.dtype == VARIANT:
            shape = {"dim": [{"size": size} for size in value.shape]}
            proto = message_class("TensorProto")(dtype=VARIANT.tf_number, tensor_shape=shape, variant_val=value.flat)
            data = (_TENSOR_PREFIX + text_format.MessageToString(proto, as_utf8=False)).encode().hex().upper()
            type = f"tensor<{''.join(f'{size}x' for size in value.shape)}{VARIANT.mlir}>"
            op.attrs["value"] = Verbatim(f'#tf_type<tensor_proto : "0x{data}"> : {type}')
