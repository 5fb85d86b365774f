"""TensorFlow 1's tensor arrays and stacks become lists, held in variables that last no longer than their block."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from tfkiln.ir import OPEN, DType, Function, Op, PartialShape, TensorType, Value
from tfkiln.ir.dtypes import BOOL, F32, I32, RESOURCE, STRING, VARIANT
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.state.array_checks import may_repeat
from tfkiln.tf.state.lifting import ASSIGN, READ, forward_accesses, lift_all
from tfkiln.tf.state.saved_handles import merge_saved_copies, partner

_LIST, _INDEX, _SHAPE = TensorType(VARIANT, ()), TensorType(I32, ()), TensorType(I32, (OPEN,))
_ANY_SHAPE = PartialShape(None)
_ARRAY_OP = re.compile(r"tf\.TensorArray(|Read|Write|Gather|Scatter|Concat|Split|Size|Close|Grad|Pack|Unpack)(V2|V3)?")
_WRITES, _READS = ("Write", "Scatter", "Split", "Unpack"), ("Read", "Gather", "Concat", "Pack")
_STACK_USES = ("tf.StackPushV2", "tf.StackPopV2", "tf.StackCloseV2")


@dataclass
class _Local:
    """A variable that holds a list. A gradient's list takes the shapes of its unset elements from that of `primal`."""

    handle: Value
    dtype: DType
    may_grow: bool = False
    primal: _Local | None = None
    gradients: dict[str, _Local] = field(default_factory=dict)

    @staticmethod
    def holding(emit: Emitter, contents: Value, dtype: DType, may_grow: bool = False) -> _Local:
        local = _Local(emit.value("VarHandleOp", [], TensorType(RESOURCE, ())), dtype, may_grow)
        local.write(emit, contents)
        return local

    def read(self, emit: Emitter) -> Value:
        return emit.value(READ, [self.handle], _LIST)

    def write(self, emit: Emitter, contents: Value) -> None:
        emit.op(ASSIGN, [self.handle, contents])

    def length(self, emit: Emitter) -> Value:
        return emit.value("TensorListLength", [self.read(emit)], _INDEX)

    def item(self, emit: Emitter, index: Value, like: Value | None = None) -> Value:
        shape = emit.value("Shape", [like], _SHAPE) if like else _shape(emit, _ANY_SHAPE)
        return emit.value("TensorListGetItem", [self.read(emit), index, shape], TensorType(self.dtype))

    def add(self, emit: Emitter, other: Value) -> Value:
        return emit.value("AddN", [self.read(emit), other], _LIST)

    def whole(self, emit: Emitter) -> Value:
        """The list, with zeros of the right shapes wherever a gradient has not been written."""
        return (
            self.add(emit, emit.value("ZerosLike", [self.primal.read(emit)], _LIST)) if self.primal else self.read(emit)
        )


def decompose_stacks(function: Function) -> None:
    """Turn each stack into a list.

    A stack is left as it is if its handle is passed on, other than by being captured in a region.
    """
    stacks = []
    for op in function.walk():
        if op.name == "tf.StackV2" and all(user.name in _STACK_USES for user in op.result.users):
            emit = Emitter.ahead_of(op)
            dtype = op.attrs["elem_type"]
            empty = emit.value(
                "EmptyTensorList", [_shape(emit, _ANY_SHAPE), op.operands[0]], _LIST, element_dtype=dtype
            )
            stacks.append(_Local.holding(emit, empty, dtype))
            for user in list(op.result.users):
                user.replace(_stack_op(Emitter.ahead_of(user), user, stacks[-1]))
            op.erase()
    _dissolve(function, stacks)


def _stack_op(emit: Emitter, op: Op, stack: _Local) -> list[Value]:
    if op.kind == "StackPushV2":
        stack.write(emit, emit.value("TensorListPushBack", [stack.read(emit), op.operands[1]], _LIST))
        return [op.operands[1]]
    if op.kind == "StackCloseV2":
        return []
    operands = [stack.read(emit), _shape(emit, _ANY_SHAPE)]
    rest, item = emit.op("TensorListPopBack", operands, [_LIST, op.result.type], element_dtype=stack.dtype).results
    stack.write(emit, rest)
    return [item]


