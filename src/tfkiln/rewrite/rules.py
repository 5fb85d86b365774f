"""Applies local rewrites, indexed by their root op, until none matches."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from tfkiln.core import Builder, Tensor, conform
from tfkiln.errors import InvalidError
from tfkiln.ir import Block, Function, Op, Value
from tfkiln.rewrite.patterns import Pattern, one_of, op_name

Replacement: TypeAlias = Tensor | Sequence[Tensor] | None
Rule: TypeAlias = Callable[[Builder, Op], Replacement]
"""Checks first and builds only once it has matched. Gives what replaces the op's results, or None."""

_PatternRule = TypeVar("_PatternRule", bound=Callable[..., Replacement])

_MOST_SWEEPS = 12
_LONGEST_CHAIN = 1000
"""How often, beyond once for each op of its block, the result of a rewrite may be rewritten again."""


class Rules:
    """A rule is tried in the order of its registration. A root without a vocabulary is a core op."""

    def __init__(self, *others: "Rules") -> None:
        self.by_root: dict[str, list[Rule]] = {}
        for other in others:
            for root, rules in other.by_root.items():
                self.by_root.setdefault(root, []).extend(rules)

    def on(self, *roots: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for root in roots:
                self.by_root.setdefault(op_name(root), []).append(rule)
            return rule

        return register

    def match(self, *patterns: Pattern, exclusive: bool = False) -> Callable[[_PatternRule], _PatternRule]:
        """Register a rule for the ops that fit one of `patterns`.

        The rule takes a builder, the root op, and the captures by name, with values as tensors. If it gives None, the
        next way of matching is tried. An `exclusive` rule matches only where nothing else uses the ops under the root.
        """
        pattern = one_of(*patterns)

        def register(rule: _PatternRule) -> _PatternRule:
            @functools.wraps(rule)
            def rewrite(b: Builder, op: Op) -> Replacement:
                for match in pattern.matches(op.results[0]):
                    if exclusive and not match.is_exclusive:
                        continue
                    captures = {name: b.wrap(x) if isinstance(x, Value) else x for name, x in match.captures.items()}
                    if (replacement := rule(b, op, **captures)) is not None:
                        return replacement
                return None

            self.on(*sorted(pattern.roots()))(rewrite)
            return rule

        return register

    def apply(self, function: Function) -> bool:
        """Apply the rules throughout `function`, and say whether anything changed."""
        sweeps = 0
        while sweeps < _MOST_SWEEPS and self._sweep(function, function.body):
            sweeps += 1
        return sweeps > 0

    def _sweep(self, function: Function, block: Block) -> bool:
        """Goes forwards, and over whatever a rule has just built, so that one sweep follows a chain of any length."""
        changed, pending = False, [(op, 0) for op in reversed(block.ops())]
        longest_chain = _LONGEST_CHAIN + len(pending)
        while pending:
            op, chain = pending.pop()
            if op.parent is not block:
                continue
            for inner in op.blocks:
                changed |= self._sweep(function, inner)
            if (built := self._rewrite(function, op)) is not None:
                assert chain < longest_chain, f"the rules for {op.name} do not end: {self._names(op)}"
                pending.extend((each, chain + 1) for each in built)
                changed = True
        return changed

    def _names(self, op: Op) -> str:
        return ", ".join(map(_name, self.by_root[op.name]))

    def _rewrite(self, function: Function, op: Op) -> list[Op] | None:
        """The ops that were built in place of `op`, last first."""
        rules = self.by_root.get(op.name)
        is_dead = op.results and op.spec.pure and not op.binds and not any(result.users for result in op.results)
        if not rules or is_dead:
            return None
        b, previous = Builder(function, before=op), op.previous
        for rule in rules:
            if (replacement := rule(b, op)) is not None:
                try:
                    values = fitted(op, [replacement] if isinstance(replacement, Tensor) else replacement)
                except InvalidError as error:
                    raise InvalidError(f"{op.location}: {error}, after the rewrite {_name(rule)}") from None
                built, cursor = [], op.previous
                while cursor is not None and cursor is not previous:
                    built.append(cursor)
                    cursor = cursor.previous
                replace_and_prune(op, values)
                return built
        return None


def _name(rule: Rule) -> str:
    return getattr(rule, "__name__", repr(rule))


def fitted(op: Op, tensors: Sequence[Tensor]) -> list[Value]:
    """The values of `tensors`, with exactly the types of `op`'s results."""
    values = []
    for tensor, result in zip(tensors, op.results, strict=True):
        assert tensor.dtype == result.type.dtype, f"{op} gives {result.type}, not {tensor.type}"
        same = tensor.type == result.type or result.type.dims is None
        values.append(tensor.value if same else conform(tensor, result.type.shape).value)
    return values


def replace_and_prune(op: Op, values: Sequence[Value]) -> None:
    """Replace `op`, and erase the simple ops that only it used, so that use counts stay true for later rules."""
    pending = list(op.operands)
    op.replace(values)
    while pending:
        producer = pending.pop().op
        if producer is None or producer.parent is None or any(result.users for result in producer.results):
            continue
        if producer.spec.pure and not producer.regions and not producer.binds and producer.name.startswith("core."):
            pending.extend(producer.operands)
            producer.erase()
