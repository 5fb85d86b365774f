"""Outside compilation: a loop or a branch that carries only numbers stays compiled, and calls back for its host ops."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tfkiln.ir import Block, Function, Op, Role, TensorType, Value
from tfkiln.ir.dependencies import symbols_used
from tfkiln.ir.dtypes import I64
from tfkiln.passes.partition.host_calls import CALLBACK, HOST_CALL, HostCall, is_plain
from tfkiln.passes.partition.outlining import Partition, Partitioner, partition
from tfkiln.passes.partition.placement import Capabilities, is_heavy, obstacle, own_obstacle, touches_buffer
from tfkiln.passes.partition.stages import changes_resource


def partition_around_host_calls(function: Function, target: Capabilities) -> Partition:
    extracted: dict[Op, str] = {}
    numeric = replace(target, has_strings=False)
    for op, groups in list(_extractable(function.body, target)):
        for host_op in (host_op for group in groups for host_op in group):
            reason = obstacle(host_op, numeric) or "it lies among ops whose sizes depend on data"
            extracted[host_op] = f"{reason}; a compiled {'loop' if op.role is Role.LOOP else 'branch'} calls it"
        _extract(op, groups, Partitioner(function, target))
    found = partition(function, target)
    found.on_host = {op: reason for op, reason in found.on_host.items() if op.name != CALLBACK} | extracted
    return found


def _extractable(block: Block, target: Capabilities) -> Iterator[tuple[Op, list[list[Op]]]]:
    """The outermost loops and branches that can stay compiled, each with the runs of ops that it must call for.

    Only numbers pass through such a call, so in a loop that makes any, all the strings stay on the host.
    """
    for op in block:
        if op.regions and obstacle(op, target):
            if groups := _host_groups(op, replace(target, has_strings=False)):
                yield op, groups
            else:
                for inner in op.blocks:
                    yield from _extractable(inner, target)


def _host_groups(op: Op, target: Capabilities) -> list[list[Op]] | None:
    """The runs of ops in `op` that the host must be called for, in order. None if it should run all of `op` itself."""
    if any(own_obstacle(end, target) for end in (op, *(block.terminator for block in op.blocks))):
        return None
    groups: list[list[Op]] = []
    for block in op.blocks:
        ops = [inner for inner in block if inner.role is not Role.CONSTANT]
        blocked = [inner for inner in ops if obstacle(inner, target)]
        nested = {inner: found for inner in blocked if inner.regions and (found := _host_groups(inner, target))}
        for_host = set(blocked).difference(nested)
        if target.fixed_shapes:
            for_host |= _while_sizes_vary(ops, for_host)
        if block.terminator in for_host or not all(_can_be_called(inner, target) for inner in for_host):
            return None
        for is_for_host, run in groupby(ops, for_host.__contains__):
            members = list(run)
            groups += [members] if is_for_host else [group for inner in members for group in nested.get(inner, ())]
    return groups


def _while_sizes_vary(ops: list[Op], for_host: set[Op]) -> set[Op]:
    """A size that the host finds cannot go back to fixed shapes, so all the ops up to its last use go to the host."""
    last_mention = {name: place for place, op in enumerate(ops) for name in symbols_used(op)}
    found, end = set(), -1
    for place, op in enumerate(ops):
        if op in for_host or place <= end:
            found.add(op)
            end = max([end, *(last_mention.get(name, end) for name in op.binds)])
    return found


def _can_be_called(op: Op, target: Capabilities) -> bool:
    """Whether the host may run `op` for compiled code. It would be interpreted whole, on copies of its operands."""
    copies_buffer = touches_buffer(op) and (bool(op.regions) or is_plain(op.operands[0]))
    runs_functions = any("Dataset" in inner.kind or "Iterator" in inner.kind for inner in op.walk())
    return not (is_heavy(op) or copies_buffer or (runs_functions and not target.is_reentrant))


def _extract(op: Op, groups: list[list[Op]], partitioner: Partitioner) -> None:
    callback = op.block.insert(Op(CALLBACK, (), [TensorType(I64, ())]), op)
    writes = any(map(changes_resource, op.walk()))
    outlined = [partitioner.outline(group, _needed_later(group)) for group in groups]
    calls = [HostCall(call.attrs["function"], call.operands, call.results) for call in outlined]
    made = {result for call in calls for result in call.results}
    used = dict.fromkeys(operand for call in calls for operand in call.operands)
    captured = [value for value in used if not is_plain(value) and value not in made]
    callback.set_operands(captured)
    callback.attrs = {"calls": calls, "captured": captured}
    for number, call in reversed(list(enumerate(outlined))):
        _call_back(call, callback.result, {"number": number, "writes": writes})
    for inner in op.walk():
        if inner.role is Role.CONSTANT and not inner.result.users:
            inner.erase()


def _needed_later(ops: list[Op]) -> set[str]:
    later = ops[-1].block.ops()
    mentioned = set().union(*map(symbols_used, later[later.index(ops[-1]) + 1 :]))
    return mentioned.intersection(name for op in ops for name in op.binds)


def _call_back(outlined: Op, address: Value, attrs: dict[str, int]) -> None:
    results = list(filter(is_plain, outlined.results))
    operands, types = [address, *filter(is_plain, outlined.operands)], [result.type for result in results]
    call = Op(HOST_CALL, operands, types, attrs, (), outlined.location, outlined.binds)
    for old, new in zip(results, outlined.block.insert(call, outlined).results, strict=True):
        old.replace_uses(new)
    outlined.erase()
