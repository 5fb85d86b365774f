"""Gradients of elementwise ops and of reductions."""

import math
from collections.abc import Callable

from tfkiln import core
from tfkiln.autodiff.protocol import Gradients, Step, rule
from tfkiln.core import Tensor, conj, select
from tfkiln.core.fake_quant import nudged
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import I32

_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "sin": lambda x, y: core.cos(x),
    "cos": lambda x, y: -core.sin(x),
    "tanh": lambda x, y: 1 - y * y,
    "logistic": lambda x, y: y * (1 - y),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * core.exp(-x * x),
    "erfc": lambda x, y: -2 / math.sqrt(math.pi) * core.exp(-x * x),
}


def by_derivative(derivative: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Gradients]:
    """The rule of a function of one element, from its derivative in terms of its operand and its result."""
    return lambda s, x: [lambda: s.g * conj(derivative(x, s.y))]


for _kind, _derivative in _DERIVATIVES.items():
    rule(_kind)(by_derivative(_derivative))


@rule("sign", "floor", "ceil", "round", "floor_div", "stop_gradient")
def flat(s: Step, *_: Tensor) -> Gradients:
    return []


@rule("sqrt")
def square_root(s: Step, x: Tensor) -> Gradients:
    return [lambda: _unless_unused(s, s.g * 0.5 / conj(s.y))]


@rule("rsqrt")
def inverse_square_root(s: Step, x: Tensor) -> Gradients:
    return [lambda: _unless_unused(s, s.g * -0.5 * conj(s.y * s.y * s.y))]


def _unless_unused(s: Step, gradient: Tensor) -> Tensor:
    """Zero where `g` is, even if the slope is not finite: a row of zeros may be masked after its norm is taken."""
    return select(core.equal(s.g, 0), 0, gradient)


@rule("neg")
def negate(s: Step, x: Tensor) -> Gradients:
    return [lambda: -s.g]


@rule("abs")
def absolute(s: Step, x: Tensor) -> Gradients:
    if x.dtype.is_complex:
        return [lambda: x * select(s.y > 0, s.g / s.y, 0).astype(x.dtype)]
    return [lambda: s.g * core.sign(x)]


@rule("cast", "real")
def cast(s: Step, x: Tensor) -> Gradients:
    return [lambda: (s.g if x.dtype.is_complex else core.real(s.g)).astype(x.dtype)]


@rule("imag")
def imaginary_part(s: Step, x: Tensor) -> Gradients:
    return [lambda: s.g.astype(x.dtype) * 1j]


@rule("complex", broadcasts=True)
def make_complex(s: Step, *_: Tensor) -> Gradients:
    return [lambda: core.real(s.g), lambda: core.imag(s.g)]


@rule("add", "broadcast", broadcasts=True)
def add(s: Step, *_: Tensor) -> Gradients:
    return [s.g, s.g]


@rule("sub", broadcasts=True)
def subtract(s: Step, *_: Tensor) -> Gradients:
    return [s.g, lambda: -s.g]


@rule("mul", broadcasts=True)
def multiply(s: Step, x: Tensor, y: Tensor) -> Gradients:
    return [lambda: s.g * conj(y), lambda: s.g * conj(x)]


@rule("div", broadcasts=True)
def divide(s: Step, x: Tensor, y: Tensor) -> Gradients:
    share = _unless_unused(s, s.g / conj(y))
    return [share, lambda: _unless_unused(s, -share * conj(s.y))]


@rule("rem", "floor_mod", broadcasts=True)
def remainder(s: Step, x: Tensor, y: Tensor) -> Gradients:
    return [s.g, lambda: -s.g * core.round_even((x - s.y) / y)]


@rule("pow", broadcasts=True)
def power(s: Step, x: Tensor, y: Tensor) -> Gradients:
    def log_base() -> Tensor:
        return core.log(select(core.not_equal(x, 0) if x.dtype.is_complex else x > 0, x, 1))

    return [lambda: s.g * conj(y * x ** (y - 1)), lambda: s.g * conj(s.y * log_base())]


@rule("atan2", broadcasts=True)
def atan2(s: Step, y: Tensor, x: Tensor) -> Gradients:
    return [lambda: s.g * x / (x * x + y * y), lambda: -s.g * y / (x * x + y * y)]


