"""Complex arithmetic, from real and imaginary parts."""

from collections.abc import Callable
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor, imag, make_complex, real
from tfkiln.ir import Op
from tfkiln.ir.dtypes import C64
from tfkiln.rewrite.rules import Rules

rules = Rules()


@rules.on("real", "imag")
def take_part(b: Builder, op: Op) -> Tensor | None:
    """real(complex(x, y)) -> x"""
    whole = op.operands[0].producer("core.complex")
    return None if whole is None else core.broadcast_to(b.operands(whole)[op.kind == "imag"], op.result.type.shape)


def _on_complex(*kinds: str) -> Callable[[Callable[..., Tensor | None]], None]:
    """The function takes a way to do the op on other operands, then the op's operands."""

    def register(function: Callable[..., Tensor | None]) -> None:
        @rules.on(*kinds)
        def decompose(b: Builder, op: Op) -> Tensor | None:
            is_linear = op.attrs.get("kind", "sum") == "sum" and op.attrs.get("combine", "add") == "add"
            if op.operands[0].type.dtype != C64 or not is_linear:
                return None
            return function(lambda *operands: b.emit(op.kind, *operands, **op.attrs), *b.operands(op))

    return register


@_on_complex("add", "sub", "neg", "reduce", "cumulative", "scatter", "mean")
def _linear(same: Any, *operands: Tensor) -> Tensor:
    return make_complex(*(same(*(part(x) if x.dtype == C64 else x for x in operands)) for part in (real, imag)))


@_on_complex("mul", "matmul", "conv")
def _bilinear(times: Any, x: Tensor, y: Tensor) -> Tensor:
    return make_complex(
        times(real(x), real(y)) - times(imag(x), imag(y)), times(real(x), imag(y)) + times(imag(x), real(y))
    )


@_on_complex("div")
def _divide(_: Any, x: Tensor, y: Tensor) -> Tensor:
    size = abs(y)  # Its square could overflow.
    return _scaled_down(x * core.conj(_scaled_down(y, size)), size)


def _scaled_down(z: Tensor, divisor: Tensor) -> Tensor:
    return make_complex(real(z) / divisor, imag(z) / divisor)


@_on_complex("sign")
def _sign(_: Any, z: Tensor) -> Tensor:
    return _scaled_down(z, core.select(core.equal(abs(z), 0), 1, abs(z)))


@_on_complex("equal")
def _equal(_: Any, x: Tensor, y: Tensor) -> Tensor:
    return core.equal(real(x), real(y)) & core.equal(imag(x), imag(y))


@_on_complex("not_equal")
def _not_equal(_: Any, x: Tensor, y: Tensor) -> Tensor:
    return ~core.equal(x, y)


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return make_complex(size * core.cos(angle), size * core.sin(angle))


@_on_complex("exp")
def _exp(_: Any, z: Tensor) -> Tensor:
    return _polar(core.exp(real(z)), imag(z))


@_on_complex("log")
def _log(_: Any, z: Tensor) -> Tensor:
    return make_complex(core.log(abs(z)), core.atan2(imag(z), real(z)))


@_on_complex("sqrt")
def _sqrt(_: Any, z: Tensor) -> Tensor:
    return _polar(core.sqrt(abs(z)), core.atan2(imag(z), real(z)) / 2)
