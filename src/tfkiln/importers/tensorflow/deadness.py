"""Works out when each tensor of a TensorFlow 1 graph is alive.

A Switch gives a value on one output and a dead token on the others. A node is dead if any of its inputs is dead, except
for a Merge, which is alive if any input is alive. So each tensor has a guard: the choices that must have been made for
it to be alive.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from tfkiln.errors import UnsupportedError
from tfkiln.importers.tensorflow.nodes import Node, Tensor, malformed

DEEPEST_NESTING = 100

SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
MERGES = ("Merge", "RefMerge")
IDENTITIES = ("Identity", "RefIdentity", "PlaceholderWithDefault")

Guard: TypeAlias = Mapping[Tensor, int]
"""For each selector, the output of its Switches that must be the live one; outer selectors come first."""


def too_deep(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name}: control flow is nested more than {DEEPEST_NESTING} deep.", "Flatten it.")


def compatible(guard: Guard, choices: Guard) -> bool:
    return all(choices.get(selector, branch) == branch for selector, branch in guard.items())


def undecided(guard: Guard, choices: Guard) -> Tensor | None:
    """The outermost selector of `guard` that `choices` leaves open."""
    return next((selector for selector in guard if selector not in choices), None)


def _conjunction(guards: Iterable[Guard | None]) -> Guard | None:
    result: Guard = {}
    for guard in guards:
        if guard is None or not compatible(guard, result):
            return None
        if not guard.keys() <= result.keys():
            result = {**result, **guard} if result else guard
    return result


class Deadness:
    """The guards of the tensors of an acyclic graph, given in running order. A tensor that is never alive has None."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.branch_counts: dict[Tensor, int] = {}
        self.indexed: set[Tensor] = set()
        """The selectors that are integers. The others are booleans."""
        self._guards: dict[str, Guard | None] = {}
        self._outputs: dict[Tensor, Guard | None] = {}
        self._sources: dict[Tensor, Tensor] = {}
        for node in nodes:
            self._visit(node)

    def of_node(self, name: str) -> Guard | None:
        return self._guards.get(name, {})

    def of_tensor(self, tensor: Tensor) -> Guard | None:
        return self._outputs[tensor] if tensor in self._outputs else self.of_node(tensor[0])

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor whose value this is, seen through Identities and Switches."""
        return self._sources.get(tensor, tensor)

    def arms(self, merge: Node, choices: Guard) -> list[tuple[int, Guard]]:
        """The position and the guard of each input of a Merge that can be alive after `choices`."""
        guards = enumerate(map(self.of_tensor, merge.inputs))
        return [(index, guard) for index, guard in guards if guard is not None and compatible(guard, choices)]

    def _visit(self, node: Node) -> None:
        if node.kind in MERGES:
            guard = self._disjunction(node)
        elif node.kind == "ControlTrigger":
            guard = {}
        else:
            guard = _conjunction([*map(self.of_tensor, node.inputs), *map(self.of_node, node.controls)])
        if guard and len(guard) > DEEPEST_NESTING:
            raise too_deep(node.name)
        self._guards[node.name] = guard
        if node.kind in IDENTITIES:
            self._sources[node.name, 0] = self.source(node.inputs[0])
        elif node.kind in SWITCHES:
            self._visit_switch(node, guard)

    def _visit_switch(self, node: Node, guard: Guard | None) -> None:
        selector, count = self.source(node.inputs[1]), len(node.dtypes or ())
        if not count:
            raise malformed(node.name, "has no branches")
        if self.branch_counts.setdefault(selector, count) != count:
            raise UnsupportedError(f"{node.name}: one index selects among different numbers of branches.")
        if node.kind == "_SwitchN":
            self.indexed.add(selector)
        taken = self._constant_choice(selector, count)
        for branch in range(count):
            self._sources[node.name, branch] = self.source(node.inputs[0])
            choice = {selector: branch} if taken is None else {} if branch == taken else None
            self._outputs[node.name, branch] = _conjunction([guard, choice])

    def _constant_choice(self, selector: Tensor, count: int) -> int | None:
        node = self.nodes.get(selector[0])
        if (
            not node
            or node.kind != "Const"
            or node.attrs["value"].size != 1
            or node.attrs["value"].dtype.kind not in "bi"
        ):
            return None
        choice = int(node.attrs["value"].item())
        return choice if 0 <= choice < count else count - 1

    def _disjunction(self, merge: Node) -> Guard | None:
        guards = [guard for _, guard in self.arms(merge, {})]
        if not guards:
            return None
        common = {s: branch for s, branch in guards[0].items() if all(guard.get(s) == branch for guard in guards)}
        pending = [common]
        while pending:
            choices = pending.pop()
            selectors = [undecided(guard, choices) for guard in guards if compatible(guard, choices)]
            if not selectors:
                raise UnsupportedError(
                    f"{merge.name}: the inputs of this Merge are not the branches of one condition.",
                    "Build the condition with tf.cond or tf.switch_case.",
                )
            if None not in selectors and selectors[0]:
                pending += [{**choices, selectors[0]: branch} for branch in range(self.branch_counts[selectors[0]])]
        return common
