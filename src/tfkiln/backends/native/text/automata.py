"""Builds the tables with which `text_regex.c` matches a pattern. `text_regex.h` explains the method."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tfkiln.backends.native.text.calls import needs
from tfkiln.backends.native.text.patterns import (
    EDGE,
    NEWLINE,
    OTHER,
    WORD,
    Assertion,
    Chain,
    Characters,
    Choice,
    Group,
    Pattern,
    Repeat,
)
from tfkiln.ir import Array

_CONTEXTS = 16
_EVERYWHERE = (1 << _CONTEXTS) - 1
_LAST_GROUP = 9
_MOST_STEPS, _MOST_EDGES, _MOST_STATES, _MOST_WORK = 8000, 50_000, 8000, 5_000_000
"""Past these, the tables would take longer to build than a model should take to compile."""


@dataclass(frozen=True)
class Automaton:
    """The members of a `kiln_regex`."""

    range_starts: Array
    range_classes: Array
    earlier: Array
    starts: Array
    viable: Array
    first_edges: Array
    edges: Array


@dataclass
class _Step:
    """A step of Thompson's construction. It takes the character of its `node`, or else tries `then` in order."""

    then: list[int]
    node: int | None = None
    contexts: int = _EVERYWHERE
    saves: int = 0


class _Edge(NamedTuple):
    node: int
    contexts: int
    saves: int


class _Graph:
    """Node 0 is where a match begins and ends. Each other node takes one of its `characters`."""

    def __init__(self, pattern: Pattern) -> None:
        self._steps = [_Step([], node=0)]
        self._after = [0]
        self.characters = [Characters(())]
        self._after[0] = self._add(pattern, 0)
        self.has_assertions = any(step.contexts != _EVERYWHERE for step in self._steps)
        self.edges: list[list[_Edge]] = []
        total = 0
        for step in self._after:
            self.edges.append(self._edges_from(step))
            total += len(self.edges[-1])
            needs(total <= _MOST_EDGES)

    def _new(self, step: _Step) -> int:
        needs(len(self._steps) < _MOST_STEPS)
        self._steps.append(step)
        return len(self._steps) - 1

    def _add(self, pattern: Pattern, then: int) -> int:
        """Gives the first step of `pattern`, which goes on to the step `then`."""
        match pattern:
            case Characters():
                self.characters.append(pattern)
                self._after.append(then)
                return self._new(_Step([], node=len(self._after) - 1))
            case Assertion(contexts):
                return self._new(_Step([then], contexts=contexts))
            case Chain(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Choice(options):
                return self._new(_Step([self._add(option, then) for option in options]))
            case Group(body, number):
                saves = 1 << 2 * number if number <= _LAST_GROUP else 0
                return self._new(_Step([self._add(body, self._new(_Step([then], saves=saves << 1)))], saves=saves))
            case Repeat():
                return self._add_repeat(pattern, then)

    def _add_repeat(self, repeat: Repeat, then: int) -> int:
        def fork(again: int) -> list[int]:
            return [again, then] if repeat.is_greedy else [then, again]

        first = then
        if repeat.most is None:
            first = self._new(_Step([]))
            self._steps[first].then = fork(self._add(repeat.body, first))
        for _ in range(repeat.least, repeat.most or 0):
            first = self._new(_Step(fork(self._add(repeat.body, first))))
        for _ in range(repeat.least):
            first = self._new(_Step([self._add(repeat.body, first)]))
        return first

    def _edges_from(self, start: int) -> list[_Edge]:
        """The nodes that come next, best first. In each context, only the first way to a step counts."""
        edges, pending, reached = [], [(start, _EVERYWHERE, 0)], dict[int, int]()
        while pending:
            number, contexts, saves = pending.pop()
            step = self._steps[number]
            contexts &= step.contexts & ~reached.get(number, 0)
            if not contexts:
                continue
            reached[number] = reached.get(number, 0) | contexts
            if step.node is not None:
                edges.append(_Edge(step.node, contexts, saves))
            pending += [(following, contexts, saves | step.saves) for following in reversed(step.then)]
        return edges

    def successors(self, context: int) -> list[int]:
        """For each node, the set of those that may follow it in this context, as bits."""
        return [sum(1 << edge.node for edge in edges if edge.contexts >> context & 1) for edges in self.edges]


class _Class(NamedTuple):
    """Characters that the pattern cannot tell apart: what kind of neighbour they are, and the nodes that take them."""

    neighbour: int
    nodes: tuple[int, ...]


def _neighbour(code: int) -> int:
    return NEWLINE if code == 10 else WORD if code < 0x80 and (chr(code).isalnum() or chr(code) == "_") else OTHER


def _classes(graph: _Graph) -> tuple[Array, Array, list[_Class]]:
    """Where each range of code points starts, its class, and the classes. The first is for malformed bytes."""
    distinct = set(graph.characters)
    starts = np.array(sorted(set(range(0x81)).union(*(characters.bounds for characters in distinct))))
    members = {characters: characters.contains(starts) for characters in distinct}
    takes = np.stack([members[characters] for characters in graph.characters], 1)
    numbers = {_Class(OTHER if graph.has_assertions else EDGE, ()): 0}
    classes = []
    for code, row in zip(starts.tolist(), takes, strict=True):
        kind = _Class(_neighbour(code) if graph.has_assertions else EDGE, tuple(np.flatnonzero(row).tolist()))
        classes.append(numbers.setdefault(kind, len(numbers)))
    return starts, np.array(classes), list(numbers)


@lru_cache(maxsize=64)
def automaton_of(pattern: Pattern) -> Automaton:
    """A state is the set of nodes that can lead to a match from a position, and the kind of character that is there."""
    graph = _Graph(pattern)
    range_starts, range_classes, classes = _classes(graph)
    successors = [graph.successors(context) for context in range(_CONTEXTS)]
    work_for_a_state = sum(len(kind.nodes) + 1 for kind in classes)
    states, numbers, earlier = [(1, EDGE)], {(1, EDGE): 0}, list[int]()
    for viable, after in states:  # The list grows as states are found.
        needs(len(states) <= _MOST_STATES and len(states) * work_for_a_state <= _MOST_WORK)
        for before, nodes in classes:
            following = successors[4 * before + after]
            state = 1 + sum(1 << node for node in nodes if following[node] & viable), before
            if state not in numbers:
                numbers[state] = len(states)
                states.append(state)
            earlier.append(numbers[state])
    starts = [sum(1 << at for at in range(_CONTEXTS) if successors[at][0] & viable) for viable, _ in states]
    sets = b"".join(viable.to_bytes(len(graph.edges) // 8 + 1, "little") for viable, _ in states)
    return Automaton(
        range_starts,
        range_classes,
        np.array(earlier, np.uint16).reshape(len(states), -1),
        np.array(starts, np.uint16),
        np.frombuffer(sets, np.uint8).reshape(len(states), -1),
        np.cumsum([0, *map(len, graph.edges)], dtype=np.int32),
        np.array([edge for edges in graph.edges for edge in edges], np.int32).reshape(-1, 3),
    )