@rule("max", broadcasts=True)
def maximum(s: Step, x: Tensor, y: Tensor) -> Gradients:
    """A tie goes to the first operand."""
    return _chosen(s, x >= y)


@rule("min", broadcasts=True)
def minimum(s: Step, x: Tensor, y: Tensor) -> Gradients:
    return _chosen(s, x <= y)


@rule("select", broadcasts=True)
def choose(s: Step, condition: Tensor, *_: Tensor) -> Gradients:
    return [None, *_chosen(s, condition)]


def _chosen(s: Step, is_first: Tensor) -> Gradients:
    return [lambda: select(is_first, s.g, 0), lambda: select(is_first, 0, s.g)]


@rule("fake_quant", broadcasts=True)
def straight_through(s: Step, x: Tensor, low: Tensor, high: Tensor) -> Gradients:
    """A range of [0, 0] has not been learnt yet, so it lets the whole gradient through."""
    is_set = core.not_equal(low, 0) | core.not_equal(high, 0)
    low, high, _ = nudged(low, high, s.attrs["bits"], s.attrs["narrow_range"])
    below, above = is_set & (x < low), is_set & (x > high)
    return [lambda: select(below | above, 0, s.g), lambda: select(below, s.g, 0), lambda: select(above, s.g, 0)]


@rule("softmax")
def softmax(s: Step, x: Tensor) -> Gradients:
    return [lambda: (s.g - core.reduce(s.g * s.y, "sum", [-1], keepdims=True)) * s.y]


@rule("log_softmax")
def log_softmax(s: Step, x: Tensor) -> Gradients:
    return [lambda: s.g - core.reduce(s.g, "sum", [-1], keepdims=True) * core.exp(s.y)]


@rule("reduce")
def reduce(s: Step, x: Tensor) -> Gradients:
    kind, axes = s.attrs["kind"], s.attrs["axes"]
    g, y = (core.reshape(t, [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]) for t in (s.g, s.y))

    def shared_by_extremes() -> Tensor:
        hits = core.equal(x, y).astype(x.dtype)
        return hits * (g / core.reduce(hits, "sum", axes, keepdims=True))

    if kind == "prod":
        return [lambda: g * conj(_product_of_others(x, axes))]
    return [(lambda: core.broadcast_to(g, x.shape)) if kind == "sum" else shared_by_extremes]


def _product_of_others(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For each element, the product of the others along `axes`. It does not divide, so zeros do no harm."""
    order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    moved = core.transpose(x, order)
    rows = core.reshape(moved, (product(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))

    def before(rows: Tensor) -> Tensor:
        return core.pad_along(core.cumulative(rows, "prod", 0), 0, 1, 0, 1)[: rows.shape[0]]

    others = before(rows) * core.reverse(before(core.reverse(rows, [0])), [0])
    return core.transpose(core.reshape(others, moved.shape), [order.index(axis) for axis in range(x.rank)])


@rule("cumulative")
def cumulative(s: Step, x: Tensor) -> Gradients:
    kind, axis = s.attrs["kind"], s.attrs["axis"]

    def sum_from_end(g: Tensor) -> Tensor:
        return core.reverse(core.cumulative(core.reverse(g, [axis]), "sum", axis), [axis])

    def of_product() -> Tensor:
        """Elements after the first zero get no gradient. That zero's is computed with a one in its place."""
        is_zero = core.equal(x, 0)
        is_first = is_zero & core.equal(core.cumulative(is_zero.astype(I32), "sum", axis), 1)
        without_first = core.cumulative(select(is_first, 1, x), "prod", axis)
        others = sum_from_end(s.g * conj(s.y)) / conj(select(is_zero, 1, x))
        return select(is_first, sum_from_end(s.g * conj(without_first)), others)

    def of_extreme() -> Tensor:
        """Each running extreme comes from the last position so far that holds it."""
        rows, running, g = (core.move_axis(t, axis, 0) for t in (x, s.y, s.g))
        places = core.reshape(x.builder.iota(x.size), rows.shape)
        sources = core.cumulative(select(core.equal(rows, running), places, 0), "max", 0)
        totals = core.scatter(x.builder.zeros([x.size], x.dtype), core.flatten(sources), core.flatten(g), "add")
        return core.move_axis(core.reshape(totals, rows.shape), 0, axis)

    if kind == "sum":
        return [lambda: sum_from_end(s.g)]
    return [of_product if kind == "prod" else of_extreme]
