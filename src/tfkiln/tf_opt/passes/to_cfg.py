"""`tf.If` and `tf.While` become blocks and `cf` branches."""

from collections.abc import Sequence

from tfkiln.ir import BareType, Block, Module, Op, SymbolRef, TensorType, Value
from tfkiln.ir.dtypes import BOOL
from tfkiln.ir.text.forms.standard import branch
from tfkiln.ir.text.printer import function_types
from tfkiln.tf.emitter import Emitter, types_of


def functional_to_cfg(module: Module) -> None:
    for function in module.functions.values():
        for op in [op for block in function.region.blocks for op in block]:
            if op.name in ("tf.If", "tf.StatelessIf"):
                _convert_if(module, op)
            elif op.name in ("tf.While", "tf.StatelessWhile"):
                _convert_while(module, op)


def _convert_if(module: Module, op: Op) -> None:
    selector, *arguments = op.operands
    arms = [Block(), Block()]
    start, join = _split_at(op, arms)
    for arm, name in zip(arms, ("then_branch", "else_branch"), strict=True):
        emit = Emitter(arm, location=op.location)
        _jump(emit, join, _call(emit, module, op.attrs[name], arguments))
    start.block.insert(branch([(arm, ()) for arm in arms], _truth(start, selector)))
    op.replace(join.arguments)


def _convert_while(module: Module, op: Op) -> None:
    header, body = (Block(function_types(module.functions[op.attrs[name].name])[0]) for name in ("cond", "body"))
    start, done = _split_at(op, [header, body])
    _jump(start, header, op.operands)
    emit = Emitter(header, location=op.location)
    proceed = _truth(emit, _call(emit, module, op.attrs["cond"], header.arguments)[0])
    header.insert(
        branch([(to, emit.retyped(header.arguments, types_of(to.arguments))) for to in (body, done)], proceed)
    )
    emit = Emitter(body, location=op.location)
    _jump(emit, header, _call(emit, module, op.attrs["body"], body.arguments))
    op.replace(done.arguments)


def _split_at(op: Op, between: Sequence[Block]) -> tuple[Emitter, Block]:
    """Move `op` and all after it to a new block, whose arguments are like its results."""
    block, rest = op.block, Block(types_of(op.results))
    ops = block.ops()
    for later in ops[ops.index(op) :]:
        rest.insert(later)
    region = block.region
    assert region is not None
    at = region.blocks.index(block) + 1
    region.blocks[at:at] = [*between, rest]
    for added in (*between, rest):
        added.region = region
    return Emitter(block, location=op.location), rest


def _call(emit: Emitter, module: Module, callee: SymbolRef, arguments: Sequence[Value]) -> list[Value]:
    inputs, outputs = function_types(module.functions[callee.name])
    return emit.op("func.call", emit.retyped(arguments, inputs), outputs, callee=callee).results


def _jump(emit: Emitter, target: Block, values: Sequence[Value]) -> None:
    emit.block.insert(branch([(target, emit.retyped(values, types_of(target.arguments)))]))


def _truth(emit: Emitter, value: Value) -> Value:
    return emit.value("tensor.extract", [emit.value("ToBool", [value], TensorType(BOOL, ()))], BareType(BOOL))
