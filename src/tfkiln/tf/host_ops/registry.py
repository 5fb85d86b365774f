"""The table of host ops, and the helpers with which their shape rules are written."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Dim, Op, Shape
from tfkiln.ir.dims import symbol
from tfkiln.tf import host_ops, vocabulary
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.lowering import keywords_of

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class HostOp:
    function: Callable[..., Any]
    shapes: Callable[..., Any] | None

    @property
    def needs_host(self) -> bool:
        return "host" in keywords_of(self.function)

    def result_shapes(self, op: Op, operands: Sequence[Tensor]) -> list[Any]:
        assert self.shapes is not None
        shapes = _bind(self.shapes, op, None)(*operands)
        return shapes if isinstance(shapes, list) else [shapes] * len(op.results)

    def kernel(self, op: Op, host: Environment | None) -> Callable[..., list[Array]]:
        """From the operands to the results, with all that depends on `op` alone worked out now."""
        function, dtypes = _bind(self.function, op, host), [result.type.dtype.numpy for result in op.results]
        gives_one = vocabulary.result_groups(op) == [0]

        def run(*operands: Array) -> list[Array]:
            try:
                results = function(*operands)
                if gives_one:
                    return [np.asarray(results, dtypes[0], "C")]
                return [np.asarray(result, dtype, "C") for result, dtype in zip(results or (), dtypes, strict=True)]
            except InvalidError as error:
                raise type(error)(f"{op.location}: {error}") from None
            except (ValueError, IndexError, OverflowError) as error:  # NumPy checks shapes for us.
                raise InvalidError(f"{op.location}: {error}") from None

        return run


_HOST_OPS: dict[str, HostOp] = {}


def host_op(*kinds: str, shapes: Callable[..., Any] | None) -> Callable[[_F], _F]:
    """Register a kernel. It writes to no operand, and its results are cast to the op's dtypes.

    It takes the op's inputs (a tuple for a variadic one), then, as keyword-only parameters, the attributes that it
    wants (strings as bytes), `op`, or `host`. `shapes` is called in the same way on tensors, and gives a list with a
    shape for each result, or one shape for them all. None is an unknown rank. An op that has a lowering
    of its own needs no `shapes`.
    """

    def register(function: _F) -> _F:
        _HOST_OPS.update(dict.fromkeys(kinds, HostOp(function, shapes)))
        return function

    return register


@cache
def all_host_ops() -> dict[str, HostOp]:
    for module in pkgutil.iter_modules(host_ops.__path__, f"{host_ops.__name__}."):
        importlib.import_module(module.name)
    return _HOST_OPS


def _bind(function: Callable[..., Any], op: Op, host: Environment | None) -> Callable[..., Any]:
    attrs = vocabulary.attributes(op) | {"op": op, "host": host}
    bound = partial(function, **{name: _as_bytes(attrs[name]) for name in keywords_of(function) if name in attrs})
    groups = vocabulary.operand_groups(op)
    if all(isinstance(group, int) for group in groups):
        return bound
    return lambda *operands: bound(*[operands[group] for group in groups])


def _as_bytes(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(_as_bytes, attribute))
    return attribute.encode(errors="surrogateescape") if isinstance(attribute, str) else attribute


# Shape rules. Each `OPEN` in them is a size of its own.


def shared(name: object = "") -> Dim:
    """A size that is known only at run time. Every use of this name within one rule means the same size."""
    return symbol(f"?{name}?")


@dataclass(frozen=True)
class ShapeVector:
    """A result that is itself a shape. The sizes that are not `OPEN` stay known to the ops that use it."""

    sizes: Shape


def sparse(sizes: Shape, name: object = "") -> list[Any]:
    """The indices, the values and the dense shape of a sparse tensor."""
    return [(shared(name), len(sizes)), (shared(name),), ShapeVector(sizes)]


def scalar(*_: Any) -> Shape:
    return ()


def like_first(x: Tensor, *_: Any) -> Shape:
    return x.shape


def declared(*_: Any, output_shapes: Sequence[Any]) -> list[Shape | None]:
    return [shape.dims for shape in output_shapes]
