"""Custom operators: those that LiteRT and MediaPipe have kernels for, TensorFlow's own ops, and the user's."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from tfkiln.errors import UnsupportedError
from tfkiln.formats.flatbuffer_tflite import TENSOR_TYPES
from tfkiln.formats.protos import parse_binary
from tfkiln.importers.tensorflow.nodes import Graph
from tfkiln.importers.tflite.builtins import activated, spell
from tfkiln.importers.tflite.spelling import Spelling, check_dtypes, unreadable
from tfkiln.ir import OPEN, TensorType, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import F32, I32, dtype_named
from tfkiln.tf import vocabulary
from tfkiln.tf.passes.custom_lists import LIST_OPS
from tfkiln.tf.validation import signature_fault

_SAME_PADDING = 1
_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6")


def spell_custom(tf: Spelling, code: str, operands: Sequence[Value], options: bytes) -> list[Value]:
    if code in _CUSTOM:
        return _CUSTOM[code](tf, options, *operands)
    if code in LIST_OPS:
        return tf.all(LIST_OPS[code], *operands)
    return _flex(tf, code, operands, options) if code.startswith("Flex") else _by_its_name(tf, code, operands, options)


def _transposed_convolution(tf: Spelling, options: bytes, x: Value, kernel: Value, bias: Value) -> list[Value]:
    """The options are a `TfLiteTransposeConvParams`. The result has the size that the file records, if it does."""
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    whole, recorded, sizes = tf.giving(I32), tf.result_shapes[0], []
    for axis, stride in ((1, stride_h), (2, stride_w)):
        size = whole("Mul", tf.size(x, axis), stride)
        if padding != _SAME_PADDING:
            size = whole("AddV2", size, whole("Sub", tf.size(kernel, axis), stride))
        sizes.append(recorded[axis] if len(recorded) == 4 and OPEN not in tf.operand_shapes[0][1:] else size)
    shape = whole("Pack", tf.size(x, 0), *sizes, tf.size(kernel, 0))
    geometry = {"padding": "SAME" if padding == _SAME_PADDING else "VALID", "stride_h": stride_h, "stride_w": stride_w}
    return spell(tf, "transpose_conv", [shape, kernel, x, bias], geometry)


def _pool_parameters(options: bytes) -> tuple[dict[str, Any], str]:
    """A `TfLitePoolParams`, as attributes and an activation."""
    padding, stride_w, stride_h, width, height, activation = struct.unpack_from("<6i", options)
    geometry = {"window": (height, width), "strides": (stride_h, stride_w), "same": padding == _SAME_PADDING}
    return geometry, _ACTIVATIONS[activation]


def _pool_with_places(tf: Spelling, options: bytes, x: Value) -> list[Value]:
    check_dtypes([x], [F32])
    geometry, activation = _pool_parameters(options)
    best, places = tf.giving(F32, I32).all("_LiteRtArgMaxPool", x, **geometry)
    return [activated(tf, best, activation), tf("Cast", places, to=tf.types[1].dtype)]


def _unpool(tf: Spelling, options: bytes, x: Value, places: Value) -> list[Value]:
    """Two kernels go by this name. MediaPipe's takes places within windows, as floats unless its pool gave them."""
    cast = places.producer("tf.Cast")
    in_windows = places.type.dtype.is_float or (cast and cast.operands[0].producer("tf._LiteRtArgMaxPool"))
    return [tf("_LiteRtUnpool" if in_windows else "_LiteRtUnpoolFlat", x, places, **_pool_parameters(options)[0])]


def _mfcc(tf: Spelling, options: bytes, *operands: Value) -> list[Value]:
    """LiteRT reads the limits of the frequencies as integers."""
    attrs = {name: float(int(value)) if "frequency" in name else value for name, value in _attributes(options).items()}
    return tf.all("Mfcc", *operands, **attrs)


_CUSTOM: dict[str, Callable[..., list[Value]]] = {
    "Convolution2DTransposeBias": _transposed_convolution,
    "MaxPoolingWithArgmax2D": _pool_with_places,
    "MaxUnpooling2D": _unpool,
    "Mfcc": _mfcc,
    "NumericVerify": lambda tf, _, quantized, exact: [tf("Sub", tf("Cast", quantized), exact)],
    "TensorListReserve": lambda tf, options, *operands: tf.all(
        "TensorListReserve", *operands, element_dtype=dtype_named(TENSOR_TYPES[options[0]])
    ),
}


def _by_its_name(tf: Spelling, code: str, operands: Sequence[Value], options: bytes) -> list[Value]:
    """An op for a lowering to take: TensorFlow's own if it has that name, or else the user's."""
    attrs, schema = _attributes(options), vocabulary.schema(code)
    if schema is None:
        types = [TensorType(type.dtype, shape or None) for type, shape in zip(tf.types, tf.result_shapes, strict=True)]
        raw = {"_custom_options": options.decode(errors="surrogateescape")}
        return tf.emit.op(f"tf.{code}", operands, types, **attrs | raw).results
    op = tf.emit.op(code, operands, tf.types, **{name: attrs[name] for name in attrs.keys() - schema.derived})
    declared = {attr.name: attr.type for attr in vocabulary.op_def(code).attr}  # type: ignore[union-attr]
    if signature_fault(op) or not all(_KINDS.get(declared.get(name, "")) is type(op.attrs[name]) for name in op.attrs):
        op.erase()
        raise unreadable(f"the custom operator {code}, which has the name of one of TensorFlow's ops but not its form")
    return op.results


_KINDS: dict[str, type] = {
    "int": int,
    "float": float,
    "bool": bool,
    "string": str,
    "list(int)": tuple,
    "list(float)": tuple,
}


def _attributes(options: bytes) -> dict[str, Any]:
    """The entries of a FlexBuffer map that are numbers, text or lists of those. Options in another form have none."""
    from flatbuffers import flexbuffers

    def plain(entry: Any) -> Any:
        if entry.IsString:
            return bytes(entry.AsStringBytes).decode(errors="surrogateescape")
        return entry.Value if entry.IsNumeric or entry.IsBool else None

    def listed(entry: Any) -> Any:
        if entry.IsMap or not (entry.IsVector or entry.IsTypedVector or entry.IsFixedTypedVector):
            return plain(entry)
        vector = (
            entry.AsVector
            if entry.IsVector
            else entry.AsTypedVector
            if entry.IsTypedVector
            else entry.AsFixedTypedVector
        )
        items = tuple(plain(vector[at]) for at in range(len(vector)))
        return None if None in items else items

    try:
        entries = flexbuffers.GetRoot(options).AsMap
        attrs = {entries.Keys[at].AsKey: listed(entries.Values[at]) for at in range(len(entries))}
    except (AssertionError, LookupError, TypeError, ValueError, struct.error):
        return {}
    return {name: value for name, value in attrs.items() if value is not None and not name.startswith("_")}


def _flex(tf: Spelling, code: str, operands: Sequence[Value], options: bytes) -> list[Value]:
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
