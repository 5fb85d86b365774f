"""The table of core ops. Each rule takes the op's operands by position and its attributes by keyword."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfkiln.ir import Array, Op, OpSpec, Role, TensorType
from tfkiln.ir.specs import register_spec


@dataclass(frozen=True)
class Definition:
    """A primitive, which every target implements, or a composite, which has an `expand` for the targets that do not.

    No op but `check` and `require` can fail: indices are clamped and division by zero gives a value. So a pure op is
    safe to run early, once the requirements on its sizes hold.
    """

    kind: str
    infer: Callable[..., TensorType | Sequence[TensorType]]
    """From operand types to result types. It may assert what the op's builder function has already checked."""
    evaluate: Callable[..., Any] | None = None
    """Computes the results from NumPy arrays, which it must not write to."""
    expand: Callable[..., Any] | None = None
    """Builds the results from simpler ops. It takes a builder, and then the operands as tensors."""
    on_dims: Callable[..., Any] | None = None
    """Computes the result from object arrays of symbolic dimensions, or gives None where it is not known."""
    moves_data: bool = False
    """It only rearranges elements, so `evaluate` works on any objects."""
    elementwise: bool = False
    """Operands broadcast as in NumPy. A symbolic size may turn out to be 1 and broadcast too."""
    data_dependent: bool = False
    """It binds one symbol, which `infer` is given as `fresh`."""
    pure: bool = True

    def run(self, operands: Sequence[Array], attrs: dict[str, Any], types: Sequence[TensorType]) -> list[Array]:
        assert self.evaluate is not None, f"core.{self.kind} must be expanded"
        with np.errstate(all="ignore"):
            results = self.evaluate(*operands, **attrs)
            if len(types) == 1:
                return [np.asarray(results, types[0].dtype.numpy)]
            return [np.asarray(result, type.dtype.numpy) for result, type in zip(results or (), types, strict=True)]


DEFINITIONS: dict[str, Definition] = {}


def define(kind: str, infer: Callable[..., Any], role: Role = Role.PLAIN, **rules: Any) -> None:
    definition = DEFINITIONS[f"core.{kind}"] = Definition(kind, infer, **rules)
    register_spec(f"core.{kind}", OpSpec(definition.pure, role))


def definition_of(op: Op) -> Definition | None:
    """None for control flow and for the ops of other vocabularies."""
    return DEFINITIONS.get(op.name)


def same_type(x: TensorType, *_: TensorType, **__: Any) -> TensorType:
    """The type rule of an op whose result is like its first operand."""
    return x
