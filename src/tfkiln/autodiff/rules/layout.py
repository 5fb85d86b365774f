"""Gradients of the ops that move elements."""

import itertools
from functools import partial

from tfkiln import core
from tfkiln.autodiff.adjoints import refitted
from tfkiln.autodiff.protocol import Gradients, Sparse, Step, rule
from tfkiln.core import Tensor, select
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Dim
from tfkiln.ir.dims import max_dim, product


@rule("reshape")
def reshape(s: Step, x: Tensor) -> Gradients:
    return [lambda: core.reshape(s.g, x.shape)]


@rule("transpose")
def transpose(s: Step, x: Tensor) -> Gradients:
    return [lambda: core.transpose(s.g, map(s.attrs["axes"].index, range(x.rank)))]


@rule("reverse")
def reverse(s: Step, x: Tensor) -> Gradients:
    return [lambda: core.reverse(s.g, s.attrs["axes"])]


@rule("slice")
def unslice(s: Step, x: Tensor) -> Gradients:
    def spread() -> Tensor:
        g, starts = s.g, s.attrs["starts"]
        for axis, stride in enumerate(s.attrs["strides"]):
            g = core.dilate(g, axis, stride) if stride > 1 else g
        spans = zip(starts, g.shape, x.shape, s.attrs["strides"], strict=True)
        # The zeros after a strided slice's last element may reach past the end.
        padding = [
            (at, max_dim(whole - at - size, 0) if step > 1 else whole - at - size) for at, size, whole, step in spans
        ]
        return core.pad(g, padding)[tuple(slice(whole) for whole in x.shape)]

    return [spread]


@rule("concat")
def split(s: Step, *parts: Tensor) -> Gradients:
    axis = s.attrs["axis"]
    sizes = [part.shape[axis] for part in parts]
    starts = itertools.accumulate(sizes, initial=0)
    return [partial(core.slice_along, s.g, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@rule("pad")
def unpad(s: Step, x: Tensor, value: Tensor) -> Gradients:
    inner = tuple(slice(low, low + size) for (low, _), size in zip(s.attrs["padding"], x.shape, strict=True))
    return [lambda: s.g[inner], lambda: core.reduce(s.g, "sum") - core.reduce(s.g[inner], "sum")]


@rule("grow")
def shrink(s: Step, x: Tensor, rows: Tensor) -> Gradients:
    return [lambda: refitted(s.g, x.shape)]


@rule("dynamic_update_slice")
def overwritten(s: Step, x: Tensor, update: Tensor, *starts: Tensor) -> Gradients:
    """The window is read before it is cleared, so that the clearing can be done in place."""
    axes = s.attrs["axes"]
    window = core.dynamic_slice(s.g, starts, [update.shape[axis] for axis in axes], axes)
    return [
        lambda: core.dynamic_update_slice(s.g, x.builder.zeros(update.shape, x.dtype), starts, axes),
        window,
    ]


@rule("scatter")
def scattered(s: Step, x: Tensor, indices: Tensor, updates: Tensor) -> Gradients:
    b, combine = x.builder, s.attrs["combine"]

    def picked(rows: Tensor, is_counted: Tensor) -> Tensor:
        is_counted = core.reshape(is_counted, is_counted.shape + (1,) * (x.rank - is_counted.rank))
        return select(is_counted, core.gather(rows, indices), 0)

    is_inside = (indices >= 0) & (indices < x.shape[0])
    if combine == "add":
        return [s.g, None, lambda: picked(s.g, is_inside)]
    if combine == "set":  # As in TensorFlow, where any of the updates to one place may win, each gets the gradient.
        return [
            lambda: core.scatter(s.g, indices, b.zeros(updates.shape, x.dtype)),
            None,
            lambda: picked(s.g, is_inside),
        ]
    if combine == "mul":
        return _multiplied(s, x, indices, updates, picked(b.full(x.shape, 1, x.dtype), is_inside))
    kept, hits = core.equal(x, s.y).astype(x.dtype), core.equal(updates, core.gather(s.y, indices)).astype(x.dtype)
    share = s.g / core.scatter(kept, indices, hits, "add")
    return [lambda: kept * share, None, lambda: hits * picked(share, is_inside)]


def _multiplied(s: Step, x: Tensor, indices: Tensor, updates: Tensor, inside: Tensor) -> Gradients:
    """A factor's derivative is the product of the other factors. Zeros are counted and left out of that product."""
    if x.dtype.is_complex:
        raise UnsupportedError("a scattered product of complex numbers has no gradient.", "Use tf.reduce_prod.")

    def parts(factors: Tensor) -> tuple[Tensor, Tensor]:
        is_zero = core.equal(factors, 0)
        return select(is_zero, 1, factors), is_zero.astype(x.dtype)

    (first, first_zeros), (later, later_zeros) = parts(x), parts(updates)
    total, zeros = (
        s.g * core.scatter(first, indices, later, "mul"),
        core.scatter(first_zeros, indices, later_zeros, "add"),
    )
    return [
        lambda: select(core.equal(zeros, first_zeros), total / first, 0),
        None,
        lambda: (
            inside
            * select(core.equal(core.gather(zeros, indices), later_zeros), core.gather(total, indices) / later, 0)
        ),
    ]


@rule("dynamic_slice")
def windowed(s: Step, x: Tensor, *starts: Tensor) -> Gradients:
    def add_to_window(total: Tensor) -> Tensor:
        window = core.dynamic_slice(total, starts, s.attrs["sizes"], s.attrs["axes"])
        return core.dynamic_update_slice(total, window + s.g, starts, s.attrs["axes"])

    return [Sparse(add_to_window)]


@rule("gather")
def gathered(s: Step, x: Tensor, indices: Tensor) -> Gradients:
    return [Sparse(partial(_add_to_rows, s, indices))]


def _add_to_rows(s: Step, indices: Tensor, total: Tensor) -> Tensor:
    """With the batch axes and the gathered axis made into one, a gather's gradient is a scatter."""
    axis, batch_dims, shape = s.attrs["axis"], s.attrs["batch_dims"], total.shape
    batches, between, after = (
        product(part) for part in (shape[:batch_dims], shape[batch_dims:axis], shape[axis + 1 :])
    )
    count = product(indices.shape[batch_dims:])
    rows = core.clamp(core.reshape(indices, (batches, count)), 0, shape[axis] - 1)
    rows = rows + total.builder.iota(batches, rows.dtype)[:, None] * shape[axis]

    def as_rows(x: Tensor, length: Dim) -> Tensor:
        moved = core.transpose(core.reshape(x, (batches, between, length, after)), (0, 2, 1, 3))
        return core.reshape(moved, (batches * length, between, after))

    added = core.scatter(as_rows(total, shape[axis]), core.flatten(rows), as_rows(s.g, count), "add")
    return core.reshape(
        core.transpose(core.reshape(added, (batches, shape[axis], between, after)), (0, 2, 1, 3)), shape
    )
