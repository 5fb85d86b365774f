"""Blocks and `cf` branches become `tf.IfRegion` and `tf.WhileRegion`, which the rest of the compiler works on."""

from collections import Counter
from collections.abc import Sequence

from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Function, Op, Region, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.text.forms.standard import branch, edges_of
from tfkiln.tf.emitter import Emitter, types_of

Edge = tuple[Block, Sequence[Value]]


def cfg_to_regions(function: Function) -> None:
    """Collapse chains, diamonds and loops with one exit, until a single block is left."""
    region = function.region
    _join_returns(region)
    while True:
        _drop_unreachable(region)
        entries = Counter(target for block in region.blocks for target, _ in _edges(block))
        if not entries:
            return
        if not any(rule(block, entries) for rule in (_chain, _loop, _diamond) for block in region.blocks):
            raise UnsupportedError(
                f"the branches in @{function.name} do not nest as ifs and loops with one exit.",
                "Write them with tf.If and tf.While.",
            )


def _edges(block: Block) -> list[Edge]:
    return edges_of(block.terminator) if block.terminator.name in ("cf.br", "cf.cond_br") else []


def _jump_instead(block: Block, target: Block, values: Sequence[Value]) -> None:
    block.terminator.erase()
    block.insert(branch([(target, values)]))


def _join_returns(region: Region) -> None:
    returning = [block for block in region.blocks if block.terminator.name == "func.return"]
    if len(returning) > 1:
        exit = region.add(Block(types_of(returning[0].yielded)))
        exit.insert(Op("func.return", exit.arguments))
        for block in returning:
            _jump_instead(block, exit, block.yielded)


def _drop_unreachable(region: Region) -> None:
    reached = [region.block]
    for block in reached:
        reached += {target: None for target, _ in _edges(block) if target not in reached}
    for block in region.blocks:
        if block not in reached:
            block.discard()
    region.blocks = reached


def _move(edge: Edge, into: Block) -> None:
    """Append the ops of the block that only `edge` leads to."""
    source, values = edge
    for argument, value in zip(source.arguments, values, strict=True):
        argument.replace_uses(value)
    for op in source:
        into.insert(op)


def _chain(block: Block, entries: Counter[Block]) -> bool:
    edges = _edges(block)
    if len(edges) != 1 or entries[edges[0][0]] != 1 or edges[0][0] is block:
        return False
    block.terminator.erase()
    _move(edges[0], block)
    return True


def _destination(edge: Edge, entries: Counter[Block]) -> Block:
    """Where `edge` leads, skipping a block that nothing else enters and that branches unconditionally."""
    onward = _edges(edge[0])
    return onward[0][0] if entries[edge[0]] == 1 and len(onward) == 1 else edge[0]


def _follow(edge: Edge, destination: Block, into: Block) -> Sequence[Value]:
    """Append what runs on the way to `destination`, and give the values that arrive there."""
    if edge[0] is destination:
        return edge[1]
    _move(edge, into)
    values = into.yielded
    into.terminator.erase()
    return values


def _diamond(block: Block, entries: Counter[Block]) -> bool:
    edges = _edges(block)
    joins = {_destination(edge, entries) for edge in edges}
    if len(edges) != 2 or len(joins) != 1:
        return False
    join, arms = joins.pop(), [Block(), Block()]
    for edge, arm in zip(edges, arms, strict=True):
        arm.insert(Op("tf.Yield", _follow(edge, join, arm)))
    emit = Emitter.ahead_of(block.terminator)
    choice = emit.op("IfRegion", block.yielded[:1], types_of(join.arguments), arms, is_stateless=False)
    _jump_instead(block, join, choice.results)
    return True


def _loop(header: Block, entries: Counter[Block]) -> bool:
    """The header runs once ahead of the loop and again at the end of each iteration. The loop carries its values."""
    edges = _edges(header)
    returning = [_destination(edge, entries) is header for edge in edges]
    if sorted(returning) != [False, True]:
        return False
    back, (exit, _) = edges if returning[0] else reversed(edges)
    jump, ops = header.terminator, header.ops()[:-1]
    inside = {inner for op in ops for inner in op.walk()}
    defined = [*header.arguments, *(result for op in ops for result in op.results)]
    carried = list(dict.fromkeys([jump.operands[0], *(value for value in defined if value.users.keys() - inside)]))

    condition, body = Block(types_of(carried)), Block(types_of(carried))
    proceed = condition.arguments[0]
    if not returning[0]:
        proceed = Emitter(condition).value("LogicalNot", [proceed], proceed.type)
    condition.insert(Op("tf.Yield", [proceed]))
    passed = _follow(back, header, body)
    current = dict(zip(carried, body.arguments, strict=True))
    for op in body.walk():
        op.set_operands([current.get(value, value) for value in op.operands])
    again = Cloner(
        {argument: current.get(value, value) for argument, value in zip(header.arguments, passed, strict=True)}
    )
    again.inline(header, body)
    body.insert(Op("tf.Yield", [again[value] for value in carried]))

    loop = Emitter.ahead_of(jump).op("WhileRegion", carried, types_of(carried), [condition, body], is_stateless=False)
    for value, result in zip(carried, loop.results, strict=True):
        for user in [user for user in value.users if value in defined and user not in inside and user is not loop]:
            user.replace_operand(value, result)
    _jump_instead(header, exit, edges_of(jump)[returning.index(False)][1])
    return True
