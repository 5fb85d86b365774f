"""Decides which nodes share a branch op, and in what order plain nodes and branch ops run."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

from tfkiln.importers.tensorflow.nodes import Node, Tensor


def schedule(
    nodes: Sequence[Node],
    needs: Mapping[str, Sequence[str]],
    selectors: Mapping[str, Tensor | None],
    merges: frozenset[str],
) -> Iterator[list[Node]]:
    """Batches of nodes, in an order in which they can run.

    A batch is one node without a selector, or connected nodes that have the same selector. `nodes` are in running
    order. The values of `merges` leave the branch op, so they do not connect a batch to their users. A batch is split
    only where something outside it lies between two of its nodes, as the loss lies between a condition and its
    gradient.
    """
    position = {node.name: index for index, node in enumerate(nodes)}
    before = [[position[name] for name in needs[node.name] if name in position] for node in nodes]
    group_of = _groups(nodes, before, selectors, merges)
    members: dict[int, list[int]] = {}
    after: list[list[int]] = [[] for _ in nodes]
    waiting = dict.fromkeys(group_of, 0)
    for index, group in enumerate(group_of):
        members.setdefault(group, []).append(index)
        for earlier in before[index]:
            if group_of[earlier] != group:
                after[earlier].append(group)
                waiting[group] += 1

    ready = sorted(group for group, count in waiting.items() if not count)
    done: set[int] = set()
    first_left = 0
    while len(done) < len(nodes):
        while first_left in done:
            first_left += 1
        group = heapq.heappop(ready) if ready else group_of[first_left]
        batch = []
        for index in members[group]:
            if index not in done and done.issuperset(before[index]):
                done.add(index)
                batch.append(index)
        if batch:
            yield [nodes[index] for index in batch]
        for later in (later for index in batch for later in after[index]):
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, later)


def _groups(
    nodes: Sequence[Node], before: list[list[int]], selectors: Mapping[str, Tensor | None], merges: frozenset[str]
) -> list[int]:
    """For each node, the first node of its group."""
    leaders = list(range(len(nodes)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for index, node in enumerate(nodes):
        if selector := selectors[node.name]:
            for earlier in before[index]:
                if selectors[nodes[earlier].name] == selector and nodes[earlier].name not in merges:
                    first, second = sorted((leader(earlier), leader(index)))
                    leaders[second] = first
    return [leader(index) for index in range(len(nodes))]
