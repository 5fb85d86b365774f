"""Chooses a form of `kernels/winograd.h` for a convolution, and transforms its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tfkiln.analysis import regrouping
from tfkiln.backends.native.select import packing, products
from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.backends.native.select.layers import Layer
from tfkiln.backends.native.select.packing import PANEL, Packed, whole_panels
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.windows import Axis, Window, usual
from tfkiln.ir import Array

_FILTERS = ((4, 3), (5, 2), (3, 4), (2, 5))
"""Tiles and taps, with patches of six."""
_SMALL_FILTERS = ((2, 3), (3, 2))
_CACHED_FLOATS = 2**16  # Half of a 512 KiB cache.
_MOST_GROWTH, _FEW_WEIGHTS = 4.5, 2**18
"""Transformed weights may take so many times the room, unless they are few."""
_LEAST_GAIN = 1.15


@dataclass(frozen=True)
class Cut:
    """An axis of a window as `sheets` filters F(tile, taps)."""

    axis: Axis
    tile: int = 1
    taps: int = 1

    @property
    def size(self) -> int:
        return self.tile + self.taps - 1

    @property
    def sheets(self) -> int:
        if self.tile == 1:
            return self.axis.taps
        return self.axis.stride * math.ceil(self.axis.taps / (self.taps * self.axis.stride))

    @property
    def is_possible(self) -> bool:
        """The kernel's check of each patch allows for one tap beyond the filter, in filters of three or more."""
        spare = self.sheets * self.taps - self.axis.taps
        lengths = 1 in (self.axis.stride, self.axis.dilation) and not self.axis.has_only_padding_in_a_window
        return lengths and spare <= (self.axis.stride if self.taps > 2 else 0)

    def tiles(self, batch: int) -> int:
        pitch = self.axis.dilation if self.tile > 1 else 1
        whole, rest = divmod(usual(self.axis.out), self.tile * pitch)
        return batch * (whole * pitch + min(pitch, rest))

    def arranged(self, kernel: Array, axis: int) -> Array:
        """`kernel` with this axis as two, of sheets and of their taps."""
        stride = self.axis.stride if self.tile > 1 else 1
        taps = np.moveaxis(kernel, axis, 0)
        taps = np.pad(taps, [(0, self.sheets * self.taps - len(taps))] + [(0, 0)] * (taps.ndim - 1))
        by_sheet = taps.reshape(-1, self.taps, stride, *taps.shape[1:]).swapaxes(1, 2)
        return np.moveaxis(by_sheet.reshape(self.sheets, self.taps, *taps.shape[1:]), (0, 1), (axis, axis + 1))

    def transform(self) -> Array:
        """Rows are the filter's values at the kernel's points, over their Lagrange denominators, and at infinity."""
        if self.tile == 1:
            return np.ones((1, 1))
        points = (0, 1, -1) if self.size == 4 else (0, 0.625, -0.625, 1.5, -1.5)
        denominators = [math.prod(at - other for other in points if other != at) for at in points]
        denominators[0] = abs(denominators[0])  # The kernel negates the first place of a patch of four.
        rows = np.vander(np.array(points, float), self.taps, increasing=True) / np.array(denominators)[:, None]
        return np.vstack([rows, np.eye(self.taps)[-1]])

    def describe(self) -> Struct:
        return struct(tile=self.tile, taps=self.taps, sheets=self.sheets)


@dataclass(frozen=True)
class Form:
    window: Window
    height: Cut
    width: Cut

    @property
    def places(self) -> int:
        return self.height.size * self.width.size

    @property
    def depth(self) -> int:
        return self.window.axes[0].taps * self.height.sheets * self.width.sheets * usual(self.window.channels)

    @property
    def name(self) -> str:
        cuts = [cut for cut in (self.height, self.width) if cut.tile > 1]
        return f"KILN_F{'X'.join(str(cut.tile) for cut in cuts)}_{'X'.join(str(cut.taps) for cut in cuts)}"

    def cycles(self, outputs: int) -> float:
        """Larger tiles multiply less, but have more weights to read."""
        images = usual(self.window.batch, self.window.batch) * usual(self.window.axes[0].out)
        tiles, axes = self.width.tiles(self.height.tiles(images)), (self.height.tile > 1) + (self.width.tile > 1)
        transforming = (0.35 + 0.2 * axes) * (self.depth + outputs) + 8 if axes else 0
        computing = self.places * tiles * (self.depth * outputs / PANEL + transforming)
        reading = self.places * self.depth * outputs
        return max(computing, reading) + 0.3 * min(computing, reading)


