"""Reductions over datasets become loops, where lists and variables compile as they do in any other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tfkiln.ir import Block, Function, Module, Op, PartialShape, SymbolRef, TensorType, Value
from tfkiln.ir.dtypes import BOOL, RESOURCE, VARIANT
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.vocabulary import attributes

_FLAG = TensorType(BOOL, ())


@dataclass(frozen=True)
class _Stage:
    """A ReduceDataset, a ScanDataset or a TakeWhileDataset."""

    op: Op
    function: Function
    initial: Sequence[Value]
    captured: Sequence[Value]

    @staticmethod
    def of(op: Op, module: Module) -> "_Stage":
        count = len(attributes(op).get("Tstate", ()))
        function = module.functions[op.attrs["predicate" if op.kind == "TakeWhileDataset" else "f"].name]
        return _Stage(op, function, op.operands[1 : 1 + count], op.operands[1 + count :])

    def apply(self, emit: Emitter, state: Sequence[Value], element: Sequence[Value]) -> list[Value]:
        operands, types = [*state, *element, *self.captured], types_of(self.function.results)
        return emit.op("func.call", operands, types, callee=SymbolRef(self.function.name)).results

    @property
    def element_types(self) -> list[TensorType]:
        source = self.op.operands[0].op
        if source and "output_shapes" in source.attrs and "output_types" in source.attrs:
            pairs = zip(source.attrs["output_types"], source.attrs["output_shapes"], strict=True)
            return [TensorType(dtype, shape.dims) for dtype, shape in pairs]
        arguments = self.function.arguments
        return types_of(arguments[len(self.initial) : len(arguments) - len(self.captured)])


def reductions_to_loops(module: Module) -> None:
    """Turn `for x in dataset` into one loop over an iterator.

    TensorFlow traces it as a scan, perhaps a take_while, and a reduce. A reduction of plain tensors is left to the
    host, which has a kernel for it.
    """
    for op in module.walk():
        if op.name == "tf.ReduceDataset":
            stages = _stages_ending_at(op, module)
            if any(value.type.dtype.kind == "opaque" for stage in stages for value in stage.op.operands[1:]):
                op.replace(_loop(Emitter.ahead_of(op), stages))
                for stage in stages[-2::-1]:
                    stage.op.erase()


def _stages_ending_at(reduction: Op, module: Module) -> list[_Stage]:
    ops = [reduction]
    while (source := ops[0].operands[0].producer("tf.ScanDataset", "tf.TakeWhileDataset")) is not None:
        if source.result.users != {ops[0]: 1}:
            break
        ops.insert(0, source)
    return [_Stage.of(op, module) for op in ops]


def _loop(emit: Emitter, stages: Sequence[_Stage]) -> list[Value]:
    types = stages[0].element_types
    layout = {
        "output_types": tuple(t.dtype for t in types),
        "output_shapes": tuple(PartialShape(t.dims) for t in types),
    }
    iterator = emit.value("AnonymousIteratorV3", [], TensorType(RESOURCE, ()), **layout)
    emit.op("MakeIterator", [stages[0].op.operands[0], iterator])
    initial = [emit.constant(True, BOOL), *(value for stage in stages for value in stage.initial)]
    condition, body = Block(types_of(initial)), Block(types_of(initial))
    Emitter(condition, location=emit.location).op("Yield", condition.arguments[:1])

    def take(arm: Emitter) -> list[Value]:
        return _pass_through(
            arm, stages, body.arguments[1:], arm.op("OptionalGetValue", [optional], types, **layout).results
        )

    in_body = Emitter(body, location=emit.location)
    optional = in_body.value("IteratorGetNextAsOptional", [iterator], TensorType(VARIANT, ()), **layout)
    in_body.op(
        "Yield", _or_stop(in_body, in_body.value("OptionalHasValue", [optional], _FLAG), take, body.arguments[1:])
    )
    loop = emit.op("WhileRegion", initial, types_of(initial), [condition, body], is_stateless=False)
    return loop.results[len(initial) - len(stages[-1].initial) :]


def _pass_through(
    emit: Emitter, stages: Sequence[_Stage], state: Sequence[Value], element: Sequence[Value]
) -> list[Value]:
    """Pass one element through `stages`. Gives whether to go on, then the new state of them all."""
    if not stages:
        return [emit.constant(True, BOOL)]
    stage, count = stages[0], len(stages[0].initial)
    results = stage.apply(emit, state[:count], element)
    if stage.op.kind == "TakeWhileDataset":
        return _or_stop(emit, results[0], lambda arm: _pass_through(arm, stages[1:], state, element), state)
    goes_on, *later = _pass_through(emit, stages[1:], state[count:], results[count:])
    return [goes_on, *results[:count], *later]


def _or_stop(emit: Emitter, holds: Value, go: Callable[[Emitter], list[Value]], state: Sequence[Value]) -> list[Value]:
    then, otherwise = (Emitter(Block(), location=emit.location) for _ in range(2))
    then.op("Yield", go(then))
    otherwise.op("Yield", [otherwise.constant(False, BOOL), *state])
    arms = then.block, otherwise.block
    return emit.op("IfRegion", [holds], [_FLAG, *types_of(state)], arms, is_stateless=False).results
