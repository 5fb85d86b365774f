"""StableHLO's spelling of each core op that `prepare` leaves.

A spelling takes the writer, the result's type, the operands and the attributes.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tfkiln.backends.xla.writer import Ref, Writer, integers, is_static
from tfkiln.core.linear import contracted_axes
from tfkiln.core.reductions import Reduction, identity_of
from tfkiln.core.windows import Padding
from tfkiln.ir import Array, Dim, DType, Shape, TensorType
from tfkiln.ir.dims import max_dim
from tfkiln.ir.dtypes import F32, I32

Spelling: TypeAlias = Callable[..., Ref]
SPELLINGS: dict[str, Spelling] = {}

_SAME_NAME = "abs sign floor ceil sqrt rsqrt log tanh logistic not real imag add atan2 and or xor shift_left complex"
_ELEMENTWISE = {name: name for name in (*_SAME_NAME.split(), "select")} | {
    "neg": "negate",
    "round": "round_nearest_even",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "pow": "power",
    "max": "maximum",
    "min": "minimum",
    "cast": "convert",
    "bitcast": "bitcast_convert",
    "erf": "chlo.erf",
}
_COMPARISONS = {"equal": "EQ", "not_equal": "NE", "less": "LT", "less_equal": "LE"}
_COMBINERS = _ELEMENTWISE | {"sum": "add", "prod": "multiply", "any": "or", "all": "and"}
# Without this, a GPU multiplies float32 with ten bits of mantissa.
_FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


def spells(kind: str) -> Callable[[Spelling], Spelling]:
    return lambda spelling: SPELLINGS.setdefault(kind, spelling)


def _elementwise(name: str) -> Spelling:
    return lambda w, type, *operands, **_: w.op(name, [w.broadcast(x, type.shape) for x in operands], type)


def _comparison(direction: str) -> Spelling:
    return lambda w, type, x, y: w.compare(direction, w.broadcast(x, type.shape), w.broadcast(y, type.shape))


SPELLINGS.update({kind: _elementwise(name) for kind, name in _ELEMENTWISE.items()})
SPELLINGS.update({kind: _comparison(direction) for kind, direction in _COMPARISONS.items()})


@spells("shift_right")
def _shift_right(w: Writer, type: TensorType, x: Ref, y: Ref) -> Ref:
    return _elementwise("shift_right_arithmetic" if x.dtype.kind == "int" else "shift_right_logical")(w, type, x, y)


@spells("barrier")
def _barrier(w: Writer, _: TensorType, x: Ref) -> Ref:
    return w.apply("optimization_barrier", x)


# Sources


@spells("constant")
def _constant(w: Writer, type: TensorType, value: Array) -> Ref:
    if value.size and not any(value.strides):
        return w.full(type.shape, value.flat[0], type.dtype)
    return w.constant(value, type.dtype)


@spells("iota")
def _iota(w: Writer, _: TensorType, size: Dim, dtype: DType) -> Ref:
    return w.convert(w.iota((size,), 0), dtype)


@spells("dims")
def _dims(w: Writer, _: TensorType, values: Shape, shape: Shape, dtype: DType) -> Ref:
    return w.convert(w.reshape(w.sizes(values), shape), dtype)


# Layout


@spells("reshape")
def _reshape(w: Writer, _: TensorType, x: Ref, shape: Shape) -> Ref:
    return w.reshape(x, shape)


@spells("broadcast")
def _broadcast(w: Writer, _: TensorType, x: Ref, shape: Shape) -> Ref:
    return w.broadcast(x, shape)


@spells("transpose")
def _transpose(w: Writer, type: TensorType, x: Ref, axes: Sequence[int]) -> Ref:
    return w.op("transpose", [x], type, permutation=integers(axes))


@spells("reverse")
def _reverse(w: Writer, type: TensorType, x: Ref, axes: Sequence[int]) -> Ref:
    return w.op("reverse", [x], type, dimensions=integers(axes))


@spells("concat")
def _concat(w: Writer, type: TensorType, *parts: Ref, axis: int) -> Ref:
    return w.op("concatenate", parts, type, dimension=f"{axis} : i64")


@spells("slice")
def _slice(w: Writer, type: TensorType, x: Ref, starts: Shape, sizes: Shape, strides: Sequence[int]) -> Ref:
    windows = zip(starts, sizes, strides, strict=True)
    limits = [start + (size if stride == 1 else max_dim((size - 1) * stride + 1, 0)) for start, size, stride in windows]
    if not is_static(*starts, *limits):
        return w.op("real_dynamic_slice", [x, w.sizes(starts), w.sizes(limits), w.sizes(strides)], type)
    bounds = {"start_indices": integers(starts), "limit_indices": integers(limits), "strides": integers(strides)}
    return w.op("slice", [x], type, **bounds)


@spells("pad")
def _pad(w: Writer, type: TensorType, x: Ref, value: Ref, padding: Padding) -> Ref:
    (lows, highs), gaps = zip(*padding, strict=True), [0] * len(padding)
    if not is_static(*lows, *highs):
        return w.op("dynamic_pad", [x, value, w.sizes(lows), w.sizes(highs), w.sizes(gaps)], type)
    edges = {"edge_padding_low": integers(lows), "edge_padding_high": integers(highs)}
    return w.op("pad", [x, value], type, **edges, interior_padding=integers(gaps))


# Indexing. StableHLO clamps and drops indices as core does.


@spells("gather")
def _gather(w: Writer, type: TensorType, x: Ref, indices: Ref, axis: int, batch_dims: int) -> Ref:
    picked = range(axis, axis + len(indices.shape) - batch_dims)
    numbers = _fields(
        "gather",
        offset_dims=[at for at in range(batch_dims, len(type.shape)) if at not in picked],
        collapsed_slice_dims=[axis],
        operand_batching_dims=list(range(batch_dims)),
        start_indices_batching_dims=list(range(batch_dims)),
        start_index_map=[axis],
        index_vector_dim=len(indices.shape),
    )
    # StableHLO puts the axes of the indices, batch axes first, wherever `offset_dims` leaves room.
    sizes = [1 if at == axis or at < batch_dims else dim for at, dim in enumerate(x.shape)]
    if is_static(*sizes):
        return w.op("gather", [x, indices], type, dimension_numbers=numbers, slice_sizes=integers(sizes))
    return w.op("dynamic_gather", [x, indices, w.sizes(sizes)], type, dimension_numbers=numbers)


@spells("scatter")
def _scatter(w: Writer, type: TensorType, x: Ref, indices: Ref, updates: Ref, combine: str) -> Ref:
    numbers = _fields(
        "scatter",
        update_window_dims=list(range(1, len(x.shape))),
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    return w.op(
        "scatter", [x, indices, updates], type, _combiner(w, combine, x.dtype), scatter_dimension_numbers=numbers
    )


def _corner(w: Writer, x: Ref, starts: Sequence[Ref], axes: Sequence[int]) -> list[Ref]:
    given, zero = dict(zip(axes, starts, strict=True)), w.full((), 0, starts[0].dtype if starts else I32)
    return [given.get(axis, zero) for axis in range(len(x.shape))]


@spells("dynamic_slice")
def _dynamic_slice(w: Writer, type: TensorType, x: Ref, *starts: Ref, axes: Sequence[int], sizes: Shape) -> Ref:
    corner = _corner(w, x, starts, axes)
    if is_static(*type.shape):
        return w.op("dynamic_slice", [x, *corner], type, slice_sizes=integers(type.shape))
    first, extents = w.vector(corner), w.convert(w.sizes(type.shape), corner[0].dtype)
    strides = w.convert(w.sizes([1] * len(corner)), corner[0].dtype)
    return w.op("real_dynamic_slice", [x, first, w.apply("add", first, extents), strides], type)


@spells("dynamic_update_slice")
def _dynamic_update_slice(w: Writer, type: TensorType, x: Ref, update: Ref, *starts: Ref, axes: Sequence[int]) -> Ref:
    return w.op("dynamic_update_slice", [x, update, *_corner(w, x, starts, axes)], type)


# Reductions


def _combiner(w: Writer, kind: str, dtype: DType) -> str:
    scalars = [TensorType(dtype, ())] * 2
    return w.region(scalars, lambda old, new: [new if kind == "set" else w.apply(_COMBINERS[kind], old, new)])


@spells("reduce")
def _reduce(w: Writer, type: TensorType, x: Ref, kind: Reduction, axes: Sequence[int]) -> Ref:
    start = w.full((), identity_of(kind, x.dtype), x.dtype)
    return w.op("reduce", [x, start], type, _combiner(w, kind, x.dtype), dimensions=integers(axes))


def _reduce_window(
    w: Writer, type: TensorType, x: Ref, kind: Reduction, window: Shape, strides: Sequence[int], padding: Padding
) -> Ref:
    start = w.full((), identity_of(kind, x.dtype), x.dtype)
    geometry = {"window_dimensions": integers(window), "window_strides": integers(strides), "padding": _pairs(padding)}
    return w.op("reduce_window", [x, start], type, _combiner(w, kind, x.dtype), **geometry)


@spells("cumulative")
def _cumulative(w: Writer, type: TensorType, x: Ref, kind: Reduction, axis: int) -> Ref:
    """XLA recognises this window as a scan, and takes linear time."""
    window = tuple(dim if at == axis else 1 for at, dim in enumerate(x.shape))
    return _reduce_window(w, type, x, kind, window, [1] * len(window), tuple((size - 1, 0) for size in window))


@spells("max_pool")
def _max_pool(w: Writer, type: TensorType, x: Ref, window: Shape, strides: Sequence[int], padding: Padding) -> Ref:
    return _reduce_window(w, type, x, "max", (1, *window, 1), [1, *strides, 1], ((0, 0), *padding, (0, 0)))


@spells("argsort")
def _argsort(w: Writer, type: TensorType, x: Ref) -> Ref:
    def comes_first(a: Ref, b: Ref, *_: Ref) -> list[Ref]:
        less = w.compare("LT", a, b)
        if a.dtype.is_float:
            less = w.apply("or", less, w.apply("and", w.compare("EQ", a, a), w.compare("NE", b, b)))
        return [less]

    axis, scalars = len(x.shape) - 1, [TensorType(dtype, ()) for dtype in (x.dtype, x.dtype, I32, I32)]
    operands, comparator = [x, w.iota(x.shape, axis)], w.region(scalars, comes_first)
    attrs = {"dimension": f"{axis} : i64", "is_stable": "true"}
    return w.op_with_results("sort", operands, [x.type, type], comparator, **attrs)[1]


@spells("largest")
def _largest(w: Writer, type: TensorType, x: Ref, k: int) -> Ref:
    return w.op_with_results("chlo.top_k", [x], [TensorType(F32, type.shape), type], k=f"{k} : i64")[1]


# Products


@spells("integer_matmul")
@spells("matmul")
def _matmul(w: Writer, type: TensorType, x: Ref, y: Ref, transpose_x: bool, transpose_y: bool) -> Ref:
    batch = list(range(len(y.shape) - 2))
    x_axis, y_axis = contracted_axes(len(x.shape), len(y.shape), transpose_x, transpose_y)
    numbers = _fields(
        "dot",
        lhs_batching_dimensions=batch,
        rhs_batching_dimensions=batch,
        lhs_contracting_dimensions=[x_axis],
        rhs_contracting_dimensions=[y_axis],
    )
    return w.op("dot_general", [x, y], type, dot_dimension_numbers=numbers, precision_config=_FULL_PRECISION)


@spells("integer_conv")
@spells("conv")
def _conv(
    w: Writer,
    type: TensorType,
    x: Ref,
    kernel: Ref,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> Ref:
    spatial = ", ".join(map(str, range(len(strides))))
    attrs = {
        "window_strides": integers(strides),
        "rhs_dilation": integers(dilations),
        "dimension_numbers": f"#stablehlo.conv<[b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f]>",
        "feature_group_count": f"{groups} : i64",
        "batch_group_count": "1 : i64",
        "precision_config": _FULL_PRECISION,
    }
    edges = [edge for pair in padding for edge in pair]
    if is_static(*edges):
        return w.op("convolution", [x, kernel], type, padding=_pairs(padding), **attrs)
    return w.op("dynamic_conv", [x, kernel, w.reshape(w.sizes(edges), (len(padding), 2))], type, **attrs)


def _pairs(padding: Padding) -> str:
    return f"dense<{[list(pair) for pair in padding]}> : tensor<{len(padding)}x2xi64>"


def _fields(name: str, **fields: list[int] | int) -> str:
    return f"#stablehlo.{name}<{', '.join(f'{key} = {value}' for key, value in fields.items() if value != [])}>"
