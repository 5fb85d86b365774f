"""The `micro` profile: other forms of what TFLite Micro has no kernel for, and the blockers that are left."""

from collections.abc import Iterator

import numpy as np

from tfkiln import core
from tfkiln.backends.tflite.grids import Quantized, constant
from tfkiln.backends.tflite.lowerings.indexing import clamped
from tfkiln.backends.tflite.vocabulary import indices, keep, tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.core.definitions import DEFINITIONS
from tfkiln.errors import Blocker
from tfkiln.formats.flatbuffer_micro import KERNELS, ON_ANY_TYPE
from tfkiln.ir import Function, Module, Op, Role, TensorType
from tfkiln.ir.dtypes import BOOL, I8, I32, I64
from tfkiln.rewrite.rules import Rules
from tfkiln.tf.passes.ranks import assumption_about

GOAL = "running on TFLite Micro"

rules = Rules()
"""These come before the usual lowerings."""

_CUT = "Cut the model before or after it with --input and --output, or write a C library with --freestanding."
_LAYERS = ("conv_2d", "depthwise_conv_2d", "fully_connected", "transpose_conv")
_DATA = {"transpose_conv": 2, "select_v2": 1, "split": 1, "fill": 1}
"""Where an operator has its data, if not first."""
_MOST_AXES = {"strided_slice": 4, "prelu": 4}
_CASTS_TO = ("float32", "int8", "int16", "int32", "bool")


@rules.on("check")
def fail_in_gather_nd(b: Builder, op: Op) -> list[Tensor]:
    """Its GATHER does not look at the range of an index, and its GATHER_ND does."""
    index = core.reshape((~b.wrap(op.operands[0])).astype(I32), (1, 1))
    keep(tfl("gather_nd", TensorType(I8, (1,)), b.constant([0], I8), index))
    return []


@rules.on("dynamic_slice")
def slice_at_run_time(b: Builder, op: Op) -> Tensor | None:
    """SLICE takes more types than GATHER, and its result has a fixed shape here."""
    (x, *starts), out = b.operands(op), op.result.type
    if not out.is_static:
        return None
    corner = [b.constant(0, I32)] * x.rank
    for axis, start in zip(op.attrs["axes"], starts, strict=True):
        inside = start if op.attrs.get("in_range") else clamped(start, x.shape[axis] - out.shape[axis])
        corner[axis] = inside.astype(I32)
    begin = tfl("pack", indices(x.rank), *corner, values_count=x.rank, axis=0)
    return tfl("slice", out, x, begin, vector(b, out.shape))


@rules.on("broadcast")
def broadcast_without_fill(b: Builder, op: Op) -> Tensor:
    return tfl("broadcast_to", op.result.type, b.wrap(op.operands[0]), vector(b, op.result.type.shape))


@rules.on("select")
def select_by_arithmetic(b: Builder, op: Op) -> Tensor | None:
    condition, x, y = b.operands(op)
    if x.dtype == BOOL:
        return (condition & x) | (~condition & y)
    return condition.astype(I32) * x + (~condition).astype(I32) * y if x.dtype == I32 else None


@rules.on("gelu")
def expand_gelu(b: Builder, op: Op) -> Tensor:
    expand = DEFINITIONS[op.name].expand
    assert expand is not None
    expansion: Tensor = expand(b, *b.operands(op), **op.attrs)
    return expansion


def replace_missing_operators(function: Function) -> None:
    """Those that the last passes bring in, or leave because nothing could fuse them."""
    for op in list(function.walk()):
        b = Builder(function, before=op)
        if op.name == "tfl.bitcast" and op.result.type == op.operands[0].type and op.result.type.is_static:
            sizes = vector(b, op.result.type.shape)
            op.replace([tfl("broadcast_to", op.result.type, b.wrap(op.operands[0]), sizes).value])
        elif op.name == "tfl.relu_n1_to_1":
            (x,), dtype = b.operands(op), op.result.type.dtype
            for kind, limit in (("maximum", -1), ("minimum", 1)):
                array = np.array(limit, np.float32)
                levels = dtype.grid.levels(array) if isinstance(dtype, Quantized) else array
                x = tfl(kind, x.type, b.wrap(constant(b, levels, dtype)), x)
            op.replace([x.value])


def blockers_at_the_ends(module: Module) -> Iterator[Blocker]:
    if len(module.signatures) > 1:
        remedy = f"Choose one with --signature: {', '.join(module.signatures)}."
        yield Blocker("signatures", "TFLite Micro runs only one.", remedy)
    for entry in module.signatures.values():
        for name, argument in zip(entry.inputs, module.functions[entry.function].arguments, strict=False):
            if not argument.type.is_static or assumption_about(module, entry, name):
                sizes = ",".join(str(dim) if isinstance(dim, int) else "1" for dim in argument.type.dims or ())
                yield Blocker(f"input {name}", "its shape is open.", f"Pin it, as in --shape {name}={sizes}.")


def blockers_in(function: Function) -> Iterator[Blocker]:
    """Where the inputs have open shapes, the ops that work on sizes would vanish with them, and are not named."""
    has_open_inputs = not all(argument.type.is_static for argument in function.arguments)
    for op in function.walk():
        if not op.name.startswith("tfl.") or op.role is not Role.PLAIN or op.kind in ("no_value", "keep"):
            continue
        if has_open_inputs and all(x.type.is_static and x.type.dtype in (I32, I64, BOOL) for x in op.results):
            continue
        if not has_open_inputs and _opens_a_shape(op):
            yield Blocker(str(op.location), "the shape of its result depends on data.", _CUT)
        elif why := _why(op):
            yield Blocker(str(op.location), *why)


def _opens_a_shape(op: Op) -> bool:
    operands, results = ([x.type for x in side if isinstance(x.type, TensorType)] for side in (op.operands, op.results))
    return all(type.is_static for type in operands) and not all(type.is_static for type in results)


def _why(op: Op) -> tuple[str, str] | None:
    kind, name = op.kind, op.attrs.get("custom_code") or op.kind.upper()
    if kind in ON_ANY_TYPE:
        return None
    if kind not in KERNELS:
        return f"TFLite Micro has no {name}.", _CUT
    data, result = op.operands[_DATA.get(kind, 0)].type, op.results[0].type.dtype
    has_channels = isinstance(data.dtype, Quantized) and bool(data.dtype.varying_axes)
    is_hybrid = kind in _LAYERS and data.dtype.is_float and not op.operands[1].type.dtype.is_float
    if is_hybrid or (kind == "dequantize" and (has_channels or data.dtype.name not in KERNELS[kind])):
        return "TFLite Micro has no narrow weights for float layers.", "Use --quantize int8 --integer-only, or none."
    if data.dtype.name not in KERNELS[kind]:
        return f"TFLite Micro has no {name} on {data.dtype.name}.", _CUT
    if (kind == "cast" and result.name not in _CASTS_TO) or (
        kind == "quantize" and data.dtype.is_float and result.name == "uint8"
    ):
        return f"TFLite Micro has no {name} from {data.dtype.name} to {result.name}.", _CUT
    if kind == "gather" and op.operands[1].type.dtype != I32:
        return f"TFLite Micro has no {name} with {op.operands[1].type.dtype.name} indices.", "Make the input int32."
    if len(data.dims or ()) > _MOST_AXES.get(kind, 7):
        return f"TFLite Micro has no {name} on {len(data.shape)} axes.", _CUT
    return None
