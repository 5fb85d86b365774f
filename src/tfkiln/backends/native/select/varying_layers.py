"""Convolutions whose kernel is known only at run time, as in training. A loop packs it before each use."""

from dataclasses import dataclass

import numpy as np

from tfkiln import core
from tfkiln.backends.native.select import packing
from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.backends.native.select.epilogues import follow_epilogue
from tfkiln.backends.native.select.layers import MOST_AXES, Layer, Window
from tfkiln.backends.native.select.matrices import Matrix
from tfkiln.backends.native.select.packing import PANEL, Packed, whole_panels
from tfkiln.backends.native.select.plan import Plan
from tfkiln.ir import Op, Value
from tfkiln.ir.dims import evaluate


@dataclass(eq=False)
class _VaryingLayer(Layer):
    """Its `matrix` gives only the shape."""

    def describe_weights(self, plan: Plan, packed: Packed) -> Struct:
        bias = self.epilogue.bias
        return struct(
            panels=self._panels(plan),
            depth=self.depth,
            columns=self.columns,
            format=packed.format,
            block=self.depth,
            panel_bytes=4 * PANEL * self.depth,
            bias=None if bias is None else plan.constant(packing.in_panels(bias.reshape(self.groups, 1, -1)).ravel()),
            activation=self.epilogue.activation,
        )

    def _panels(self, plan: Plan) -> Value:
        kernel, scale = plan.builder(self.op).wrap(self.op.operands[1]), self.epilogue.scale
        grouped = core.reshape(kernel if scale is None else kernel * scale, (self.depth, self.groups, self.columns))
        padded = core.pad_along(grouped, 2, 0, whole_panels(self.columns) - self.columns)
        return core.move_axis(core.reshape(padded, (self.depth, padded.size // self.depth // PANEL, PANEL)), 1, 0).value


def select_varying_convolution(plan: Plan, op: Op) -> None:
    """A depthwise one is left to a loop nest, as its groups would each fill one column of a panel."""
    kernel, groups = op.operands[1].type, op.attrs["groups"]
    if not kernel.is_static or 0 in kernel.shape or len(kernel.shape) > MOST_AXES + 2:
        return
    *taps, channels, columns = (evaluate(size, {}) for size in kernel.shape)
    if groups > 1 and channels == 1:
        return
    outline = Matrix(np.broadcast_to(np.float32(0), (channels * int(np.prod(taps)), columns)))
    window = Window.of(op, op.operands[0], tuple(taps)).behind_zeros()
    layer = _VaryingLayer(op, window.x, outline, follow_epilogue(plan, op.result, outline), groups=groups)
    layer.window = None if groups == 1 and all(axis.is_identity for axis in window.axes) else window
    described = layer.describe(plan, Packed(outline.values, "KILN_FLOAT32", layer.depth, layer.depth))
    plan.call("kiln_dense", described, layer.result, layer.ops, layer.block_rows * layer.depth + PANEL)
