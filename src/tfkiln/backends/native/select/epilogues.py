"""Finds the elementwise ops after a layer and before it, which are done while its values are in the cache."""

from dataclasses import dataclass, field

from tfkiln.analysis import regrouping
from tfkiln.backends.native.select import maps
from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.backends.native.select.maps import Map, Operand
from tfkiln.backends.native.select.plan import Plan
from tfkiln.ir import Array, Dim, Op, Value
from tfkiln.ir.dtypes import F32

_Reads = dict[tuple[Op, Value], Operand]


@dataclass
class Epilogue:
    """result = map(clamp(layer + bias + addend)). All but the map is done in registers."""

    result: Value
    ops: list[Op] = field(default_factory=list)
    bias: Array | None = None
    addend: Operand | None = None
    clamp: Struct | None = None
    map: Map | None = None


def follow_epilogue(plan: Plan, layer: Op, columns: Dim, may_add: bool = True) -> Epilogue:
    """A layer without weights has no bias. Unless it `may_add`, it has no addend either."""
    ops, reads = _ops_after(plan, layer.result, columns)
    epilogue, x, rest = Epilogue(ops[-1].result if ops else layer.result, ops), layer.result, list(ops)
    while rest and x.users == {rest[0]: 1} and _take_in_registers(epilogue, layer, rest[0], x, columns, may_add, reads):
        x = rest.pop(0).result
    if rest:
        epilogue.map = Map.of(rest, x, reads)
    return epilogue


def follow_map(plan: Plan, layer: Op, columns: Dim) -> tuple[list[Op], Map | None]:
    """For a kernel that does nothing in registers."""
    ops, reads = _ops_after(plan, layer.result, columns)
    return ops, Map.of(ops, layer.result, reads) if ops else None


def _take_in_registers(
    epilogue: Epilogue, layer: Op, op: Op, x: Value, columns: Dim, may_add: bool, reads: _Reads
) -> bool:
    if op.kind == "reshape":
        return True
    if op.kind == "clamp" and not epilogue.clamp:
        epilogue.clamp = struct(applies=1, low=float(op.attrs["low"]), high=float(op.attrs["high"]))
        return True
    if op.kind != "add" or epilogue.clamp:
        return False
    left, right = op.operands
    term = right if left is x else left
    bias = maps.per_column(term, op.result.type.shape, columns) if len(layer.operands) > 1 else None
    if bias is not None and epilogue.bias is None and regrouping.may_move_terms(layer.operands[1], op.result, bias):
        epilogue.bias = bias
        return True
    addend = reads.get((op, term))
    if may_add and addend and addend.is_plain and not epilogue.addend:
        epilogue.addend = addend
        return True
    return False


def _read_others(plan: Plan, op: Op, inside: set[Value], columns: Dim) -> _Reads | None:
    """How `op` reads its operands that are not `inside`, if a map can."""
    reads = {}
    for value in op.operands:
        if value not in inside and not maps.is_literal(value):
            operand = maps.operand_of(plan, value, op.result.type.shape, columns)
            if operand is None:
                return None
            reads[op, value] = operand
    return reads


def _ops_after(plan: Plan, start: Value, columns: Dim) -> tuple[list[Op], _Reads]:
    """The longest run of ops, in order, that follow from `start` and leave only one value for others to use."""
    ops, inside, waiting, reads, longest = list[Op](), {start}, set(start.users), _Reads(), 0
    while waiting and len(ops) < maps.MOST_OPS:
        op = min(waiting, key=plan.position)
        if not plan.is_free(op, start.block) or not (op.name == "core.reshape" or maps.is_mappable(op)):
            break
        widens = any(x in inside and x.type.shape != op.result.type.shape for x in op.operands)
        more = None if widens and op.kind != "reshape" else _read_others(plan, op, inside, columns)
        if more is None or len({*reads.values(), *more.values()}) > maps.MOST_OPERANDS:
            break
        ops.append(op)
        inside.add(op.result)
        reads |= more
        waiting.remove(op)
        # A reshape costs nothing where it is.
        if not waiting and op.result.type.dtype == F32 and op.kind != "reshape":
            longest = len(ops)
        waiting.update(op.result.users)
    return ops[:longest], reads


def follow_prologue(plan: Plan, x: Value, reader: Op, columns: Dim) -> tuple[list[Op], Map] | None:
    """The elementwise ops that make `x` for `reader` alone."""
    ops, waiting = list[Op](), [x.op] if x.op else []
    while waiting and len(ops) < maps.MOST_OPS:
        op = max(waiting, key=plan.position)
        waiting = [other for other in waiting if other is not op]
        if not plan.is_free(op, reader.block) or not maps.is_mappable(op) or op.result.type.shape != x.type.shape:
            continue
        if all(user in ops or (user is reader and op.result is x) for user in op.result.users):
            ops.insert(0, op)
            waiting += [value.op for value in op.operands if value.op]
    inside, reads = {op.result for op in ops}, _Reads()
    for op in ops:
        more = _read_others(plan, op, inside, columns)
        if more is None:
            return None
        reads |= more
    return (ops, Map.of(ops, None, reads)) if ops and len(set(reads.values())) <= maps.MOST_OPERANDS else None
