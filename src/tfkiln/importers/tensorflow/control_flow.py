"""Emits a graph, turning TensorFlow 1's Switches and Merges into branch ops and its frames into loop ops.

Each node goes inside one branch region for each choice in its guard, and a Merge becomes a result of the branch op. A
gradient may need, in a later branch op, a value that an earlier one computed. Such a value is passed on in an optional.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.importers.tensorflow.deadness import IDENTITIES, MERGES, SWITCHES, Deadness, Guard, compatible, undecided
from tfkiln.importers.tensorflow.emitter import NodeEmitter
from tfkiln.importers.tensorflow.frames import ENTERS, EXITS, Loop, fold_frames
from tfkiln.importers.tensorflow.nodes import BACK_EDGES, Node, Tensor, malformed
from tfkiln.importers.tensorflow.predicates import snapshot_predicates
from tfkiln.importers.tensorflow.references import VARIABLES
from tfkiln.importers.tensorflow.scheduling import schedule
from tfkiln.ir import Block, Location, Op, PartialShape, Region, SymbolRef, Value
from tfkiln.ir.dtypes import VARIANT
from tfkiln.ir.specs import spec_of

_CONTROL_FLOW = frozenset((*SWITCHES, *MERGES, *ENTERS, *EXITS, *BACK_EDGES, "LoopCond"))
# These cannot fail and have no effect, so they are made outside all branches, where every branch can use them.
_HOISTED = ("Const", "Stack", "StackV2", *VARIABLES)
_READS = ("ReadVariableOp", "ResourceGather")


def emit_graph(
    emitter: NodeEmitter, block: Block, nodes: Sequence[Node], feeds: Mapping[Tensor, Value], outputs: Sequence[Tensor]
) -> list[Value]:
    """Add `nodes`, which are in running order, to `block`, and give the values of `outputs`."""
    if any(node.kind in _CONTROL_FLOW for node in nodes):
        plan = _Plan(fold_frames(snapshot_predicates(nodes)))
        walk = _Walk(emitter, plan, feeds)
        walk.emit(block, plan.steps, {})
    else:
        walk = _Walk(emitter, _Plan([]), feeds)
        for node in nodes:
            walk.emit_node(block, node)
    return [walk.read(block, tensor, Location(tensor[0])) for tensor in outputs]


class _Plan:
    """The steps to emit for one frame.

    Switches, and Identities in branches, are not steps: they only forward values.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.deadness = Deadness(nodes)
        self.steps: list[Node] = []
        self.guards: dict[str, Guard] = {}
        self.needs: dict[str, list[str]] = {}
        """The steps that must come before each step."""
        self.forwarded: dict[Tensor, Tensor] = {}
        self._stands_for: dict[str, list[str]] = {}
        for node in nodes:
            if (guard := self.deadness.of_node(node.name)) is not None:
                self._add(node, guard)

    def source(self, tensor: Tensor) -> Tensor:
        return self.forwarded.get(tensor, tensor)

    def _add(self, node: Node, guard: Guard) -> None:
        needs = list(dict.fromkeys(n for name in node.predecessors for n in self._stands_for.get(name, [name])))
        if node.kind in SWITCHES or (guard and node.kind in IDENTITIES):
            self._stands_for[node.name] = needs
            for index in range(len(node.dtypes or ())):
                self.forwarded[node.name, index] = self.source(node.inputs[0])
            return
        sources = [self.source(tensor)[0] for tensor in node.inputs]
        if guard and node.kind in _HOISTED and not any(self.guards.get(name) for name in sources):
            self._stands_for[node.name] = [*needs, node.name]
            guard, needs = {}, sources
        self.steps.append(node)
        self.guards[node.name], self.needs[node.name] = guard, needs

    def selector(self, node: Node, choices: Guard) -> Tensor | None:
        """The next selector to branch on in order to reach `node`, given the `choices` that have been made."""
        selector = undecided(self.guards[node.name], choices)
        if selector or node.kind not in MERGES:
            return selector
        selectors = [undecided(guard, choices) for _, guard in self.deadness.arms(node, choices)]
        return None if None in selectors else selectors[0]

    def phase(self, condition: Tensor, outcome: int | None, wanted: Iterable[Tensor]) -> list[Node]:
        """The steps of a loop that run before `condition` is known, or once it has had this outcome.

        The later phases compute again whatever they use from the first.
        """
        choices = {} if outcome is None else {condition: outcome}
        effects = {n.name for n in self.steps if condition not in self.guards[n.name] and not _is_repeatable(n)}
        own = (
            effects
            if outcome is None
            else {n.name for n in self.steps if self.guards[n.name].get(condition) == outcome}
        )
        used = {self.source(tensor)[0] for tensor in wanted}
        steps = []
        for node in reversed(self.steps):
            if node.name in own or (node.name in used and compatible(self.guards[node.name], choices)):
                if choices and node.name not in own and (node.name in effects or (effects and node.kind in _READS)):
                    raise UnsupportedError(
                        f"{node.name}: a loop's body uses this {node.kind} of its condition, which cannot run twice.",
                        "Pass the value as a loop variable.",
                    )
                guards = [self.guards[node.name], *(self.deadness.of_tensor(tensor) or {} for tensor in node.inputs)]
                used.update(self.source(tensor)[0] for tensor in node.inputs)
                used.update(selector[0] for guard in guards for selector in guard if selector not in choices)
                steps.append(node)
        return steps[::-1]