def _forms(window: Window) -> Iterator[Form]:
    _, height, width = window.axes
    for pair in _FILTERS + _SMALL_FILTERS:
        down, across = Cut(height, *pair), Cut(width, *pair)
        if down.is_possible and across.is_possible:
            yield Form(window, down, across)
        if pair in _FILTERS and across.is_possible:
            yield Form(window, Cut(height), across)
        if pair in _FILTERS and down.is_possible:
            yield Form(window, down, Cut(width))


def select_winograd(plan: Plan, layer: Layer) -> bool:
    """Calls the kernel, if that is safe and quicker than the direct way."""
    window, matrix = layer.window, layer.matrix
    if not window or not matrix or layer.groups > 1 or matrix.bits < 32:
        return False
    channels, outputs = usual(window.channels), usual(layer.columns)
    if channels < PANEL or outputs <= PANEL // 2:
        return False
    outputs = whole_panels(outputs)
    direct = Form(window, Cut(window.axes[1]), Cut(window.axes[2]))
    most_weights = max(_MOST_GROWTH * direct.depth * outputs, 0 if plan.is_compact else _FEW_WEIGHTS)
    cycles = {form: form.cycles(outputs) for form in _forms(window)}
    limit = direct.cycles(outputs) / _LEAST_GAIN
    forms = [form for form in cycles if cycles[form] < limit and form.places * form.depth * outputs <= most_weights]
    if not forms or regrouping.noise_shows(layer.op.result):
        return False
    if not regrouping.suits_winograd(matrix.widened().reshape(window.taps, channels, -1)):
        return False
    form = min(forms, key=cycles.__getitem__)
    _call(plan, layer, form, _transformed(matrix.values, form))
    return True


def _call(plan: Plan, layer: Layer, form: Form, packed: Packed) -> None:
    assert layer.matrix
    channels = usual(form.window.channels)
    products.give_panels(plan, layer, plan.once(packing.pack, layer.matrix.values))
    block_tiles = min(max(_CACHED_FLOATS // (form.places * form.depth), 18), 48) // 6 * 6
    block_panels = min(whole_panels(usual(layer.columns)) // PANEL, 4)
    layout = {"block": packed.block, "panel_bytes": packed.panels[0].nbytes}
    described = struct(
        "kiln_winograd_layer",
        direct=layer.describe(type=""),
        form=form.name,
        height=form.height.describe(),
        width=form.width.describe(),
        block_tiles=block_tiles,
        block_panels=block_panels,
        transformed=struct(panels=plan.constant(packed.panels), depth=form.depth, columns=layer.columns, **layout),
        channel_weights=plan.constant(_channel_weights(layer.matrix.values, channels)),
    )
    stores = form.places * (block_tiles * (form.depth + PANEL * block_panels) + 3 * PANEL)
    plan.call("kiln_winograd", described, layer.result, layer.ops, max(stores + channels + PANEL, layer.scratch_floats))


def _transformed(matrix: Array, form: Form) -> Packed:
    """Each weight is rounded once."""
    kernel = matrix.reshape(*(axis.taps for axis in form.window.axes), -1, matrix.shape[1])
    sheets = form.height.arranged(form.width.arranged(kernel, 2), 1)
    taps = packing.in_panels(
        np.moveaxis(sheets, (2, 4), (0, 1)).reshape(form.height.taps, form.width.taps, form.depth, -1)
    )
    places = packing.aligned_zeros((form.height.size, form.width.size, *taps.shape[2:]), np.float32)
    down, across = form.height.transform(), form.width.transform()
    for panel in range(taps.shape[2]):  # A matrix product would round differently with each BLAS.
        rows = np.einsum("ai,ijkc->ajkc", down, taps[:, :, panel].astype(np.float64))
        places[:, :, panel] = np.einsum("bj,ajkc->abkc", across, rows)
    return Packed(places.reshape(-1, form.depth * PANEL), "KILN_FLOAT32", form.depth, form.depth)


def _channel_weights(matrix: Array, channels: int) -> Array:
    taps = matrix.reshape(-1, channels, matrix.shape[1])
    energies = np.einsum("tco,tco->c", taps, taps, dtype=np.float64)
    return np.asarray(energies / energies.max(), np.float32)
