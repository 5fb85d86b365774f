"""The table of lowerings from TensorFlow ops to core."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar, get_type_hints

from tfkiln.core import Builder, Compound, Lowered, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.extensions import note_extension
from tfkiln.ir import DType, Op, TensorType
from tfkiln.ir.dtypes import plain_dtype
from tfkiln.rewrite.rebuild import bind_open_sizes
from tfkiln.tf import lowerings, vocabulary

_F = TypeVar("_F", bound=Callable[..., Any])
_MORE_THAN_TENSORS = (Lowered, list[Lowered], Any, list[Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    keywords: tuple[str, ...]

    def __call__(self, b: Builder, op: Op, operands: Sequence[Lowered]) -> list[Lowered]:
        attrs = vocabulary.attributes(op) | {"op": op} if self.keywords else {}
        keywords = {name: plain(attrs[name]) for name in self.keywords if name in attrs}
        results = self.function(b, *(operands[group] for group in vocabulary.operand_groups(op)), **keywords)
        return [results] if isinstance(results, Tensor | Compound) else list(results or ())

    @property
    def is_built_in(self) -> bool:
        return str(self.function.__module__).startswith("tfkiln.")

    @cached_property
    def takes_lists(self) -> bool:
        hints = get_type_hints(self.function)
        return any(hint in _MORE_THAN_TENSORS for name, hint in hints.items() if name != "return")


_LOWERINGS: dict[str, Lowering] = {}


def lowers(*kinds: str) -> Callable[[_F], _F]:
    """Register how these op types become core.

    The function takes a builder, then the op's inputs (a list for a variadic one), then, as keyword-only parameters,
    the attributes that it wants, or `op` for the op itself. It gives the results.
    """

    def register(function: _F) -> _F:
        lowering = Lowering(function, keywords_of(function))
        if not lowering.is_built_in:
            note_extension(function)
        for kind in kinds:
            # The built-in modules are imported late, and must not displace what a user has registered by then.
            if not lowering.is_built_in or kind not in _LOWERINGS or _LOWERINGS[kind].is_built_in:
                _LOWERINGS[kind] = lowering
        return function

    return register


def keywords_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of its keyword-only parameters."""
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]


def lowers_lists(kind: str) -> Callable[[_F], _F]:
    """As `lowers`, for an op on tensors that is given a list as an operand."""
    return lowers(f"_OfLists{kind}")


def lowering_of(kind: str, operands: Sequence[Lowered]) -> Lowering | None:
    lowering = all_lowerings().get(kind)
    if all(isinstance(operand, Tensor) for operand in operands) or (lowering and lowering.takes_lists):
        return lowering
    return all_lowerings().get(f"_OfLists{kind}")


@cache
def all_lowerings() -> dict[str, Lowering]:
    for module in pkgutil.walk_packages(lowerings.__path__, f"{lowerings.__name__}."):
        importlib.import_module(module.name)
    return _LOWERINGS


def plain(attribute: Any) -> Any:
    return plain_dtype(attribute) if isinstance(attribute, DType) else attribute


def keep(b: Builder, op: Op, operands: Iterable[Lowered], types: Iterable[TensorType]) -> list[Tensor]:
    """Leave `op` to the host. It binds a symbol for each `OPEN` size in `types`."""
    tensors = []
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise UnsupportedError(
                f"{op.kind} cannot take a list here.",
                "Stack the list first, or give the model's inputs a rank with --shape.",
            )
        tensors.append(operand)
    types, binds = bind_open_sizes(b.function, (TensorType(plain(type.dtype), type.dims) for type in types))
    return b.insert(op.name, tensors, types, vocabulary.attributes(op), binds=binds)
