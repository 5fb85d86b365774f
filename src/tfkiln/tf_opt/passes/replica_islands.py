"""Puts the replicas of an expanded `tf_device.replicate` on their devices, each in executor islands of its own."""

import itertools
import re
from collections.abc import Sequence

from tfkiln.errors import Error
from tfkiln.ir import Block, Module, Op, Value
from tfkiln.ir.dependencies import is_pure
from tfkiln.ir.dtypes import I64
from tfkiln.ir.specs import OPAQUE
from tfkiln.ir.text.forms.tensorflow import CONTROL
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.passes.replicas import expand_replicate

_GROUP_IDS = "_parallel_execution_ids"


def replicate_to_islands(module: Module, legacy_graph_export: bool = True) -> None:
    for function in module.functions.values():
        groups = itertools.count()
        for op in [op for block in function.region.blocks for op in block.walk_inner_first()]:
            if op.name != "tf_device.replicate":
                continue
            island = op.block.op
            if island and island.name == "tf_executor.island" and _wraps(island, op):
                _expand_island(module, island, op, None if legacy_graph_export else next(groups))
            else:
                _expand_in_place(module, op)


def _wraps(island: Op, op: Op) -> bool:
    block = island.regions[0].block
    return len(block.ops()) == 2 and block.yielded == tuple(op.results)


def _expand_in_place(module: Module, replicate: Op) -> None:
    """The replicas run one after another, where `replicate` stood."""
    block, after = replicate.block, replicate.next
    for replica, ops in enumerate(expand_replicate(module, replicate, on_one_device=False)):
        for op in ops:
            block.insert(op, after)
        _place(ops, replicate, replica)


def _place(ops: Sequence[Op], replicate: Op, replica: int) -> None:
    """Give one replica's ops its devices and its number."""
    devices = replicate.attrs.get("devices", {})
    for op in [inner for outer in ops for inner in outer.walk()]:
        if op.attrs.get("device") in devices:
            op.attrs["device"] = devices[op.attrs["device"]][replica]
        if op.name.startswith("tf.EnqueueTPUEmbedding"):
            op.attrs["_xla_replica_id"] = replica
        if op.name == "tf._TPUDeviceOrdinalPlaceholder":
            op.replace([Emitter.ahead_of(op).constant(_ordinal(op, replicate, replica), I64)])


def _ordinal(placeholder: Op, replicate: Op, replica: int) -> int:
    core = f"TPU_REPLICATED_CORE_{placeholder.attrs.get('logical_core', 0)}"
    devices = replicate.attrs.get("devices", {}).get(core)
    ordinal = devices and re.search(r":(\d+)$", devices[replica])
    if not ordinal:
        raise Error(f"{placeholder.location}: a device's ordinal is needed. List {core} in the replicate's devices.")
    return int(ordinal[1])


def _expand_island(module: Module, island: Op, replicate: Op, group: int | None) -> None:
    """Without a `group`, each replica is one island. With one, each op is, and is marked with its replica."""
    emit, outputs, controls, unfinished = Emitter.ahead_of(island), [], [], []
    replicas = expand_replicate(module, replicate, on_one_device=False)
    for replica, ops in enumerate(replicas):
        body = Block()
        for op in ops:
            body.insert(op)
        body.insert(Op("tf_executor.yield", island.blocks[0].yielded[replica :: len(replicas)]))
        _place(ops, replicate, replica)
        if group is not None:
            for op in body.ops()[:-1]:
                op.attrs[_GROUP_IDS] = ",".join(filter(None, [replicate.attrs.get(_GROUP_IDS), f"r{group}:{replica}"]))
        if group is None or body.first is body.last:
            made = [emit.op(island.name, island.operands, [*types_of(body.yielded), CONTROL], [body])]
            outputs.append(made[0].results[:-1])
        else:
            made = _island_for_each_op(module, emit, body, island.operands)
            outputs.append(list(body.yielded))
            body.discard()
        controls += [op.results[-1] for op in made]
        unfinished += [op for op in made if group is None or _has_effect(module, op)]
    interleaved = [value for versions in zip(*outputs, strict=True) for value in versions]
    for result, value in zip(island.results, interleaved, strict=False):
        result.replace_uses(value)
    if island.results[-1].users:
        sink = Block()
        sink.insert(Op("tf.NoOp"))
        sink.insert(Op("tf_executor.yield"))
        island.results[-1].replace_uses(emit.op(island.name, controls, [CONTROL], [sink]).result)
    fetch = island.block.terminator
    island.erase()
    # A graph runs only what it fetches.
    unused = [op.results[-1] for op in unfinished if not any(result.users for result in op.results)]
    fetch.set_operands([*fetch.operands, *unused])


def _island_for_each_op(module: Module, emit: Emitter, body: Block, controls: Sequence[Value]) -> list[Op]:
    islands: list[Op] = []
    after_effects = controls
    for op in body.ops()[:-1]:
        island = emit.op("tf_executor.island", controls, [*types_of(op.results), CONTROL], [Block()])
        for result, output in zip(op.results, island.results, strict=False):
            result.replace_uses(output)
        island.regions[0].block.insert(op)
        island.regions[0].block.insert(Op("tf_executor.yield", op.results))
        if _has_effect(module, island):
            island.set_operands(after_effects)
            after_effects = island.results[-1:]
        islands.append(island)
    return islands


def _has_effect(module: Module, island: Op) -> bool:
    leaves = (op for op in island.walk() if op.spec is not OPAQUE and not op.regions and op.name != "tf.Yield")
    return any(not is_pure(op, module) for op in leaves)
