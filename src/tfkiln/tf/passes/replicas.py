"""A replicated computation becomes a copy for each replica. The copies advance together, so they can exchange values.

A variable that all replicas share takes the first replica's writes, as it does on a TPU.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Module, Op, Region, Role, TensorType, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import values_used, with_callees
from tfkiln.ir.dtypes import I32, RESOURCE
from tfkiln.tf.emitter import Emitter, types_of

_CLUSTER_MARKS = ("_tpu_replicate", "_replication_info")
COLLECTIVES = ("CrossReplicaSum", "XlaAllReduce", "AllToAll", "CollectivePermute", "XlaReplicaId")
_REDUCERS = {"Add": "AddV2", "Mean": "AddV2", "Mul": "Mul", "Min": "Minimum", "Max": "Maximum"}


def expand_replicas(module: Module) -> None:
    """Copy each replicated computation for every replica, and turn its collectives into plain arithmetic.

    Control flow must be in regions. Calls that only batch or place their function become plain calls.
    """
    counts: dict[Block, dict[str, int]] = {}
    for op in module.walk():
        if op.name == "tf.TPUReplicateMetadata":
            counts.setdefault(op.block, {})[_cluster(op)] = op.attrs["num_replicas"]
            op.erase()
        elif op.name in ("tf.TPUPartitionedCall", "tf.BatchFunction"):
            op.set_operands(op.operands[:-1] if op.kind == "TPUPartitionedCall" else op.operands)
            op.name, op.attrs = "tf.StatefulPartitionedCall", {"f": op.attrs["f"]}
        elif op.name == "tf.TPUReplicatedOutput":
            counts.setdefault(op.block, {})[""] = max(len(op.results), counts.get(op.block, {}).get("", 1))
    for block, of_cluster in counts.items():
        _expand_clusters(module, block, of_cluster)


def expand_replicate(module: Module, replicate: Op, on_one_device: bool = True) -> list[list[Op]]:
    """Replace a `tf_device.replicate` with its replicas, and give the ops that were copied for each.

    Unless they are to run `on_one_device`, the replicas stay independent: each gets a plain copy of every op.
    """
    body, emit = replicate.regions[0].block, Emitter.ahead_of(replicate)
    replicas = _Replicas(module, [Cloner() for _ in range(replicate.attrs["n"])], on_one_device)
    inputs = [[replica_input(replicate, argument, index) for index in replicas.indices] for argument in body.arguments]
    replicate.replace([value for versions in replicas.run(body, inputs, emit) for value in versions])
    return replicas.copies


def replica_slots(replicate: Op, argument: Value) -> range:
    """The positions of the operands behind an argument: one for each replica, or one for all if it is packed."""
    count, replicated = replicate.attrs["n"], replicate.attrs["operandSegmentSizes"][0]
    start = argument.index * count
    if start < replicated:
        return range(start, start + count)
    packed = replicated + argument.index - replicated // count
    return range(packed, packed + 1)


def replica_input(replicate: Op, argument: Value, replica: int) -> Value:
    slots = replica_slots(replicate, argument)
    return replicate.operands[slots[replica % len(slots)]]


def _cluster(op: Op) -> str:
    return next((str(op.attrs[mark]) for mark in _CLUSTER_MARKS if mark in op.attrs), "")


def _expand_clusters(module: Module, block: Block, counts: dict[str, int]) -> None:
    cloners = [Cloner() for _ in range(max(counts.values()))]
    everyone, originals, on_the_way_in = _Replicas(module, cloners), [], set[Value]()
    for op in block.ops()[:-1]:
        if op.name == "tf.TPUReplicatedInput":
            everyone.define(op.result, [op.operands[index % len(op.operands)] for index in everyone.indices])
            on_the_way_in.add(op.result)
        elif op.name == "tf.TPUReplicatedOutput":
            op.replace(everyone.versions(op.operands[0])[: len(op.results)])
            continue
        elif _cluster(op):
            _Replicas(module, cloners[: counts.get(_cluster(op))]).copy(op, Emitter.ahead_of(op))
        elif not on_the_way_in.isdisjoint(values_used(op)):
            everyone.copy(op, Emitter.ahead_of(op))
            on_the_way_in.update(op.results)
        else:
            continue
        originals.append(op)
    for op in reversed(originals):
        op.replace([cloners[0][result] for result in op.results])


class _Replicas:
    """Each cloner knows one replica's version of each value."""

    def __init__(self, module: Module, cloners: Sequence[Cloner], on_one_device: bool = True) -> None:
        self.module = module
        self.cloners = cloners
        self.on_one_device = on_one_device
        self.indices = range(len(cloners))
        self.copies: list[list[Op]] = [[] for _ in cloners]

    def versions(self, value: Value) -> list[Value]:
        return [cloner[value] for cloner in self.cloners]

    def define(self, value: Value, versions: Iterable[Value]) -> None:
        for cloner, version in zip(self.cloners, versions, strict=True):
            cloner.values[value] = version

    def run(self, block: Block, arguments: Sequence[Sequence[Value]], emit: Emitter) -> list[list[Value]]:
        for argument, versions in zip(block.arguments, arguments, strict=True):
            self.define(argument, versions)
        for op in block.ops()[:-1]:
            emit.location = op.location
            self.copy(op, emit)
        return list(map(self.versions, block.yielded))

    def copy(self, op: Op, emit: Emitter) -> None:
        operands = list(map(self.versions, op.operands))
        if not self.on_one_device:
            self._copy_for(self.indices, op, emit)
            return
        if op.kind in COLLECTIVES:
            results = [self._exchange(op, emit)]
        elif op.role is Role.CALL and self._interacts(op):
            results = self.run(self.module.functions[op.attrs[op.spec.callee].name].body, operands, emit)
        elif op.role in (Role.LOOP, Role.BRANCH) and any(inner.kind in COLLECTIVES for inner in self._reach(op)):
            results = self._shared_control_flow(op, operands, emit)
        else:
            writes_shared = not op.results and any(_is_shared_handle(versions) for versions in operands)
            for copy in self._copy_for([0] if writes_shared else self.indices, op, emit):
                copy.attrs = {name: value for name, value in copy.attrs.items() if name not in _CLUSTER_MARKS}
            return
        for result, versions in zip(op.results, results, strict=True):
            self.define(result, versions)

    def _copy_for(self, indices: Sequence[int], op: Op, emit: Emitter) -> list[Op]:
        for index in indices:
            self.copies[index].append(emit.block.insert(self.cloners[index].op(op), emit.before))
        return [self.copies[index][-1] for index in indices]

    def _reach(self, op: Op) -> list[Op]:
        """`op`, and all that it runs."""
        return with_callees(op.walk(), self.module)

    def _interacts(self, op: Op) -> bool:
        return any(inner.kind in COLLECTIVES or inner.kind.startswith("Assign") for inner in self._reach(op))

    def _shared_control_flow(self, op: Op, operands: list[list[Value]], emit: Emitter) -> list[list[Value]]:
        """Replicas that exchange values must take the same path, so the first one decides for all."""
        count, is_loop = len(self.cloners), op.role is Role.LOOP

        def grouped(values: Sequence[Value]) -> list[list[Value]]:
            return [list(values[at : at + count]) for at in range(0, len(values), count)]

        blocks = []
        for index, old in enumerate(op.blocks):
            new = Block(type for type in types_of(old.arguments) for _ in self.indices)
            yielded = self.run(old, grouped(new.arguments), Emitter(new))
            decides = is_loop and index == 0
            new.insert(Op("tf.Yield", yielded[0][:1] if decides else [value for group in yielded for value in group]))
            blocks.append(Region(new))
        inputs = [value for group in operands for value in group] if is_loop else operands[0][:1]
        types = [type for type in types_of(op.results) for _ in self.indices]
        return grouped(emit.block.insert(Op(op.name, inputs, types, {}, blocks, op.location), emit.before).results)

    def _exchange(self, op: Op, emit: Emitter) -> list[Value]:
        if op.kind == "XlaReplicaId":
            return [emit.constant(index) for index in self.indices]
        parts, groups = self.versions(op.operands[0]), self._groups(op)
        type = TensorType(op.result.type.dtype)
        if op.kind == "CollectivePermute":
            received = {target: parts[source] for source, target in groups}
            return [received.get(index) or emit.value("ZerosLike", [parts[index]], type) for index in self.indices]
        if sorted(index for group in groups for index in group) != list(self.indices):
            raise UnsupportedError(f"{op.location}: the groups {groups} do not share out {len(parts)} replicas.")
        results: dict[int, Value] = {}
        for group in groups:
            exchange = _all_to_all if op.kind == "AllToAll" else _all_reduce
            results.update(zip(group, exchange(op, [parts[index] for index in group], type, emit), strict=True))
        return [results[index] for index in self.indices]

    def _groups(self, op: Op) -> list[list[int]]:
        value = _source(self.cloners[0][op.operands[1]])
        if value.constant is None:
            raise UnsupportedError(f"{op.location}: the groups of replicas are not a constant.", "Make them one.")
        groups: list[list[int]] = np.atleast_2d(value.constant).tolist()
        return groups if value.constant.size else [list(self.indices)]


def _source(value: Value) -> Value:
    while value.op and value.op.role is Role.IDENTITY:
        value = value.op.operands[value.index]
    return value


def _is_shared_handle(versions: Sequence[Value]) -> bool:
    return versions[0].type.dtype == RESOURCE and len(set(map(_source, versions))) == 1


def _all_reduce(op: Op, parts: list[Value], type: TensorType, emit: Emitter) -> list[Value]:
    reduction, total = op.attrs.get("reduce_op", "Add"), parts[0]
    for part in parts[1:]:
        total = emit.value(_REDUCERS[reduction], [total, part], type)
    if reduction == "Mean":
        total = emit.value("Div", [total, emit.constant(len(parts), type.dtype)], type)
    return [total] * len(parts)


def _all_to_all(op: Op, parts: list[Value], type: TensorType, emit: Emitter) -> list[Value]:
    split_axis, join_axis = (emit.constant(op.attrs[name], I32) for name in ("split_dimension", "concat_dimension"))
    pieces = [emit.op("Split", [split_axis, part], [type] * len(parts)).results for part in parts]
    return [emit.value("ConcatV2", [*received, join_axis], type) for received in zip(*pieces, strict=True)]
