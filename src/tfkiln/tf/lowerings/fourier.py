"""Fourier transforms over the last axes."""

from collections.abc import Iterable

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.fourier import fft, irfft, rfft
from tfkiln.ir import Op, Shape
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect


def _axis_count(op: Op, x: Tensor) -> int:
    count = {"2D": 2, "3D": 3}.get(op.kind[-2:], 1)
    expect(x.rank >= count, f"a tensor of shape {list(x.shape)} has fewer than {count} axes to transform")
    return count


def _transformed(x: Tensor, axes: Iterable[int], inverse: bool) -> Tensor:
    for axis in axes:
        x = core.move_axis(fft(core.move_axis(x, axis, -1), inverse), -1, axis)
    return x


def _cut(x: Tensor, lengths: Shape) -> Tensor:
    """Cuts an input that is too long. One that is too short is refused, since `tf.signal` pads it beforehand."""
    for length, size in zip(lengths, x.shape[-len(lengths) :], strict=True):
        x.builder.require(length, "<=", size, "an input of shape {} is shorter than {}", x.shape, lengths)
    return x[(..., *(slice(length) for length in lengths))]


@lowers("FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D")
def complex_transform(b: Builder, x: Tensor, *, op: Op) -> Tensor:
    return _transformed(x, range(-_axis_count(op, x), 0), op.kind.startswith("I"))


@lowers("RFFT", "RFFT2D", "RFFT3D")
def real_transform(b: Builder, x: Tensor, fft_length: Tensor, *, op: Op) -> Tensor:
    lengths = b.dims(core.conform(fft_length, [_axis_count(op, x)], "the list of lengths"))
    return _transformed(rfft(_cut(x, lengths)), range(-len(lengths), -1), inverse=False)


@lowers("IRFFT", "IRFFT2D", "IRFFT3D")
def inverse_real_transform(b: Builder, x: Tensor, fft_length: Tensor, *, op: Op) -> Tensor:
    *outer, length = b.dims(core.conform(fft_length, [_axis_count(op, x)], "the list of lengths"))
    spectrum = _cut(x, (*outer, length // 2 + 1))
    return irfft(_transformed(spectrum, range(-len(outer) - 1, -1), inverse=True), length)