def _is_repeatable(node: Node) -> bool:
    if isinstance(node, Loop):
        return all(map(_is_repeatable, node.body))
    calls = any(isinstance(attribute, SymbolRef) for attribute in node.attrs.values()) or "branches" in node.attrs
    return node.kind in (*_READS, *_HOISTED, *_CONTROL_FLOW) or (spec_of(f"tf.{node.kind}").pure and not calls)


class _Walk:
    """Emits a plan's steps once. A loop's plan is emitted three times: for its condition, its body and its exits."""

    def __init__(self, emitter: NodeEmitter, plan: _Plan, feeds: Mapping[Tensor, Value]) -> None:
        self.emitter = emitter
        self.plan = plan
        self.values = dict(feeds)
        self._branch_blocks: dict[Block, bool] = {}
        """The blocks of the branch ops made here, and whether each is finished."""
        self._optionals: dict[Value, Value] = {}

    def value(self, block: Block, tensor: Tensor, location: Location) -> Value:
        if self.plan.deadness.of_tensor(tensor) is None:
            raise InvalidError(f"{tensor[0]} is in a branch that is never taken. Choose another output.")
        value = self.values.get(self.plan.source(tensor))
        if value is None:
            raise malformed(tensor[0], f"has no output {tensor[1]} for {location} to use")
        if self._branch_blocks and self._branch_blocks.get(value.block):
            return self._recover(block, value, location)
        return value

    def read(self, block: Block, tensor: Tensor, location: Location) -> Value:
        return self.emitter.read(block, self.value(block, tensor, location), location)

    def emit(self, block: Block, steps: Sequence[Node], choices: Guard) -> None:
        selectors = {node.name: self.plan.selector(node, choices) for node in steps}
        merges = frozenset(node.name for node in steps if not undecided(self.plan.guards[node.name], choices))
        for batch in schedule(steps, self.plan.needs, selectors, merges):
            node = batch[0]
            if selector := selectors[node.name]:
                self._branch(block, selector, batch, choices, [node for node in batch if node.name in merges])
            elif node.kind in MERGES:
                self._take_live_input(block, node, choices)
            else:
                self.emit_node(block, node)

    def emit_node(self, block: Block, node: Node) -> None:
        location = node.location
        operands: Sequence[Value] = [self.value(block, tensor, location) for tensor in node.inputs]
        if isinstance(node, Loop):
            results: Sequence[Value] = _emit_loop(self.emitter, block, node, operands)
        elif node.kind == "LoopCond":
            results = operands
        else:
            results = self.emitter.emit(block, node, operands)
        for index, result in enumerate(results):
            self.values[node.name, index] = result

    def _take_live_input(self, block: Block, merge: Node, choices: Guard) -> None:
        index = next(index for index, guard in self.plan.deadness.arms(merge, choices) if not undecided(guard, choices))
        self.values[merge.name, 0] = self.value(block, merge.inputs[index], merge.location)
        if (merge.name, 1) in self.emitter.used:
            self.values[merge.name, 1] = self.emitter.constant(block, np.array(index, np.int32), merge.location)

    def _branch(self, block: Block, selector: Tensor, batch: list[Node], choices: Guard, merges: list[Node]) -> None:
        indexed = selector in self.plan.deadness.indexed
        location = Location((merges or batch)[0].name, "Case" if indexed else "If")
        branches = range(self.plan.deadness.branch_counts[selector]) if indexed else (1, 0)
        regions = [Region(Block()) for _ in branches]
        operands = [self.read(block, selector, location)]
        op = block.insert(Op(f"tf.{location.kind}Region", operands, (), {"is_stateless": False}, regions, location))
        merged = [(node.name, i) for node in merges for i in (0, 1) if (node.name, i) in self.emitter.used]
        arms: dict[Tensor, list[Value]] = {tensor: [] for tensor in merged}
        for branch, inner in zip(branches, op.blocks, strict=True):
            taken = {**choices, selector: branch}
            self._branch_blocks[inner] = False
            self.emit(inner, [node for node in batch if compatible(self.plan.guards[node.name], taken)], taken)
            for tensor in merged:
                arms[tensor].append(self.values[tensor])
            inner.insert(Op("tf.Yield", location=location))
            self._branch_blocks[inner] = True
        for tensor, values in arms.items():
            self.values[tensor] = self._join(op, values, self.plan.deadness.nodes[tensor[0]].kind == "RefMerge")

    def _join(self, op: Op, values: list[Value], keep_references: bool) -> Value:
        """Make a result of the branch `op`, which is whichever of `values` comes from the arm that ran."""
        if len(set(values)) == 1 and not self._branch_blocks.get(values[0].block):
            return values[0]
        references = self.emitter.references
        if not (keep_references and all(value in references for value in values)):
            values = [self.emitter.read(b, value, op.location) for b, value in zip(op.blocks, values, strict=True)]
        for inner, value in zip(op.blocks, values, strict=True):
            inner.terminator.set_operands([*inner.yielded, value])
        result = op.add_result(self.emitter.unranked(values[0].type.dtype))
        if values[0] in references:
            references[result] = references[values[0]]
        return result

    def _recover(self, block: Block, value: Value, location: Location) -> Value:
        """Make `value` usable in `block`, by passing it out of the finished branches that hold it."""
        make, dtype = self.emitter.op, value.type.dtype
        if value not in self._optionals:
            attrs = {"Toutput_types": (dtype,)}
            self._optionals[value] = make(value.block, "OptionalFromValue", [value], [VARIANT], attrs, location).result
        optional = self._optionals[value]
        while self._branch_blocks.get(optional.block) and (op := optional.block.op):
            values = [
                optional if inner is optional.block else make(inner, "OptionalNone", (), [VARIANT], {}, location).result
                for inner in op.blocks
            ]
            optional = self._optionals[value] = self._join(op, values, keep_references=False)
        described = {"output_types": (dtype,), "output_shapes": (PartialShape(None),)}
        result = make(block, "OptionalGetValue", [optional], [dtype], described, location).result
        if value in self.emitter.references:
            self.emitter.references[result] = self.emitter.references[value]
        return result


