"""Roots, exponentials, and the trigonometric and hyperbolic functions."""

import math
from collections.abc import Callable

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.tf.lowerings.numbers import zero_where
from tfkiln.tf.lowerings.operands import in_single_precision, lowers_to

_LOG_2 = math.log(2)
_SQUARE_SWAMPS_ONE = 1e9


def _on_either(real: Callable[[Tensor], Tensor], complex: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return in_single_precision(lambda x: complex(x) if x.dtype.is_complex else real(x))


def _half_exp(x: Tensor) -> Tensor:
    """exp(x) / 2, which is finite a little longer than exp(x) is."""
    root = core.exp(x * 0.5)
    return root * 0.5 * root


def _cosh(x: Tensor) -> Tensor:
    return _half_exp(x) + _half_exp(-x)


def _sinh(x: Tensor) -> Tensor:
    near_zero = (core.expm1(x) - core.expm1(-x)) * 0.5
    return core.select(abs(x) < 1, near_zero, _half_exp(x) - _half_exp(-x))


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    moderate = core.log1p(size + size * size / (1 + core.sqrt(1 + size * size)))
    return core.sign(x) * core.select(size < _SQUARE_SWAMPS_ONE, moderate, core.log(size) + _LOG_2)


def _acosh(x: Tensor) -> Tensor:
    moderate = core.log1p(x - 1 + core.sqrt(x - 1) * core.sqrt(x + 1))
    return core.select(x < _SQUARE_SWAMPS_ONE, moderate, core.log(x) + _LOG_2)


def _atanh(x: Tensor) -> Tensor:
    return (core.log1p(x) - core.log1p(-x)) * 0.5


def _other_leg(x: Tensor) -> Tensor:
    return core.sqrt((1 - x) * (1 + x))


def _tan(x: Tensor) -> Tensor:
    return core.tanh(x * 1j) * -1j if x.dtype.is_complex else core.sin(x) / core.cos(x)


def _complex_asinh(z: Tensor) -> Tensor:
    """Worked out in the first quadrant, where nothing cancels. The sign of a zero picks the side of a branch cut."""
    is_left, is_below = ((part < 0) | (1 / part < 0) for part in (core.real(z), core.imag(z)))

    def mirrored(w: Tensor) -> Tensor:
        x, y = core.real(w), core.imag(w)
        return core.make_complex(core.select(is_left, -x, x), core.select(is_below, -y, y))

    w = mirrored(z)
    is_moderate = abs(w) < _SQUARE_SWAMPS_ONE
    return mirrored(core.select(is_moderate, core.log1p(w + w * w / (1 + core.sqrt(w * w + 1))), core.log(w) + _LOG_2))


def _complex_asin(z: Tensor) -> Tensor:
    def swapped(w: Tensor) -> Tensor:
        return core.make_complex(core.imag(w), core.real(w))

    return swapped(_complex_asinh(swapped(z)))


def _keeping_zeros(formula: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Wraps a gradient op's formula, so that a zero gradient gives zero even where the derivative is infinite."""
    return lambda y, gradient: zero_where(core.equal(gradient, 0), formula(core.conj(y), gradient))


lowers_to(
    Sqrt=core.sqrt,
    Rsqrt=core.rsqrt,
    Exp=core.exp,
    Expm1=core.expm1,
    Log=core.log,
    Log1p=core.log1p,
    Xlogy=lambda x, y: zero_where(core.equal(x, 0), x * core.log(y)),
    Xlog1py=lambda x, y: zero_where(core.equal(x, 0), x * core.log1p(y)),
    Erf=core.erf,
    Erfc=core.erfc,
    Sin=core.sin,
    Cos=core.cos,
    Tan=in_single_precision(_tan),
    Asin=_on_either(lambda x: core.atan2(x, _other_leg(x)), _complex_asin),
    Acos=_on_either(lambda x: core.atan2(_other_leg(x), x), lambda z: math.pi / 2 - _complex_asin(z)),
    Atan=_on_either(lambda x: core.atan2(x, 1), lambda z: _atanh(z * 1j) * -1j),
    Atan2=core.atan2,
    Sinh=in_single_precision(_sinh),
    Cosh=in_single_precision(_cosh),
    Asinh=_on_either(_asinh, _complex_asinh),
    Acosh=_on_either(_acosh, lambda z: core.log(z + core.sqrt(z + 1) * core.sqrt(z - 1))),
    Atanh=in_single_precision(_atanh),
    SqrtGrad=_keeping_zeros(lambda y, gradient: gradient * 0.5 / y),
    RsqrtGrad=_keeping_zeros(lambda y, gradient: gradient * -0.5 * (y * y * y)),
    ReciprocalGrad=_keeping_zeros(lambda y, gradient: -gradient * (y * y)),
    InvGrad=_keeping_zeros(lambda y, gradient: -gradient * (y * y)),
)
