"""Moves each cluster into a function of its own, and leaves one op that stands for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from tfkiln.core import Builder
from tfkiln.ir import Block, Function, Op, OpSpec, Region, Role, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import symbol_sources, symbols_used, values_used
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import BOOL
from tfkiln.ir.specs import register_spec
from tfkiln.passes.partition.placement import Capabilities, Side, obstacle, place
from tfkiln.passes.partition.stages import assign_stages

CLUSTER = "runtime.cluster"
"""Calls the function in its attribute `function`."""
register_spec(CLUSTER, OpSpec(pure=True))  # It keeps no operand. It may fail, so no pass runs after partitioning.


@dataclass
class Partition:
    """`on_host` has the reason for each op that is interpreted. If there is none, the sole cluster is the function."""

    clusters: list[Function] = field(default_factory=list)
    on_host: dict[Op, str] = field(default_factory=dict)

    @property
    def host_ops(self) -> frozenset[str]:
        """TensorFlow's names for them. An op is not listed just because the host compares its operands' sizes."""
        return frozenset(op.location.kind for op in self.on_host if op.name != "core.require") - {""}


def partition(function: Function, target: Capabilities) -> Partition:
    """Replace the clusters in `function` with `CLUSTER` ops, unless all of it compiles."""
    holds_ends = all(map(target.holds, (*function.arguments, *function.results)))
    if holds_ends and not any(obstacle(op, target) for op in function.body.ops()[:-1]):
        return Partition([function])
    partitioner = Partitioner(function, target)
    partitioner.block(function.body, in_loop=False)
    return partitioner.found


class Partitioner:
    def __init__(self, function: Function, target: Capabilities) -> None:
        self.function, self.target = function, target
        self.found = Partition()
        self.varying: set[str] = set()

    def block(self, block: Block, in_loop: bool) -> None:
        placements = {}
        for op in block.ops()[:-1]:
            if op.role is not Role.CONSTANT:
                placements[op] = place(op, self.target, self.varying, in_loop)
                self.varying.update(op.binds if placements[op].side is Side.HOST else ())
        stages = assign_stages({op: placement.side for op, placement in placements.items()})
        ordered = sorted(stages, key=stages.__getitem__)
        for op in ordered:
            block.insert(op, block.terminator)
        last_mention = {name: stages[op] for op in ordered for name in symbols_used(op)}
        last_mention |= dict.fromkeys(symbols_used(block.terminator), len(ordered) + 1)
        for stage, group in groupby(ordered, stages.__getitem__):
            ops = list(group)
            if stage % 2:
                self.outline(ops, {name for op in ops for name in op.binds if last_mention.get(name, 0) > stage})
                continue
            for op in ops:
                self.found.on_host[op] = placements[op].reason
                for inner in op.blocks:
                    self.block(inner, in_loop or op.role is Role.LOOP)

    def outline(self, ops: Sequence[Op], bound_for_others: set[str]) -> Op:
        used, outputs = boundary(ops)
        inputs = [value for value in used if value.constant is None]
        needed = set().union(*map(symbols_used, ops)).difference(*(op.binds for op in ops))
        host = Builder(self.function, before=ops[0])
        inputs += _carriers(host, needed, inputs)

        body = Block(value.type for value in inputs)
        cluster = Function(f"cluster_{len(self.found.clusters)}", Region(body), symbols_made=self.function.symbols_made)
        cloner = Cloner(dict(zip(inputs, body.arguments, strict=True)))
        for op in (*(value.op for value in used if value.op and value.constant is not None), *ops):
            body.insert(cloner.op(op))
        results = [cloner[value] for value in outputs]
        results += _carriers(Builder(cluster), bound_for_others, results)
        body.insert(Op("func.return", results))
        self.found.clusters.append(cluster)

        types, binds = [result.type for result in results], tuple(sorted(bound_for_others))
        call = Op(CLUSTER, inputs, types, {"function": cluster}, (), ops[0].location, binds)
        ops[0].block.insert(call, ops[0])
        for output, result in zip(outputs, call.results, strict=False):
            output.replace_uses(result)
        for op in reversed(ops):
            op.erase()
        return call


def boundary(ops: Sequence[Op]) -> tuple[list[Value], list[Value]]:
    """The values that must cross if a run of ops moves elsewhere: those that it uses, and those that others use."""
    inside = {inner for op in ops for inner in op.walk()}
    used = dict.fromkeys(value for op in ops for value in values_used(op))
    inputs = [value for value in used if value.op not in inside]
    return inputs, [result for op in ops for result in op.results if not inside.issuperset(result.users)]


def _carriers(b: Builder, symbols: Iterable[str], values: Sequence[Value]) -> list[Value]:
    """Empty tensors whose shapes carry `symbols` across a cluster's edge, for those that `values` do not carry."""
    numeric = [value for value in values if value.type.dtype.is_numeric]
    missing = sorted(set(symbols).difference(symbol_sources(numeric)))
    return [b.zeros((symbol(name), 0), BOOL).value for name in missing]