def decompose_tensor_arrays(function: Function) -> None:
    """Turn each TensorArray, and its gradients, into lists.

    An array is left as it is if its handle is passed to anything but a gradient. This runs before `decompose_stacks`.
    """
    arrays: dict[Value, _Local] = {}
    makers = []
    counters: dict[Op, tuple[_Local, str]] = {}
    for op in function.walk():
        action = _action(op)
        if action == "" and _stays_local(op.results[0]):
            arrays[op.results[0]] = _reserved(op)
            counters |= _counters(op)
            makers.append(op)
        elif action == "Grad" and op.operands[0] in arrays:
            arrays[op.results[0]] = _gradient(op, arrays[op.operands[0]])
            makers.append(op)
        elif action and op.operands[0] in arrays:
            emit, array = Emitter.ahead_of(op), arrays[op.operands[0]]
            results = _array_op(emit, op, action, array)
            if op in counters:
                _count_uses(emit, op, action, array, *counters[op])
            op.replace(results)
        elif op.name == "tf.StackPopV2" and (push := partner(op)) and push.operands[1] in arrays:
            copy = _saved_for_gradient(push, op, arrays[push.operands[1]])
            arrays[copy.handle] = copy
    for op in reversed(makers):
        for flow in op.results[1:]:
            flow.replace_uses(Emitter.ahead_of(op).constant(0, F32))
        op.erase()
    _dissolve(function, [*arrays.values(), *(counts for counts, _ in counters.values())])


def _action(op: Op) -> str | None:
    """What an op does to an array, in any of the op's three versions. The empty string means that it makes one."""
    match = _ARRAY_OP.fullmatch(op.name)
    return match[1] if match else None


def _stays_local(handle: Value) -> bool:
    pops = merge_saved_copies(handle)
    if pops is None:
        return False
    sources = [{user.attrs["source"] for user in pop.result.users if _action(user) == "Grad"} for pop in pops]
    if sum(map(len, sources)) > len(set[str]().union(*sources)):
        return False  # Two copies would each have a part of one gradient.
    users = [user for user in handle.users if user.name != "tf.StackPushV2"]
    return all(map(_is_array_op, [*users, *(user for pop in pops for user in pop.result.users)]))


def _is_array_op(op: Op) -> bool:
    return all(map(_is_array_op, op.results[0].users)) if _action(op) == "Grad" else bool(_action(op))


def _reserved(op: Op) -> _Local:
    emit, attrs = Emitter.ahead_of(op), vocabulary.attributes(op)
    operands = [_shape(emit, attrs["element_shape"]), op.operands[0]]
    reserved = emit.value("TensorListReserve", operands, _LIST, element_dtype=attrs["dtype"])
    return _Local.holding(emit, reserved, attrs["dtype"], attrs["dynamic_size"])


def _counters(maker: Op) -> dict[Op, tuple[_Local, str]]:
    """For the uses of an array that might touch an element twice: a list of counts, and what TensorFlow then says."""
    rules = {_WRITES: "a TensorArray's element is written twice"}
    if vocabulary.attributes(maker)["clear_after_read"]:
        rules[_READS] = "a TensorArray's element is read twice, which needs clear_after_read=False"
    emit, found = Emitter.ahead_of(maker), dict[Op, tuple[_Local, str]]()
    for actions, message in rules.items():
        uses = [user for user in maker.results[0].users if _action(user) in actions]
        if may_repeat(maker, uses):
            operands = [_shape(emit, PartialShape(())), maker.operands[0]]
            zeros = emit.value("TensorListReserve", operands, _LIST, element_dtype=I32)
            found |= dict.fromkeys(uses, (_Local.holding(emit, zeros, I32), message))
    return found


def _count_uses(emit: Emitter, op: Op, action: str, array: _Local, counts: _Local, message: str) -> None:
    length, numbers, one = array.length(emit), TensorType(I32), emit.constant(1)
    if array.may_grow:
        counts.write(emit, emit.value("TensorListResize", [counts.read(emit), length], _LIST))
    if action in ("Read", "Write"):
        counts.write(emit, _accumulated(emit, "Write", counts, op.operands[1], one))
        most = counts.item(emit, op.operands[1])
    else:
        is_listed = action in ("Gather", "Scatter")
        indices = op.operands[1] if is_listed else emit.value("Range", [emit.constant(0), length, one], numbers)
        counts.write(emit, _accumulated(emit, "Scatter", counts, indices, emit.value("OnesLike", [indices], numbers)))
        stacked = emit.value("TensorListStack", [counts.read(emit), _shape(emit, PartialShape(()))], numbers)
        most = emit.value("Max", [stacked, emit.constant(0)], numbers)
    is_once = emit.value("LessEqual", [most, one], TensorType(BOOL, ()))
    emit.op("Assert", [is_once, emit.constant(message.encode(), STRING)])


