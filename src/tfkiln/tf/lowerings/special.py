"""Special functions. Each is worked out in double precision, so that one formula serves every float type."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.ir.dtypes import F64, I32
from tfkiln.tf.lowerings.operands import lowers_to

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B(2), B(4)..., which the asymptotic series below are made of."""
_SHIFT = 12
"""How far an argument is moved up, by a recurrence, before such a series is exact enough."""
_MOST_TERMS = 2000
_CONVERGED = 1e-15
_TINY = 1e-300


def _in_double_precision(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowered(*inputs: Tensor) -> Tensor:
        inputs[0].builder.require_broadcastable(inputs[0].shape, inputs[-1].shape)
        shape = core.broadcast_shapes(*(x.shape for x in inputs))
        return function(*(core.broadcast_to(x.astype(F64), shape) for x in inputs)).astype(inputs[0].dtype)

    return lowered


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & core.equal(x, core.floor(x))


def _shifted(x: Tensor) -> Tensor:
    """x, x + 1... along a new last axis."""
    return x[..., None] + np.arange(_SHIFT, dtype=np.float64)


def _series(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A series in powers of 1 / x^2, with the lowest power's coefficient first."""
    return core.horner(1 / (x * x), coefficients[::-1])


def _log_gamma(x: Tensor) -> Tensor:
    """Stirling's series, and the reflection formula for what is negative."""
    y = core.select(x < 0, 1 - x, x)
    z, terms = y + _SHIFT, [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    # The factors that shift y up to z. Each is over z, so their product cannot overflow, and `lift` stops underflow.
    inverse, lift = 1 / z, 2.0**40
    shifts = reduce(Tensor.__mul__, ((y + k) * inverse for k in range(1, _SHIFT)), y * (inverse * lift))
    stirling = (y - 0.5) * core.log(z) - z + math.log(lift * math.sqrt(2 * math.pi)) + _series(z, terms) * inverse
    value = stirling - core.log(shifts)
    reflected = core.log(math.pi / abs(core.sin(math.pi * (x - core.round_even(x))))) - value
    return core.select(core.equal(abs(x), math.inf), math.inf, core.select(x < 0, reflected, value))


def _digamma(x: Tensor) -> Tensor:
    y = core.select(x < 0, 1 - x, x)
    z, terms = y + _SHIFT, [0, *(number / (2 * k) for k, number in enumerate(_BERNOULLI, 1))]
    value = core.log(z) - 0.5 / z - _series(z, terms) - core.reduce(1 / _shifted(y), "sum", [-1])
    angle = math.pi * (x - core.round_even(x))
    value = core.select(x < 0, value - math.pi * core.cos(angle) / core.sin(angle), value)
    return core.select(_is_pole(x), math.nan, value)


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's zeta function, by the Euler-Maclaurin formula."""
    z = q + _SHIFT
    tail, factor = z / (s - 1) + 0.5, s / z
    for k, number in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (number / math.factorial(2 * k))
        factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
    rest = core.select(core.equal(z**-s, 0), 0, z**-s * tail)
    value = core.reduce(_shifted(q) ** -s[..., None], "sum", [-1]) + rest
    is_undefined = (s < 1) | ((q <= 0) & core.not_equal(s, core.floor(s))) | (_is_pole(q) & core.not_equal(s % 2, 0))
    return core.select(core.equal(s, 1), math.inf, core.select(is_undefined, math.nan, value))


def _polygamma(n: Tensor, x: Tensor) -> Tensor:
    higher = (n % 2 * 2 - 1) * core.exp(_log_gamma(n + 1)) * _zeta(n + 1, x)
    value = core.select(core.equal(n, 0), _digamma(x), higher)
    return core.select((n < 0) | core.not_equal(n, core.floor(n)), math.nan, value)


def _continued_fraction(first: Tensor, term: Callable[[Tensor], tuple[Tensor, Tensor]], counts: Tensor) -> Tensor:
    """first + a1 / (b1 + a2 / (b2 + ...)) by Lentz's method, until it has settled wherever `counts` is true."""
    b = first.builder

    def nonzero(x: Tensor) -> Tensor:
        return core.select(abs(x) < _TINY, _TINY, x)

    def refine(n: Tensor, _: Tensor, value: Tensor, upper: Tensor, lower: Tensor) -> list[Tensor]:
        numerator, denominator = term(n.astype(F64))
        upper, lower = nonzero(denominator + numerator / upper), 1 / nonzero(denominator + numerator * lower)
        moving = core.reduce(counts & (abs(upper * lower - 1) > _CONVERGED), "any")
        return [n + 1, moving & (n < _MOST_TERMS), value * upper * lower, upper, lower]

    initial = [b.constant(1, I32), b.constant(True), nonzero(first), nonzero(first), b.zeros(first.shape, F64)]
    value: Tensor = core.while_loop(b, lambda _, moving, *__: moving, refine, initial)[2]
    return value


def _incomplete_gamma(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    """The regularised function. Each tail has a continued fraction that converges fast on its own side of the mean."""
    is_lower = x < a + 1

    def term(n: Tensor) -> tuple[Tensor, Tensor]:
        for_lower = core.select(core.equal(n % 2, 0), n / 2, (1 - n) / 2 - a) * x
        return core.select(is_lower, for_lower, n * (a - n)), core.select(is_lower, a + n, x + 1 - a + 2 * n)

    is_valid = (a > 0) & (x >= 0)
    fraction = _continued_fraction(core.select(is_lower, a, x + 1 - a), term, is_valid)
    # At 0 the tail is spelt with no logarithm, so that it has its gradient there too.
    density = core.exp(a * core.log(core.select(x > 0, x, 1)) - x - _log_gamma(a))
    tail = core.select(x > 0, core.select(x < math.inf, density / fraction, 0), core.select(core.equal(a, 1), x, 0))
    tail = core.select(a < math.inf, tail, 0)
    value = core.select(is_valid, core.select(~is_lower if upper else is_lower, tail, 1 - tail), math.nan)
    return value if upper else core.select(~is_valid & core.equal(x, 0), 0, value)


def _gamma_draw_slope(alpha: Tensor, draw: Tensor) -> Tensor:
    """The derivative of a draw with respect to its shape parameter, at a fixed quantile.

    The derivative of the smaller tail is a central difference.
    """
    step, is_low = 1e-5 * core.minimum(alpha, core.sqrt(alpha)), draw < alpha + 1
    above, below = (
        core.select(is_low, _incomplete_gamma(a, draw, upper=False), -_incomplete_gamma(a, draw, upper=True))
        for a in (alpha + step, alpha - step)
    )
    density = core.exp((alpha - 1) * core.log(draw) - draw - _log_gamma(alpha))
    return core.select(core.equal(draw, 0), 0, (below - above) / (2 * step * density))


def _incomplete_beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    is_valid, is_direct = (a > 0) & (b > 0) & (x >= 0) & (x <= 1), x < (a + 1) / (a + b + 2)
    a, b, x = core.select(is_direct, a, b), core.select(is_direct, b, a), core.select(is_direct, x, 1 - x)
    ones = x.builder.full(x.shape, 1, F64)

    def term(n: Tensor) -> tuple[Tensor, Tensor]:
        m = core.floor(n / 2)
        factor = core.select(core.equal(n % 2, 0), m * (b - m), -(a + m) * (a + b + m))
        return factor * x / ((a + n - 1) * (a + n)), ones

    logarithm = a * core.log(x) + b * core.log1p(-x) + _log_gamma(a + b) - _log_gamma(a) - _log_gamma(b)
    tail = core.exp(logarithm) / (a * _continued_fraction(ones, term, is_valid))
    return core.select(is_valid, core.select(is_direct, tail, 1 - tail), math.nan)


def _inverse_erfc(tail: Tensor) -> Tensor:
    """For a tail in [0, 1]: Newton's method on its logarithm, from the asymptote."""
    x = core.sqrt(-core.log(tail * (2 - tail)))
    for _ in range(4):
        reached = core.erfc(x)
        x = x + core.log(reached / tail) * reached * core.exp(x * x) * (math.sqrt(math.pi) / 2)
    return core.select(core.equal(tail, 0), math.inf, x)


def _inverse_erf(y: Tensor) -> Tensor:
    near_zero = math.sqrt(math.pi) / 2 * y * (1 + math.pi / 12 * y * y)
    return core.select(abs(y) < 1e-3, near_zero, core.sign(y) * _inverse_erfc(1 - abs(y)))


def _normal_quantile(p: Tensor) -> Tensor:
    return core.sign(p - 0.5) * math.sqrt(2) * _inverse_erfc(2 * core.minimum(p, 1 - p))


def _scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    """exp(-|x|) I(x): the power series up to 20, and Hankel's asymptotic one beyond."""
    size, asymptotic = abs(x), [1.0]
    for k in range(1, 16):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    near = core.horner(x * x / 4, powers[::-1]) * core.exp(-size)
    far = core.horner(1 / size, asymptotic[::-1]) * core.rsqrt(2 * math.pi * size)
    return core.select(size < 20, near * x / 2, far * core.sign(x)) if order else core.select(size < 20, near, far)


lowers_to(
    Lgamma=_in_double_precision(_log_gamma),
    Digamma=_in_double_precision(lambda x: core.select(core.equal(x, 0), -math.inf, _digamma(x))),
    Polygamma=_in_double_precision(_polygamma),
    Zeta=_in_double_precision(_zeta),
    Igamma=_in_double_precision(lambda a, x: _incomplete_gamma(a, x, upper=False)),
    Igammac=_in_double_precision(lambda a, x: _incomplete_gamma(a, x, upper=True)),
    RandomGammaGrad=_in_double_precision(_gamma_draw_slope),
    Betainc=_in_double_precision(_incomplete_beta),
    Erfinv=_in_double_precision(_inverse_erf),
    Ndtri=_in_double_precision(_normal_quantile),
    BesselI0e=_in_double_precision(lambda x: _scaled_bessel_i(0, x)),
    BesselI1e=_in_double_precision(lambda x: _scaled_bessel_i(1, x)),
    BesselI0=_in_double_precision(lambda x: _scaled_bessel_i(0, x) * core.exp(abs(x))),
    BesselI1=_in_double_precision(lambda x: _scaled_bessel_i(1, x) * core.exp(abs(x))),
)
