"""Matrix products, convolutions and pools, in the forms that XNNPACK takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tfkiln import core
from tfkiln.analysis.regrouping import last_bit_shows
from tfkiln.backends.tflite.lowering import FLOAT, NUMBER, is_between_grids, lowers
from tfkiln.backends.tflite.lowerings.layout import HIGHEST_RANK
from tfkiln.backends.tflite.vocabulary import UNFUSED, no_value, tfl, vector
from tfkiln.core import Builder, Tensor, windows
from tfkiln.ir import Dim, Op, Shape, TensorType
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32


@lowers("matmul", dtypes=NUMBER)
def _matmul(b: Builder, out: TensorType, x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    if 0 in x.shape:
        return b.zeros(out.shape, out.dtype)
    if x.dtype.is_integer:
        rows, columns = _swapped(x, transpose_x), _swapped(y, not transpose_y)
        return core.reduce(core.expand_dims(rows, -2) * core.expand_dims(columns, -3), "sum", [-1])
    if y.rank == 2 and (transpose_y or y.constant is not None or y.producer("widen_weights")):
        operands = _swapped(x, transpose_x), _swapped(y, not transpose_y), no_value(b)
        return tfl("fully_connected", out, *operands, keep_num_dims=x.rank > 2, weights_format="DEFAULT", **UNFUSED)
    if x.rank > HIGHEST_RANK:
        x, y = (core.reshape(z, (product(z.shape[:-2]), *z.shape[-2:])) if z.rank > 2 else z for z in (x, y))
        return core.reshape(core.matmul(x, y, transpose_x, transpose_y), out.shape)
    return tfl("batch_matmul", out, _swapped(x, transpose_x), y, adj_x=False, adj_y=transpose_y)


def _swapped(x: Tensor, swap: bool) -> Tensor:
    return core.move_axis(x, -1, -2) if swap else x


def _as_image(op_kind: str, x: Tensor, *kernel: Tensor, **geometry: Any) -> Tensor:
    """A window along one axis is a window over an image of one row."""
    first = {"strides": 1, "dilations": 1, "window": 1, "spatial": 1, "padding": (0, 0)}
    geometry = {name: (first[name], *value) if name in first else value for name, value in geometry.items()}
    operands = core.expand_dims(x, 1), *(core.expand_dims(weights, 0) for weights in kernel)
    return core.squeeze(x.builder.emit(op_kind, *operands, **geometry), [1])


def _per_axis(template: str, values: Sequence[int]) -> dict[str, int]:
    return {template.format(axis): value for axis, value in zip("dhw"[-len(values) :], values, strict=True)}


def _zero_bias(b: Builder, count: Dim) -> Tensor:
    return b.emit("constant", value=np.zeros(count, np.float32)) if isinstance(count, int) else b.zeros([count], F32)


@lowers("conv", dtypes=FLOAT)
def _conv(b: Builder, out: TensorType, x: Tensor, kernel: Tensor, **geometry: Any) -> Tensor | None:
    strides, padding, dilations, groups = (geometry[name] for name in ("strides", "padding", "dilations", "groups"))
    if 0 in x.shape:
        return b.zeros(out.shape, F32)
    if x.rank == 3:
        return _as_image("conv", x, kernel, **geometry)
    if x.rank == 5 and groups > 1:
        parts = zip(_groups(x, groups), _groups(kernel, groups), strict=True)
        return core.concat([b.emit("conv", *part, **geometry | {"groups": 1}) for part in parts], -1)
    if x.rank > 5:
        return None
    name = windows.padding_name(x.shape[1:-1], windows.dilated(kernel.shape[:-2], dilations), strides, padding)
    x = x if name else core.pad(x, [(0, 0), *padding, (0, 0)])
    options = _per_axis("stride_{}", strides) | _per_axis("dilation_{}_factor", dilations) | UNFUSED
    options["padding"] = name or "VALID"
    *window, depth, outputs = kernel.shape
    bias = _zero_bias(b, outputs)
    if x.rank == 5:
        return tfl("conv_3d", out, x, kernel, bias, **options)
    if depth == 1 and groups > 1 and isinstance(outputs, int):
        kernel = core.reshape(kernel, (1, *window, outputs))
        return tfl("depthwise_conv_2d", out, x, kernel, bias, depth_multiplier=outputs // groups, **options)
    return tfl("conv_2d", out, x, core.move_axis(kernel, -1, 0), bias, **options)


def _groups(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [core.slice_along(x, -1, size * index, size) for index in range(count)]


def _has_transposed_kernel(op: Op) -> bool:
    spatial, strides, padding = (op.attrs[name] for name in ("spatial", "strides", "padding"))
    plain = len(spatial) <= 2 and op.attrs["groups"] == 1 and set(op.attrs["dilations"]) == {1}
    return plain and windows.padding_name(spatial, op.operands[1].type.shape[:-2], strides, padding) is not None


@lowers("conv_transpose", dtypes=FLOAT, when=_has_transposed_kernel)
def _conv_transpose(b: Builder, out: TensorType, x: Tensor, kernel: Tensor, **geometry: Any) -> Tensor:
    if x.rank == 3:
        return _as_image("conv_transpose", x, kernel, **geometry)
    name = windows.padding_name(geometry["spatial"], kernel.shape[:-2], geometry["strides"], geometry["padding"])
    operands = vector(b, out.shape), core.move_axis(kernel, 2, 0), x, _zero_bias(b, out.shape[-1])
    return tfl("transpose_conv", out, *operands, padding=name, **_per_axis("stride_{}", geometry["strides"]), **UNFUSED)


def _has_pool_kernel(op: Op) -> bool:
    x = op.operands[0].type
    if op.kind == "avg_pool" and last_bit_shows(op.result):  # XNNPACK multiplies by 1 / count.
        return False
    named = op.kind == "max_pool" or windows.padding_name(x.shape[1:-1], **op.attrs) is not None
    return len(x.shape) <= 4 and x.dtype.is_float and named


def _pool(kind: str, _: Builder, out: TensorType, x: Tensor, **geometry: Any) -> Tensor:
    if x.rank == 3:
        return _as_image(kind, x, **geometry)
    name = windows.padding_name(x.shape[1:-1], **geometry)
    x = x if name else core.pad(x, [(0, 0), *geometry["padding"], (0, 0)], -np.inf)
    height, width = geometry["window"]
    options = _per_axis("stride_{}", geometry["strides"]) | {"filter_height": height, "filter_width": width} | UNFUSED
    return tfl("max_pool_2d" if kind == "max_pool" else "average_pool_2d", out, x, padding=name or "VALID", **options)


for _kind in ("max_pool", "avg_pool"):
    lowers(_kind, dtypes=FLOAT, when=_has_pool_kernel)(partial(_pool, _kind))


@lowers("resize", when=is_between_grids)
def _resize(b: Builder, out: TensorType, x: Tensor, size: Shape, method: str, **alignment: bool) -> Tensor:
    kind = "resize_bilinear" if method == "bilinear" else "resize_nearest_neighbor"
    return tfl(kind, out, x, vector(b, size), **alignment)