def _saved_for_gradient(push: Op, pop: Op, array: _Local) -> _Local:
    """Where a loop saves the handle of each iteration's array, save what the array holds at the iteration's end."""
    stack, end = push.operands[0], push.block.terminator
    assert stack.op
    stack.op.attrs["elem_type"] = VARIANT
    push.set_operands([stack, array.read(Emitter.ahead_of(end))])
    push.block.insert(push, end)
    emit = Emitter.behind(pop)
    copy = _Local.holding(emit, emit.value("StackPopV2", [stack], _LIST), array.dtype, array.may_grow)
    pop.replace([copy.handle])
    return copy


def _gradient(op: Op, array: _Local) -> _Local:
    """An array has one gradient for each `source`, however often that is asked for."""
    source, maker = op.attrs["source"], array.handle.op
    assert maker and maker.next
    if source not in array.gradients:
        emit = Emitter.behind(maker.next)
        operands = [_shape(emit, _ANY_SHAPE), array.length(emit)]
        unset = emit.value("TensorListReserve", operands, _LIST, element_dtype=array.dtype)
        array.gradients[source] = replace(_Local.holding(emit, unset, array.dtype), primal=array.primal or array)
    gradient, emit = array.gradients[source], Emitter.ahead_of(op)
    if (array.primal or array).may_grow:
        gradient.write(emit, emit.value("TensorListResize", [gradient.read(emit), array.length(emit)], _LIST))
    return gradient


def _array_op(emit: Emitter, op: Op, action: str, array: _Local) -> list[Value]:
    """An op's last operand is a flow, which only orders ops. The ops that write give it back as a result."""
    operands, attrs, types = op.operands[1:-1], vocabulary.attributes(op), types_of(op.results)
    match action:
        case "Close":
            return []
        case "Size":
            return [array.length(emit)]
        case "Read":
            return [array.item(emit, operands[0], array.primal.item(emit, operands[0]) if array.primal else None)]
        case "Gather" | "Pack":
            shape = _shape(emit, attrs["element_shape"])
            kind = "TensorListGather" if operands else "TensorListStack"
            return emit.op(kind, [array.whole(emit), *operands, shape], types).results
        case "Concat":
            rest = attrs["element_shape_except0"].dims
            whole = PartialShape(None if rest is None else (OPEN, *rest))
            return emit.op("TensorListConcat", [array.whole(emit)], types, element_shape=whole).results
    write = _accumulated if array.primal else _written
    array.write(emit, write(emit, action, array, *operands))
    return [op.operands[-1]]


def _written(emit: Emitter, action: str, array: _Local, *operands: Value) -> Value:
    if action == "Write":
        growth = {"resize_if_index_out_of_bounds": array.may_grow}
        return emit.value("TensorListSetItem", [array.read(emit), *operands], _LIST, **growth)
    if action == "Scatter":
        operands = array.read(emit), operands[1], operands[0]
        return emit.value("TensorListScatterIntoExistingList", operands, _LIST, _fixed_size=not array.may_grow)
    pieces = _pieces(emit, *operands)
    if not array.may_grow:
        counts = [array.length(emit), emit.value("TensorListLength", [pieces], _INDEX)]
        emit.op("Assert", [emit.value("Equal", counts, TensorType(BOOL, ())), *counts])
    return pieces


def _accumulated(emit: Emitter, action: str, gradient: _Local, *operands: Value) -> Value:
    element = TensorType(gradient.dtype)
    if action == "Write":
        index, item = operands
        total = emit.value("AddN", [gradient.item(emit, index, item), item], element)
        return emit.value("TensorListSetItem", [gradient.read(emit), index, total], _LIST)
    if action == "Scatter":
        operands = (emit.value("UnsortedSegmentSum", [operands[1], operands[0], gradient.length(emit)], element),)
    return gradient.add(emit, _pieces(emit, *operands))


def _pieces(emit: Emitter, whole: Value, *lengths: Value) -> Value:
    kind = "TensorListSplit" if lengths else "TensorListFromTensor"
    return emit.value(kind, [whole, _shape(emit, _ANY_SHAPE), *lengths], _LIST)


def _shape(emit: Emitter, shape: PartialShape) -> Value:
    return emit.constant(-1 if shape.dims is None else [-1 if dim == OPEN else dim for dim in shape.dims])


def _dissolve(function: Function, variables: list[_Local]) -> None:
    handles = dict.fromkeys(variable.handle for variable in variables)
    lift_all(function, handles)
    for block in dict.fromkeys(handle.block for handle in handles):
        for accesses in forward_accesses(block, handles).values():
            accesses.dissolve(None)
    for handle in handles:
        assert handle.op
        handle.op.erase()
