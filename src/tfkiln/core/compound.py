"""Values that are several tensors, such as lists. They exist only while a function is being built."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from typing import TypeAlias

from tfkiln.core.builder import Builder
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Shape
from tfkiln.ir.dtypes import VARIANT


class Compound(ABC):
    """An immutable value made of tensors, its leaves.

    A loop or a branch carries the leaves, once all the paths into it agree on the layout.
    """

    dtype = VARIANT

    @property
    def shape(self) -> Shape:
        """To TensorFlow a list is a scalar."""
        return ()

    @property
    @abstractmethod
    def layout(self) -> Hashable:
        """Everything about it except its leaves. Equal layouts have equally many leaves, of the same dtypes."""

    @abstractmethod
    def leaves(self) -> list[Tensor]: ...

    @abstractmethod
    def with_leaves(self, leaves: Iterator[Tensor]) -> Compound:
        """A value of the same layout, whose leaves are the next tensors of `leaves`."""

    @abstractmethod
    def widen(self, b: Builder, other: Lowered, unbound: Set[str]) -> Lowered:
        """This value in the simplest layout that could also hold `other`, which may be the layout that it has.

        `other` is from another block: only its layout and types may be used, and none of the symbols in `unbound`.
        """


Lowered: TypeAlias = Tensor | Compound


def leaves_of(values: Iterable[Lowered]) -> list[Tensor]:
    return [leaf for value in values for leaf in ([value] if isinstance(value, Tensor) else value.leaves())]


def with_leaves(values: Sequence[Lowered], leaves: Iterable[Tensor]) -> list[Lowered]:
    supply = iter(leaves)
    return [next(supply) if isinstance(value, Tensor) else value.with_leaves(supply) for value in values]


def layouts_of(values: Iterable[Lowered]) -> list[Hashable]:
    return [None if isinstance(value, Tensor) else value.layout for value in values]


def widen_all(b: Builder, values: Sequence[Lowered], others: Sequence[Lowered], unbound: Set[str]) -> list[Lowered]:
    pairs = zip(values, others, strict=True)
    return [value if isinstance(value, Tensor) else value.widen(b, other, unbound) for value, other in pairs]
