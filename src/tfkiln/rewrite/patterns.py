"""Patterns that describe a tree of ops, from its result back to its operands.

    x, alpha = var("x"), number("alpha")
    leaky_relu = node("select", x > 0, x, x * alpha)

Operators stand for the core ops that they build on tensors, and a Python number stands for a constant whose elements
all have that value. A commutative op matches with its operands in either order. A name that is used twice must capture
the same thing in both places. `Rules.match` makes a rewrite of a pattern, and `Pattern.match` tries one on a value.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tfkiln.core.tensor import splat_of
from tfkiln.ir import Op, Value

_COMMUTATIVE = {f"core.{kind}" for kind in ("add", "mul", "max", "min", "and", "or", "xor", "equal", "not_equal")}


def op_name(kind: str) -> str:
    """A kind without a vocabulary is a core op."""
    return kind if "." in kind else f"core.{kind}"


@dataclass(frozen=True)
class Match:
    """What a pattern captured, by name, and the ops that its nodes stand for, the root first."""

    captures: Mapping[str, Any] = field(default_factory=dict)
    ops: tuple[Op, ...] = ()

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]

    @property
    def is_exclusive(self) -> bool:
        """Whether only the root is used outside the match, so that replacing it removes all of the ops."""
        return all(user in self.ops for op in self.ops[1:] for result in op.results for user in result.users)

    def capturing(self, name: str, found: Any) -> Iterator[Match]:
        """This match with one more capture, unless the name has already captured something else."""
        if name not in self.captures:
            yield Match({**self.captures, name: found}, self.ops)
        elif self.captures[name] is found or self.captures[name] == found:
            yield self


class Pattern(ABC):
    @abstractmethod
    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        """Each way in which `value` fits this pattern and agrees with what `match` has captured."""

    def roots(self) -> set[str]:
        """The names of the ops whose result it can match."""
        raise TypeError("the root of a rewrite must be an op")

    def matches(self, value: Value) -> Iterator[Match]:
        return self.extend(Match(), value)

    def match(self, value: Value) -> Match | None:
        return next(self.matches(value), None)

    def named(self, name: str) -> Pattern:
        """The same pattern, which also captures the value that it matches."""
        return _Named(self, name)

    def __add__(self, other: Operand) -> Pattern:
        return node("add", self, other)

    def __sub__(self, other: Operand) -> Pattern:
        return node("sub", self, other)

    def __mul__(self, other: Operand) -> Pattern:
        return node("mul", self, other)

    def __truediv__(self, other: Operand) -> Pattern:
        return node("div", self, other)

    def __and__(self, other: Operand) -> Pattern:
        return node("and", self, other)

    def __lt__(self, other: Operand) -> Pattern:
        return node("less", self, other)

    def __le__(self, other: Operand) -> Pattern:
        return node("less_equal", self, other)

    def __gt__(self, other: Operand) -> Pattern:
        return node("less", other, self)

    def __ge__(self, other: Operand) -> Pattern:
        return node("less_equal", other, self)

    def __neg__(self) -> Pattern:
        return node("neg", self)


Operand: TypeAlias = Pattern | float


def var(name: str) -> Pattern:
    """Captures any value or, where it stands for an attribute, that attribute."""
    return _Variable(name)


def constant(name: str) -> Pattern:
    """Captures a value that is a constant."""
    return _Constant(name)


def number(name: str) -> Pattern:
    """Captures, as a Python number, the one value that all the elements of a constant have."""
    return _Number(name)


def node(kind: str, /, *operands: Operand, **attrs: Any) -> Pattern:
    """The only result of an op. Its operands, if none is given, and the attributes left out may be anything."""
    patterns = [operand if isinstance(operand, Pattern) else _Literal(operand) for operand in operands]
    return _Node(op_name(kind), patterns, attrs)


def one_of(*alternatives: Pattern) -> Pattern:
    """They are tried in order."""
    return _OneOf(alternatives)


@dataclass(frozen=True, eq=False)
class _Variable(Pattern):
    name: str

    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        return match.capturing(self.name, value)


@dataclass(frozen=True, eq=False)
class _Constant(Pattern):
    name: str

    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        if value.constant is not None:
            yield from match.capturing(self.name, value)


@dataclass(frozen=True, eq=False)
class _Number(Pattern):
    name: str

    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        if value.type.dtype.is_numeric and (found := splat_of(value)) is not None:
            yield from match.capturing(self.name, found.item())


@dataclass(frozen=True, eq=False)
class _Literal(Pattern):
    number: float

    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        dtype = value.type.dtype
        wanted = dtype.numpy.type(self.number) if dtype.is_float else self.number
        if (found := splat_of(value)) is not None and found == wanted:
            yield match


@dataclass(frozen=True, eq=False)
class _Named(Pattern):
    pattern: Pattern
    name: str

    def roots(self) -> set[str]:
        return self.pattern.roots()

    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        for captured in match.capturing(self.name, value):
            yield from self.pattern.extend(captured, value)


@dataclass(frozen=True, eq=False)
class _OneOf(Pattern):
    alternatives: Sequence[Pattern]

    def roots(self) -> set[str]:
        return {name for alternative in self.alternatives for name in alternative.roots()}

    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        for alternative in self.alternatives:
            yield from alternative.extend(match, value)


@dataclass(frozen=True, eq=False)
class _Node(Pattern):
    name: str
    operands: Sequence[Pattern]
    attrs: Mapping[str, Any]

    def roots(self) -> set[str]:
        return {self.name}

    def extend(self, match: Match, value: Value) -> Iterator[Match]:
        op = value.producer(self.name)
        if op is None or len(op.results) != 1 or len(self.operands) not in (0, len(op.operands)):
            return
        found = self._with_attributes(Match(match.captures, (*match.ops, op)), op)
        if found is None:
            return
        yield from _extend_by_all(found, self.operands, op.operands)
        if self.operands and self.name in _COMMUTATIVE:
            yield from _extend_by_all(found, self.operands, op.operands[::-1])

    def _with_attributes(self, match: Match, op: Op) -> Match | None:
        for name, wanted in self.attrs.items():
            if isinstance(wanted, _Variable):
                if (captured := next(match.capturing(wanted.name, op.attrs[name]), None)) is None:
                    return None
                match = captured
            elif op.attrs[name] != wanted:
                return None
        return match


def _extend_by_all(match: Match, patterns: Sequence[Pattern], values: Sequence[Value]) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for first in patterns[0].extend(match, values[0]):
        yield from _extend_by_all(first, patterns[1:], values[1:])
