"""The geometry of convolutions and pools."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.ir import Dim, Op, Value
from tfkiln.ir.dims import evaluate, product, symbols_of

MOST_AXES = 3
_USUAL_SIZE = 256


def usual(size: Dim, batch: Dim = 1) -> int:
    """What an open size is taken to be when choosing. Kernels choose again from the sizes of each call."""
    sizes = dict.fromkeys(symbols_of([size]), _USUAL_SIZE) | dict.fromkeys(symbols_of([batch]), 1)
    return max(1, evaluate(size, sizes))


@dataclass(frozen=True)
class Axis:
    """`kiln_axis`."""

    size: Dim = 1
    out: Dim = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> Dim:
        """The padding that the last window reaches into."""
        return (self.out - 1) * self.stride + self.span - self.before - self.size

    @property
    def is_identity(self) -> bool:
        return self == Axis(self.size, self.size, dilation=self.dilation)

    @property
    def has_only_padding_in_a_window(self) -> bool:
        return any(isinstance(padding, int) and padding >= self.span for padding in (self.before, self.after))

    def describe(self) -> Struct:
        geometry = {"taps": self.taps, "stride": self.stride, "dilation": self.dilation, "before": self.before}
        return struct(**{"in": self.size}, out=self.out, **geometry)


@dataclass(frozen=True)
class Window:
    """`kiln_window`, and the image that it slides over."""

    x: Value
    axes: tuple[Axis, ...]
    """Depth, height and width."""

    @staticmethod
    def of(op: Op, x: Value, taps: tuple[int, ...]) -> Window:
        """Of a convolution or a pool."""
        attrs = op.attrs
        sizes = x.type.shape[1:-1], op.result.type.shape[1:-1]
        steps = attrs["strides"], attrs.get("dilations", [1] * len(taps))
        axes = map(Axis, *sizes, taps, *steps, [low for low, _ in attrs["padding"]])
        return Window(x, _three([axis for axis in axes if not (axis.size == 1 and axis.is_identity)]))

    @property
    def batch(self) -> Dim:
        return self.x.type.shape[0]

    @property
    def channels(self) -> Dim:
        return self.x.type.shape[-1]

    @property
    def taps(self) -> int:
        return evaluate(product(axis.taps for axis in self.axes), {})

    def behind(self, zero: int = 0) -> Window:
        """The same window on the image as it was before `core.pad` framed it with `zero`, if it did."""
        reshape = self.x.producer("core.reshape")  # A window along one axis is often spelt as one over two.
        pad = (reshape.operands[0] if reshape else self.x).producer("core.pad")
        if pad is None or (fill := pad.operands[1].constant) is None or fill != zero or len(pad.result.type.shape) < 3:
            return self
        (batch, *sizes, channels), (first, *spatial, last) = pad.result.type.shape, pad.attrs["padding"]
        padded = [(size, pair) for size, pair in zip(sizes, spatial, strict=True) if (size, pair) != (1, (0, 0))]
        axes = [axis for axis in self.axes if axis != Axis()]
        is_same_image = (batch, channels) == (self.batch, self.channels)
        if (first, last) != ((0, 0), (0, 0)) or not is_same_image:
            return self
        if [size for size, _ in padded] != [axis.size for axis in axes]:
            return self
        pairs = zip(axes, (pair for _, pair in padded), strict=True)
        inner = [replace(axis, size=axis.size - low - high, before=axis.before + low) for axis, (low, high) in pairs]
        return Window(pad.operands[0], _three(inner))

    def describe(self, channels: Dim | None = None) -> Struct:
        axes = dict(zip(("depth", "height", "width"), (axis.describe() for axis in self.axes), strict=True))
        return struct("kiln_window", batch=self.batch, channels=self.channels if channels is None else channels, **axes)


def _three(axes: list[Axis]) -> tuple[Axis, ...]:
    return (*[Axis()] * (MOST_AXES - len(axes)), *axes)
