"""Resizing, Fourier transforms and random numbers."""

from typing import Any

from tfkiln import core
from tfkiln.backends.tflite.lowering import lowers
from tfkiln.backends.tflite.vocabulary import tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.ir import DType, Op, Shape, TensorType
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import C64, F32

_REDRAWS = 6
"""One normal draw in 22 is over two deviations out, so one element in 10^9 is still so after these."""


def _is_float32(op: Op) -> bool:
    return op.operands[0].type.dtype == F32


@lowers("resize", when=_is_float32)
def _resize(b: Builder, out: TensorType, x: Tensor, size: Shape, method: str, **alignment: bool) -> Tensor:
    return tfl(
        "resize_bilinear" if method == "bilinear" else "resize_nearest_neighbor", out, x, vector(b, size), **alignment
    )


def _is_power_of_two(op: Op) -> bool:
    length = op.operands[0].type.shape[-1]
    return _is_float32(op) and isinstance(length, int) and length > 1 and length.bit_count() == 1


@lowers("rfft", when=_is_power_of_two)
def _rfft(b: Builder, out: TensorType, x: Tensor) -> Tensor:
    spectra = TensorType(C64, (*out.shape[:-1], 1, out.shape[-1]))
    return core.reshape(tfl("rfft2d", spectra, core.expand_dims(x, -2), vector(b, [1, x.shape[-1]])), out.shape)


def _draws_in_float32(kind: str) -> None:
    @lowers(kind, when=lambda op: op.attrs["precision"] != F32)
    def narrowed(b: Builder, out: TensorType, *operands: Tensor, **attrs: Any) -> Tensor:
        return b.emit(kind, *operands, **attrs | {"precision": F32})


for _kind in ("draw_gamma", "draw_poisson", "draw_classes"):
    _draws_in_float32(_kind)


@lowers("random")
def _random(b: Builder, out: TensorType, distribution: str, shape: Shape, dtype: DType) -> Tensor:
    def draw(kind: str) -> Tensor:
        return core.reshape(tfl(kind, TensorType(F32, (count,)), vector(b, [count]), seed=0, seed2=0), shape)

    count = product(shape)
    if distribution == "uniform":
        values = draw("random_uniform")
        # Rounding to a narrower type must not give 1.
        return (values if dtype.bits >= 32 else core.floor(values * 256) / 256).astype(dtype)
    values = draw("random_standard_normal")
    if distribution == "truncated_normal":
        for _ in range(_REDRAWS):
            values = core.select(abs(values) < 2, values, draw("random_standard_normal"))
        values = core.clamp(values, -2, 2)
    return values.astype(dtype)
