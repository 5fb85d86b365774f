"""The composites that TensorFlow has kernels for, and the updates of variables whose rank is not known."""

from tfkiln.backends.tensorflow.raiser import Raiser, spells
from tfkiln.core.elementwise import rounded_to
from tfkiln.ir import Op, PartialShape, TensorType, Value
from tfkiln.ir.dtypes import F32, I32, RESOURCE
from tfkiln.tf import vocabulary
from tfkiln.tf.lowerings.state import value_form

_DISTRIBUTIONS = {"uniform": "RandomUniform", "normal": "RandomStandardNormal", "truncated_normal": "TruncatedNormal"}


@spells("random")
def _random(r: Raiser, op: Op) -> Value:
    return r.emit.value(
        _DISTRIBUTIONS[op.attrs["distribution"]], [r.sizes(op.attrs["shape"])], TensorType(op.attrs["dtype"])
    )


@spells("fft")
def _fft(r: Raiser, op: Op, x: Value) -> Value:
    return r("IFFT" if op.attrs["inverse"] else "FFT", x)


@spells("rfft", "irfft")
def _real_fft(r: Raiser, op: Op, x: Value) -> Value:
    length = op.attrs.get("length", op.operands[0].type.shape[-1])
    return r(op.kind.upper(), x, r.sizes([length], I32), gives=op.result.type.dtype)


@spells("resize")
def _resize(r: Raiser, op: Op, x: Value) -> Value:
    kind = "ResizeBilinear" if op.attrs["method"] == "bilinear" else "ResizeNearestNeighbor"
    corners = {name: op.attrs[name] for name in ("align_corners", "half_pixel_centers")}
    return r(kind, x, r.sizes(op.attrs["size"], I32), **corners)


@spells("fake_quant")
def _fake_quant(r: Raiser, op: Op, x: Value, low: Value, high: Value) -> Value:
    levels = {"num_bits": op.attrs["bits"], "narrow_range": op.attrs["narrow_range"]}
    if op.operands[1].type.shape:
        return r("FakeQuantWithMinMaxVarsPerChannel", x, low, high, **levels)
    if op.attrs["by_inverse"] and (ends := _constant_range(op)):
        return r("FakeQuantWithMinMaxArgs", x, min=ends[0], max=ends[1], **levels)
    return r("FakeQuantWithMinMaxVars", x, low, high, **levels)


def _constant_range(op: Op) -> tuple[float, float] | None:
    low, high = (end.constant for end in op.operands[1:])
    return None if low is None or high is None else (float(low), float(high))


def has_kernel(op: Op) -> bool:
    """Cholesky and triangular solves are not here: TensorFlow's fail where core's give NaN."""
    if op.kind in ("resize", "fake_quant"):
        ranges = {operand.type.shape for operand in op.operands[1:]}
        return op.result.type.dtype == F32 and len(ranges) <= 1 and ranges <= {(), op.result.type.shape[-1:]}
    if op.kind == "leaky_relu":  # The attribute is a float32.
        return bool(rounded_to(F32, op.attrs["alpha"]) == op.attrs["alpha"])
    return True


def is_value_form(op: Op) -> bool:
    return op.kind.startswith(value_form(""))


def update_in_scratch_variables(r: Raiser, op: Op) -> list[Value]:
    """Run the update that `op` stands for on variables of its own, and read them back."""
    kind, operands, handles = op.kind.removeprefix(value_form("")), r.operands(op), []
    schema = vocabulary.schema(kind)
    assert schema is not None
    for index, (argument, value) in enumerate(zip(schema.inputs, operands, strict=False)):
        if argument.dtype == RESOURCE:
            name = f"scratch/{op.location}/{index}/{value.type.dtype}"
            attrs = {"shared_name": name, "dtype": value.type.dtype, "shape": PartialShape(None)}
            operands[index] = r.emit.value("VarHandleOp", [], TensorType(RESOURCE, ()), **attrs)
            r.emit.op("AssignVariableOp", [operands[index], value])
            handles.append(operands[index])
    types = [TensorType(result.type.dtype) for result in op.results]
    own = r.emit.op(kind, operands, types[len(handles) :], **op.attrs).results
    return [
        *(r.emit.value("ReadVariableOp", [handle], type) for handle, type in zip(handles, types, strict=False)),
        *own,
    ]