def _emit_loop(emitter: NodeEmitter, block: Block, loop: Loop, operands: Sequence[Value]) -> list[Value]:
    location = Location(loop.attrs["frame_name"].removesuffix("/").removesuffix("/while_context"), "While")
    by_reference = [merge.kind == "RefMerge" for merge in loop.carried]

    def carry(where: Block, values: Iterable[Value]) -> list[Value]:
        return [v if keep else emitter.read(where, v, location) for v, keep in zip(values, by_reference, strict=True)]

    starts = carry(block, operands[: len(loop.carried)])
    types = [emitter.unranked(value.type.dtype) for value in starts]
    condition, body = Block(types), Block(types)
    attrs = {"is_stateless": False, "parallel_iterations": loop.attrs["parallel_iterations"]}
    op = block.insert(Op("tf.WhileRegion", starts, types, attrs, [Region(condition), Region(body)], location))
    plan = _Plan(loop.body)

    def run(where: Block, carried: list[Value], outcome: int | None, wanted: list[Tensor]) -> list[Value]:
        feeds = dict(zip(loop.invariants, operands[len(starts) :], strict=True))
        for merge, start, value in zip(loop.carried, starts, carried, strict=True):
            feeds[merge.name, 0] = value
            if start in emitter.references:
                emitter.references[value] = emitter.references[start]
        walk = _Walk(emitter, plan, feeds)
        choices = {} if outcome is None else {loop.condition: outcome}
        walk.emit(where, plan.phase(loop.condition, outcome, wanted), choices)
        return [walk.value(where, tensor, location) for tensor in wanted]

    (proceed,) = run(condition, condition.arguments, None, [loop.condition])
    condition.insert(Op("tf.Yield", [emitter.read(condition, proceed, location)], location=location))
    updates = run(body, body.arguments, 1, loop.updates)
    body.insert(Op("tf.Yield", carry(body, updates), location=location))
    return run(block, op.results, 0, loop.exits)
