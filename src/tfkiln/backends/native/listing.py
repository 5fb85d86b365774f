"""Loop nests and kernel calls as pseudo-code, for people who read the IR between the native passes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfkiln.backends.native import select, vocabulary
from tfkiln.backends.native.schedule.nest_ops import chain_of
from tfkiln.backends.native.schedule.nests import FOLDS, Nest, Node, Position, Store
from tfkiln.backends.native.schedule.schedules import Plan
from tfkiln.backends.native.text.calls import CHECKED_TEXT_CALL, TEXT_CALL, Address, Literal
from tfkiln.ir import Dim, Op, Symbolic, Value

_Namer = Callable[[Value], str]


def describe(op: Op, name_of: _Namer) -> list[str]:
    """The lines that stand for the attributes of a nest or of a kernel call. Other ops have none."""
    if op.name == select.KERNEL:
        operands, results = ([name_of(value) for value in values] for values in (op.operands, op.results))
        return [op.attrs["call"].render("thread", operands, results, str, str)]
    if op.name in (TEXT_CALL, CHECKED_TEXT_CALL):
        arguments = (_text_argument(argument, op, name_of) for argument in op.attrs["arguments"])
        return [f"{op.attrs['function']}({', '.join([name_of(op.operands[0]), *arguments])});"]
    return list(_chain(op, name_of)) if op.name == vocabulary.NEST else []


def _text_argument(argument: object, op: Op, name_of: _Namer) -> str:
    if isinstance(argument, Address):
        return name_of(op.results[argument.index] if argument.is_result else op.operands[argument.index])
    if isinstance(argument, Literal):
        return f"({argument.type}){{{', '.join(_text_argument(item, op, name_of) for item in argument.items)}}}"
    return str(argument)


def _chain(op: Op, name_of: _Namer) -> Iterator[str]:
    chain, plan = chain_of(op), op.attrs.get("plan")
    local_names = {value: f"local{number}" for number, (value, _) in enumerate(chain.locals)}
    for operand, result in zip(op.operands, vocabulary.aliased_results(op), strict=False):
        yield f"{name_of(result)} starts as {name_of(operand)}"
    if chain.shared:
        yield f"the nests share the loops up to i{chain.shared - 1}, in tiles of {chain.tile}"
    for index, nest in enumerate(chain.stages):
        yield _header(nest) + (_schedule(plan, index) if plan else "")
        for line in _body(nest, lambda value: local_names.get(value) or name_of(value)):
            yield f"  {line}"


def _header(nest: Nest) -> str:
    loops = [f"i{loop} < {extent}" for loop, extent in enumerate(nest.extents)]
    kept, folded = ", ".join(loops[: nest.kept]), ", ".join(loops[nest.kept :])
    return (f"for {kept}" if kept else "once") + (f", folding {folded}:" if folded else ":")


def _schedule(plan: Plan, index: int) -> str:
    schedule = plan.schedules[index]
    choices = []
    if list(schedule.order) != sorted(schedule.order):
        choices.append("order " + " ".join(f"i{loop}" for loop in schedule.order))
    if plan.parallel and index == 0:
        choices.append("parallel " + " ".join(f"i{loop}" for loop in plan.parallel))
    choices += [f"tile i{loop} by {size}" for loop, size in schedule.tiles.items()]
    if schedule.block:
        choices.append(f"fold in blocks of {schedule.block}")
    choices += [f"unroll i{loop} by {count}" for loop, count in schedule.unroll.items()]
    if schedule.vector is not None:
        choices.append(f"vectorise i{schedule.vector}")
    return f"  [{', '.join(choices)}]" if choices else ""


def _body(nest: Nest, name_of: _Namer) -> Iterator[str]:
    for number, node in enumerate(nest.nodes):
        yield f"t{number} = {_node(node, name_of)}"
    for store in nest.stores:
        yield _store(store, name_of)


def _node(node: Node, name_of: _Namer) -> str:
    operands = [f"t{operand}" for operand in node.operands]
    if node.position is not None:
        position = _position(node.position, operands)
        return f"{name_of(node.detail)}[{position}]" if node.kind == "load" else position
    if node.kind == "literal":
        return str(np.frombuffer(node.detail, node.dtype.numpy)[0])
    if node.kind == "row":
        return f"clamp({operands[0]}, 0, {node.detail - 1})"
    if node.kind in ("cast", "bitcast"):
        return f"{node.kind}({operands[0]}, {node.dtype})"
    kind = f"{node.kind}_{node.detail}" if node.kind in FOLDS else node.kind
    return f"{kind}({', '.join(operands)})"


def _store(store: Store, name_of: _Namer) -> str:
    value, position = store.access
    place, stored = _position(position), f"t{store.node}"
    if store.scatter:
        place = f"{_scaled(store.scatter.stride, f't{store.scatter.picked}')} + {place}"
        stored = stored if store.scatter.combine == "set" else f"{store.scatter.combine}(itself, {stored})"
    condition = "" if store.room == 0 else f" if {store.room} >= 0"
    return f"{name_of(value)}[{place}] = {stored}{condition}"


def _position(position: Position, rows: Sequence[str] = ()) -> str:
    terms = [_scaled(stride, f"i{loop}") for loop, stride in enumerate(position.strides) if stride != 0]
    terms += [_scaled(stride, row) for stride, row in zip(position.rows, rows, strict=False)]
    if position.offset != 0 or not terms:
        terms.append(str(position.offset))
    return " + ".join(terms)


def _scaled(stride: Dim, index: str) -> str:
    if stride == 1:
        return index
    return f"({stride})*{index}" if isinstance(stride, Symbolic) and not stride.atom else f"{stride}*{index}"
