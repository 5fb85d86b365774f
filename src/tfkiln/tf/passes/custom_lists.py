"""TensorList ops become the custom ops that LiteRT has kernels for."""

from tfkiln.ir import DType, Module, Op, PartialShape, TensorType
from tfkiln.ir.dtypes import BOOL, F32, I32, I64, VARIANT
from tfkiln.ir.text.literals import Verbatim
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.passes.shape_inference import infer_shapes

_TFLITE_TYPES = {F32: 0, I32: 2, I64: 4, BOOL: 6}
_SAME_NAME = ("Reserve", "Stack", "SetItem", "GetItem", "FromTensor", "Length", "ElementShape", "PopBack", "PushBack")
LIST_OPS = {f"TensorList{name}": f"TensorList{name}" for name in _SAME_NAME} | {
    "VariantAddN": "AddN",
    "VariantZerosLike": "ZerosLike",
}
"""TensorFlow's op for each of LiteRT's custom codes."""
_CUSTOM_CODES = {kind: code for code, kind in LIST_OPS.items()} | {"EmptyTensorList": "TensorListReserve"}


def make_custom(op: Op, code: str, options: bytes = b"") -> None:
    op.name = "tfl.custom"
    op.attrs = {"custom_code": code, "custom_option": Verbatim(f'#tfl<const_bytes : "0x{options.hex().upper()}">')}


def custom_options(op: Op) -> bytes:
    return bytes.fromhex(op.attrs["custom_option"].text.split('"')[1].removeprefix("0x"))


def keep_lists_custom(prepared: Module) -> None:
    """Run `legalize_tensor_lists` before lowering, and record the shapes of results, which lowering cannot infer."""
    lists = [op for op in prepared.walk() if _is_list_op(op)]
    if not lists or not all(map(_has_kernel, lists)):
        return
    infer_shapes(prepared)
    for op in lists:
        for result in op.results:
            if result.type.dtype == VARIANT:
                result.type = TensorType(result.type.dtype, ())
            elif result.type.dims is not None:
                users, shape = list(result.users), PartialShape(result.type.dims)
                known = Emitter.behind(op).value("EnsureShape", [result], result.type, shape=shape)
                for user in users:
                    user.replace_operand(result, known)
    legalize_tensor_lists(prepared)


def legalize_tensor_lists(module: Module) -> list[Op]:
    """Convert all of the module's list ops, or none, since the two kinds of list cannot mix.

    Gives those that cannot be.
    """
    ops = [op for op in module.walk() if _is_list_op(op)]
    if obstacles := [op for op in ops if not _has_kernel(op)]:
        return obstacles
    for op in ops:
        options = b""
        if _CUSTOM_CODES[op.kind] == "TensorListReserve":
            options = bytes([_TFLITE_TYPES[_element_dtypes(op)[0]]])
        if op.kind == "EmptyTensorList":
            op.set_operands([op.operands[0], Emitter.ahead_of(op).constant(0)])
        make_custom(op, _CUSTOM_CODES[op.kind], options)
    return []


def _is_list_op(op: Op) -> bool:
    is_arithmetic = op.name in ("tf.AddN", "tf.ZerosLike") and op.result.type.dtype == VARIANT
    return is_arithmetic or (op.name.startswith("tf.") and "TensorList" in op.name)


def _element_dtypes(op: Op) -> list[DType]:
    held = [type.dtype for value in (*op.results, *op.operands) for type in value.type.dtype.subtypes]
    declared = vocabulary.attributes(op).get("element_dtype")
    return held + ([declared] if declared else [])


def _has_kernel(op: Op) -> bool:
    dtypes = _element_dtypes(op)
    if op.kind not in _CUSTOM_CODES or (not dtypes and _CUSTOM_CODES[op.kind] == "TensorListReserve"):
        return False
    return all(dtype in _TFLITE_TYPES for dtype in dtypes) and not op.attrs.get("resize_if_index_out_of_bounds")
