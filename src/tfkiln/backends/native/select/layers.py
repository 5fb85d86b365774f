"""Dense layers and convolutions with constant weights, as one thing: rows, perhaps patches, times a matrix."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tfkiln import core
from tfkiln.backends.native.select import packing
from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.backends.native.select.epilogues import Epilogue, follow_epilogue, scalar_of
from tfkiln.backends.native.select.matrices import Matrix
from tfkiln.backends.native.select.packing import Packed
from tfkiln.backends.native.select.plan import Plan
from tfkiln.core.quantized import Grid
from tfkiln.ir import Array, Dim, Op, Value
from tfkiln.ir.dims import evaluate, product

MOST_AXES = 3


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
    def is_identity(self) -> bool:
        return self == Axis(self.size, self.size, dilation=self.dilation)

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
        return Window(x, (*[Axis()] * (MOST_AXES - len(taps)), *axes))

    def behind_zeros(self) -> Window:
        """The same window on the image as it was before `core.pad` framed it with zeros, if it did."""
        pad = self.x.producer("core.pad")
        if pad is None or scalar_of(pad.operands[1]) != 0:
            return self
        batch, *spatial, channels = pad.attrs["padding"]
        if batch != (0, 0) or channels != (0, 0):
            return self
        pairs = zip(self.axes, [(0, 0)] * (MOST_AXES - len(spatial)) + spatial, strict=True)
        axes = (replace(axis, size=axis.size - low - high, before=axis.before + low) for axis, (low, high) in pairs)
        return Window(pad.operands[0], tuple(axes))

    def describe(self) -> Struct:
        axes = dict(zip(("depth", "height", "width"), (axis.describe() for axis in self.axes), strict=True))
        return struct("kiln_window", batch=self.x.type.shape[0], channels=self.x.type.shape[-1], **axes)


@dataclass(eq=False)
class Layer:
    op: Op
    x: Value
    matrix: Matrix
    """The groups' columns are side by side."""
    epilogue: Epilogue
    window: Window | None = None
    groups: int = 1
    depthwise: bool = False
    """Each column is the taps of one channel."""
    gate: Value | None = None
    """A factor for each image and channel of x."""
    grid: Grid | None = None
    """What the rows are rounded to, if the layer is computed in integers."""
    before: list[Op] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return [self.op, *self.before, *self.epilogue.ops]

    @property
    def result(self) -> Value:
        return self.epilogue.result

    @property
    def rows(self) -> Dim:
        return product(self.op.result.type.shape[:-1])

    @property
    def depth(self) -> int:
        return int(self.matrix.values.shape[0])

    @property
    def columns(self) -> int:
        """Of each group."""
        return int(self.matrix.values.shape[1] // self.groups)

    @property
    def weights(self) -> Matrix:
        """With the epilogue's scale folded in."""
        return self.matrix.scaled(self.epilogue.scale)

    def pack(self, plan: Plan) -> Packed:
        """As float32, in one group."""
        return plan.once(packing.pack, self.weights.widened())

    def pack_narrowly(self, plan: Plan) -> Packed:
        weights = self.weights

        def by_group(matrix: Array) -> Array:
            return matrix.reshape(len(matrix), self.groups, -1).swapaxes(0, 1)

        if weights.scales is None:
            return plan.once(packing.pack_narrowly, by_group(weights.values))
        in_nibbles = weights.bits == 4 and self.depth // len(weights.scales) % 2 == 0
        return plan.once(
            packing.pack_int4 if in_nibbles else packing.pack_int8, by_group(weights.values), by_group(weights.scales)
        )

    def describe_weights(self, plan: Plan, packed: Packed) -> Struct:
        """`kiln_weights`."""
        bias = self.epilogue.bias
        if bias is not None:
            bias = packing.in_panels(bias.reshape(self.groups, 1, -1)).reshape(-1)
        return struct(
            panels=plan.constant(packed.panels),
            depth=packed.depth,
            columns=self.columns,
            format=packed.format,
            block=packed.block,
            panel_bytes=packed.panels[0].nbytes,
            bias=None if bias is None else plan.constant(bias),
            activation=self.epilogue.activation,
        )

    def describe(self, plan: Plan, packed: Packed, reads: bool = True, writes: bool = True) -> Struct:
        """`kiln_dense_layer`. One that is fused with another does not both read and write memory."""
        return struct(
            "kiln_dense_layer",
            rows=self.rows,
            block_rows=self.block_rows,
            x=self.x if reads else None,
            window=self.window.describe() if self.window else None,
            groups=self.groups,
            gate=self.gate,
            rows_per_gate=self.gate and product(self.x.type.shape[1:-1]),
            weights=self.describe_weights(plan, packed),
            addend=self.epilogue.addend,
            y=self.result if writes else None,
        )

    @property
    def block_rows(self) -> int:
        """As many as leave half of a 512 KiB cache to the weights and results that stream through it."""
        fitting = (2**18 if self.grid else 2**16) // self.depth
        return min(max(fitting - fitting % 12, 60), 192)


def find_layer(plan: Plan, op: Op) -> Layer | None:
    """The layer that a `core.conv` or `core.matmul` begins, if its weights are constant. It claims its ops."""
    matrix, kernel = Matrix.of(op), op.operands[1].type.shape
    if matrix is None or len(kernel) > MOST_AXES + 2:
        return None
    columns, groups = matrix.values.shape[1], op.attrs.get("groups", 1)
    depthwise = 1 < groups == columns and kernel[-2] == 1
    layer = Layer(op, op.operands[0], matrix, follow_epilogue(plan, op.result, matrix, may_add=not depthwise))
    layer.groups, layer.depthwise = 1 if depthwise else groups, depthwise
    if groups == 1:
        _take_rounding(layer)
    if op.kind == "conv":
        window = Window.of(op, layer.x, tuple(evaluate(taps, {}) for taps in kernel[:-2])).behind_zeros()
        layer.x = window.x
        layer.window = None if groups == 1 and all(axis.is_identity for axis in window.axes) else window
    elif op.attrs["transpose_x"]:
        layer.x = core.move_axis(plan.builder(op).wrap(layer.x), -1, -2).value
    if not layer.window:
        _take_gate(plan, layer)
    plan.claimed.update(layer.ops)
    return layer


def _take_rounding(layer: Layer) -> None:
    """A layer with int8 weights whose input is rounded to int8 can be computed in integers."""
    dequantize, (values, scales) = layer.x.producer("core.dequantise"), (layer.matrix.values, layer.matrix.scales)
    if dequantize is None or scales is None or len(scales) > 1 or not packing.fits_integer_kernel(values):
        return
    layer.grid = Grid.of(dequantize)
    quantize = dequantize.operands[0].producer("core.quantise")
    if quantize and Grid.of(quantize) == layer.grid:  # Otherwise x is on the grid already, and rounds to itself.
        layer.x = quantize.operands[0]


def _take_gate(plan: Plan, layer: Layer) -> None:
    """Squeeze and excitation scales each channel of an image just before a pointwise convolution."""
    op, shape = layer.x.producer("core.mul"), layer.x.type.shape
    if op is None or op in plan.claimed or plan.next_op(layer.x) is not layer.op or len(shape) < 3:
        return
    for x, gate in (op.operands, op.operands[::-1]):
        if x.type.shape == shape and gate.type.shape == (shape[0], *[1] * (len(shape) - 2), shape[-1]):
            layer.x, layer.gate, layer.before = x, gate, [op]
            return
