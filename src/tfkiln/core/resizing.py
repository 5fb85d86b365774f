"""Resizing of (batch, height, width, channels), with sample positions in float32 as TensorFlow works them out."""

from dataclasses import dataclass
from typing import Any, Literal

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import ceil, clamp, floor, select
from tfkiln.core.indexing import gather
from tfkiln.core.layout import reshape
from tfkiln.core.rounding import round_half_away, unfused
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Dim, Shape, TensorType
from tfkiln.ir.dtypes import F32, I32


@dataclass(frozen=True)
class Sampling:
    """Where the `count` samples of one axis fall among its original `extent` pixels."""

    b: Builder
    extent: Dim
    count: Dim
    align_corners: bool
    half_pixel_centers: bool

    @property
    def scale(self) -> Tensor:
        extent, count = self.b.tensor(self.extent, F32), self.b.tensor(self.count, F32)
        return select(count > 1, (extent - 1) / (count - 1), extent / count) if self.align_corners else extent / count

    @property
    def positions(self) -> Tensor:
        return self._scaled() - 0.5 if self.half_pixel_centers else self._scaled()

    def index(self, position: Tensor) -> Tensor:
        return clamp(position.astype(I32), 0, self.extent - 1)

    def nearest(self) -> Tensor:
        return self.index((round_half_away if self.align_corners else floor)(self._scaled()))

    def neighbours(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sample before, the sample after, and the weight of the second."""
        at = self.positions
        return self.index(floor(at)), self.index(ceil(at)), at - floor(at)

    def _scaled(self) -> Tensor:
        steps = self.b.iota(self.count).astype(F32)
        return unfused((steps + 0.5 if self.half_pixel_centers else steps) * self.scale)


def _expand_resize(b: Builder, x: Tensor, size: Shape, method: str, **alignment: bool) -> Tensor:
    for axis in (2, 1):
        sampling = Sampling(b, x.shape[axis], size[axis - 1], **alignment)
        if method == "nearest":
            x = gather(x, sampling.nearest(), axis)
        else:
            before, after, weight = sampling.neighbours()
            low, high = gather(x, before, axis), gather(x, after, axis)
            x = low + (high - low) * reshape(weight.astype(x.dtype), weight.shape + (1,) * (3 - axis))
    return x


def _resize_type(x: TensorType, size: Shape, **_: Any) -> TensorType:
    return TensorType(x.dtype, (x.shape[0], *size, x.shape[3]))


define("resize", _resize_type, expand=_expand_resize)


def resize(
    x: Tensor, size: Shape, method: Literal["bilinear", "nearest"], align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    """Resize images. Neither they nor the result may be empty."""
    if size == x.shape[1:3]:
        return x
    alignment = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return x.builder.emit("resize", x, size=size, method=method, **alignment)
