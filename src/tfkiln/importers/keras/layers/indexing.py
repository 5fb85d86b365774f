"""The functions on a model's tensors that make, move and pick elements. They are saved as those in `arithmetic` are."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
from google.protobuf import json_format

from tfkiln.errors import UnsupportedError
from tfkiln.formats.protos import message_class
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, defines
from tfkiln.importers.keras.graph import Operand, Size, Tensor, op, op_results
from tfkiln.importers.keras.layers.arithmetic import promoted
from tfkiln.importers.keras.layers.images import Interpolation, resize
from tfkiln.importers.keras.nests import leaves
from tfkiln.importers.keras.ops import Ints
from tfkiln.ir import OPEN, PartialShape
from tfkiln.ir.dtypes import I32, dtype_named
from tfkiln.tf import vocabulary
from tfkiln.tf.attr_values import from_proto
from tfkiln.tf.lowering import all_lowerings

Sizes: TypeAlias = Tensor | Sequence[Size]


@defines("tf.__operators__.getitem", "ops.GetItem")
def get_item(call: Call, x: Tensor, key: Any = None, slice_spec: Any = None, var: None = None) -> Tensor:
    """A slice is saved as a dict of its bounds. One item may be a list or a tensor of indices."""
    spec = key if call.is_keras_3 else slice_spec
    items = [_slice(item) for item in (spec if isinstance(spec, list) else [spec])]
    lists = [at for at, item in enumerate(items) if isinstance(item, list) or _has_axes(item)]
    if not lists:
        return ops.index(x, *items)
    at, *others = lists
    if others or not all(isinstance(item, slice) or item is ... for item in items[:at] + items[at + 1 :]):
        raise UnsupportedError("it indexes with a list or a tensor, and with more than slices beside it.")
    indices, items[at] = call.graph.constant(items[at]), slice(None)
    is_after_ellipsis = any(item is ... for item in items[:at])
    return ops.take(ops.index(x, *items), indices, x.rank + at - len(items) if is_after_ellipsis else at)


def _has_axes(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and len(item.shape) > 0


def _slice(item: Any) -> Any:
    return slice(item["start"], item["stop"], item["step"]) if isinstance(item, dict) else item


@defines("tf.compat.v1.shape", "tf.shape")
def shape_of(call: Call, x: Tensor, out_type: str | None = None) -> Tensor:
    return op("Shape", x, out_type=dtype_named(out_type or "int32"))


@defines("tf.reshape", "ops.Reshape")
def reshape(call: Call, x: Tensor, shape: Sizes = (), newshape: Ints | None = None) -> Tensor:
    return op("Reshape", x, shape if newshape is None else leaves(newshape))


@defines("tf.ensure_shape")
def ensure_shape(call: Call, x: Tensor, shape: Sequence[int | None]) -> Tensor:
    return op("EnsureShape", x, shape=PartialShape(tuple(OPEN if size is None else size for size in shape)))


@defines("tf.expand_dims", "ops.ExpandDims")
def expand_dims(call: Call, x: Tensor, axis: Ints) -> Tensor:
    for at in sorted(ops.normal_axis(at, x.rank + len(leaves(axis))) for at in leaves(axis)):
        x = ops.expand_dims(x, at)
    return x


@defines("tf.compat.v1.squeeze", "tf.squeeze", "ops.Squeeze")
def squeeze(call: Call, x: Tensor, axis: Ints | None = None) -> Tensor:
    """Without an axis, the model was built on the sizes that are known to be 1."""
    axes = [at for at, size in enumerate(x.shape) if size == 1] if axis is None else leaves(axis)
    return op("Squeeze", x, squeeze_dims=axes) if axes else op("Identity", x)


@defines("tf.compat.v1.transpose", "tf.transpose", "ops.Transpose")
def transpose(
    call: Call, x: Tensor, perm: Ints | None = None, axes: Ints | None = None, conjugate: Literal[False] = False
) -> Tensor:
    order = leaves(perm or axes or list(reversed(range(x.rank))))
    return ops.transpose(x, [ops.normal_axis(axis, x.rank) for axis in order])


@defines("ops.Swapaxes")
def swap_axes(call: Call, x: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(x.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return ops.transpose(x, order)


@defines("ops.Moveaxis")
def move_axis(call: Call, x: Tensor, source: int, destination: int) -> Tensor:
    return ops.move_axis(x, source, destination)


@defines("tf.concat", "ops.Concatenate")
def concat(call: Call, xs: Sequence[Operand], axis: int) -> Tensor:
    return ops.concat(promoted(call, *xs), axis)


@defines("tf.stack", "ops.Stack")
def stack(call: Call, xs: Sequence[Operand], axis: int = 0) -> Tensor:
    return op("Pack", promoted(call, *xs), axis=axis)


@defines("tf.unstack", "ops.Unstack")
def unstack(call: Call, x: Tensor, num: int | None = None, axis: int = 0) -> list[Tensor]:
    return ops.unstack(x, axis, num)


@defines("tf.split")
def split_by_sizes(call: Call, x: Tensor, num_or_size_splits: Ints, axis: int = 0, num: None = None) -> list[Tensor]:
    if isinstance(num_or_size_splits, int):
        return ops.split(x, num_or_size_splits, axis)
    return op_results("SplitV", x, list(num_or_size_splits), axis, num_split=len(num_or_size_splits))


@defines("ops.Split")
def split_at(call: Call, x: Tensor, indices_or_sections: Ints, axis: int) -> list[Tensor]:
    if isinstance(indices_or_sections, int):
        return ops.split(x, indices_or_sections, axis)
    return [ops.slice_along(x, axis, *bounds) for bounds in pairwise([None, *indices_or_sections, None])]


@defines("tf.slice")
def window(call: Call, x: Tensor, begin: Sizes, size: Sizes) -> Tensor:
    return op("Slice", x, begin, size)


@defines("tf.tile")
def tile(call: Call, x: Tensor, multiples: Sizes) -> Tensor:
    return op("Tile", x, multiples)


@defines("ops.Tile")
def broadcasting_tile(call: Call, x: Tensor, repeats: Ints) -> Tensor:
    counts = leaves(repeats)
    return op("Tile", ops.with_rank(x, len(counts), at=0), [1] * (x.rank - len(counts)) + counts)


@defines("tf.repeat", "ops.Repeat")
def repeat(call: Call, x: Tensor, repeats: Size, axis: int | None = None) -> Tensor:
    return ops.repeat(ops.reshape(x, [-1]) if axis is None else x, repeats, axis or 0)


@defines("tf.broadcast_to", "ops.BroadcastTo")
def broadcast_to(call: Call, x: Operand, shape: Tensor | Sequence[Size | None]) -> Tensor:
    x = call.graph.constant(x)
    if not isinstance(shape, Tensor):
        shape = [x.size(axis - len(shape)) if size is None else size for axis, size in enumerate(shape)]
    return op("BroadcastTo", x, shape)


@defines("tf.reverse", "ops.Flip")
def reverse(call: Call, x: Tensor, axis: Ints | None) -> Tensor:
    return op("ReverseV2", x, ops.axes_of(x, axis))


@defines("tf.roll", "ops.Roll")
def roll(call: Call, x: Tensor, shift: Ints, axis: Ints) -> Tensor:
    return op("Roll", x, leaves(shift), leaves(axis))


@defines("tf.compat.v1.pad", "tf.pad", "ops.Pad")
def pad(
    call: Call,
    x: Tensor,
    constant_values: Operand | None = None,
    paddings: Operand = (),
    pad_width: Sequence[Sequence[int]] | None = None,
    mode: Literal["constant", "reflect", "symmetric", "CONSTANT", "REFLECT", "SYMMETRIC"] = "constant",
) -> Tensor:
    if pad_width:
        paddings = list(pad_width) * (x.rank if len(pad_width) == 1 else 1)
    if mode.lower() == "constant":
        return op("PadV2", x, paddings, 0 if constant_values is None else constant_values)
    return op("MirrorPad", x, paddings, mode=mode.upper())


@defines("tf.compat.v1.gather", "tf.gather", ignores=["validate_indices"])
def gather(call: Call, x: Operand, indices: Operand, axis: int | None = None, batch_dims: int = 0) -> Tensor:
    return op("GatherV2", x, indices, batch_dims if axis is None else axis, batch_dims=batch_dims)


@defines("tf.compat.v1.gather_nd", "tf.gather_nd")
def gather_nd(call: Call, x: Operand, indices: Operand, batch_dims: Literal[0] = 0) -> Tensor:
    return op("GatherNd", x, indices)


@defines("ops.Take")
def take(call: Call, x: Operand, indices: Operand, axis: int | None) -> Tensor:
    x = call.graph.constant(x)
    return ops.take(ops.reshape(x, [-1]) if axis is None else x, call.graph.constant(indices), axis or 0)


@defines("tf.one_hot")
def one_hot(
    call: Call,
    x: Tensor,
    depth: Size,
    on_value: float | None = None,
    off_value: float | None = None,
    axis: int | None = None,
    dtype: str | None = None,
) -> Tensor:
    given = next((value for value in (on_value, off_value) if value is not None), 1.0)
    type = dtype_named(dtype) if dtype else call.graph.constant(given).dtype
    on = call.graph.constant(1 if on_value is None else on_value, type)
    return op("OneHot", x, depth, on, off_value or 0, axis=-1 if axis is None else axis)


@defines("ops.OneHot")
def one_hot_classes(
    call: Call, x: Tensor, num_classes: int, axis: int, dtype: str | None = None, sparse: Literal[False] = False
) -> Tensor:
    return one_hot(call, ops.as_indices(x), num_classes, axis=ops.normal_axis(axis, x.rank + 1), dtype=dtype)


@defines("tf.zeros_like", "tf.ones_like", "ops.ZerosLike", "ops.OnesLike")
def filled_like(call: Call, x: Tensor, dtype: str | None = None) -> Tensor:
    return ops.full(x, x.sizes, "ones" in call.layer.kind.lower(), dtype_named(dtype) if dtype else x.dtype)


@defines("tf.zeros", "tf.ones")
def filled(call: Call, shape: Sizes, dtype: str = "float32") -> Tensor:
    return op("Fill", shape, call.graph.constant(call.layer.kind == "tf.ones", dtype_named(dtype)))


@defines("tf.fill")
def fill(call: Call, shape: Sizes, value: Operand) -> Tensor:
    return op("Fill", shape, value)


@defines("tf.range")
def count(
    call: Call, start: Operand, limit: Operand | None = None, delta: Operand = 1, dtype: str | None = None
) -> Tensor:
    bounds = promoted(call, *([0, start] if limit is None else [start, limit]), delta)
    return op("Range", *(bound.astype(dtype_named(dtype)) if dtype else bound for bound in bounds))


@defines("tf.image.resize")
def resize_images(
    call: Call,
    x: Tensor,
    size: Sizes,
    method: Interpolation = "bilinear",
    preserve_aspect_ratio: Literal[False] = False,
    antialias: bool = False,
) -> Tensor:
    return resize(x, ops.unstack(size.astype(I32), 0) if isinstance(size, Tensor) else size, method, antialias)


@defines("tf.nn.depth_to_space", "tf.nn.space_to_depth", "tf.compat.v1.depth_to_space", "tf.compat.v1.space_to_depth")
@defines("tf.compat.v1.nn.depth_to_space", "tf.compat.v1.nn.space_to_depth")
def move_blocks(call: Call, x: Tensor, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Tensor:
    kind = "DepthToSpace" if call.layer.kind.endswith("space") else "SpaceToDepth"
    return op(kind, x, block_size=block_size, data_format=data_format)


@defines("TensorFlowOpLayer", casts_inputs=False)
def raw_op(call: Call, inputs: Any, *, node_def: dict[str, Any], constants: dict[str, Any] | None = None) -> Any:
    """How TensorFlow 1.14 to 2.3 saved a function on tensors: as its op. Only an op that has no effects is taken."""
    try:
        node = json_format.ParseDict(node_def, message_class("NodeDef")(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise ValueError("its op does not parse") from error
    schema, definition = vocabulary.schema(node.op), vocabulary.op_def(node.op)
    if not schema or not definition or definition.is_stateful or node.op not in all_lowerings() or "File" in node.op:
        raise UnsupportedError(f"the op {node.op} is not supported in a Keras file.")
    attrs = {name: from_proto(value) for name, value in node.attr.items() if not name.startswith("_")}
    flat = leaves(inputs)
    for position, value in sorted((int(position), value) for position, value in (constants or {}).items()):
        flat.insert(position, value)
    if any(out.length(schema.defaults | attrs) > ops.MOST_PIECES for out in schema.outputs):
        raise UnsupportedError(f"its op has more than {ops.MOST_PIECES} results.")
    operands = []
    for argument in schema.inputs:
        length = argument.length(attrs)
        operands.append(flat[:length] if argument.length_attr else flat[0])
        del flat[:length]
    results = call.graph.add(node.op, operands, attrs)
    return results[0] if len(results) == 1 else results
