"""The C for each op that has no regions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.bufferize.memory import stored_shape
from tfkiln.backends.native.codegen.bodies import Body
from tfkiln.backends.native.codegen.chains import ChainFunction
from tfkiln.backends.native.codegen.elements import scalar_form, width_of
from tfkiln.backends.native.codegen.scopes import Scope
from tfkiln.backends.native.codegen.text import string_literal
from tfkiln.backends.native.schedule.nest_ops import chain_of, updates_of
from tfkiln.backends.native.select import KERNEL
from tfkiln.core.elementwise import real_dtype
from tfkiln.ir import Dim, Op, Shape, Value
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import I64

Step = Callable[[Scope, Op], None]
STEPS: dict[str, Step] = {}


def writes(*names: str) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        STEPS.update(dict.fromkeys(names, step))
        return step

    return register


@writes("core.constant")
def _constant(scope: Scope, op: Op) -> None:
    """It is spelt out where it is used."""


@writes(vocabulary.EMPTY, "core.dims")
def _fill(scope: Scope, op: Op) -> None:
    scope.make_room(op.result)
    for at, dim in enumerate(op.attrs.get("values", ())):
        element = scalar_form("cast", op.result.type.dtype, [f"(int64_t){scope.sizes.wrapping(dim)}"], I64)
        scope.lines.add(f"{scope.address(op.result)}[{at}] = {element};")


@writes(vocabulary.VIEW)
def _view(scope: Scope, op: Op) -> None:
    scope.point(op.result, scope.address(op.operands[0], op.attrs["offset"]))


@writes(vocabulary.COPY)
def _copy(scope: Scope, op: Op) -> None:
    scope.make_room(op.result)
    scope.lines.add(f"memcpy({scope.address(op.result)}, {scope.address(op.operands[0])}, {scope.bytes(op.result)});")


@contextmanager
def _view_unless(scope: Scope, condition: str, op: Op, offset: Dim = 0) -> Iterator[None]:
    """The result is a view of the first operand, unless `condition` holds. Then the caller has to compute it."""
    pointer = scope.point(op.result, scope.address(op.operands[0], offset))
    with scope.sizes.scope(f"if ({condition})"):
        scope.reserve(op.result)
        scope.lines.add(f"{pointer} = {scope.memory_of(op.result)};")
        yield


@writes(vocabulary.FITTED)
def _fitted(scope: Scope, op: Op) -> None:
    (x,), result = op.operands, op.result
    if vocabulary.is_scalar(result):
        scope.declare_scalar(result, f"{scope.size(product(x.type.shape))} ? {scope.address(x)}[0] : 0")
        return
    with _view_unless(scope, f"{scope.size(x.type.shape[op.attrs['axis']])} < {scope.size(op.attrs['size'])}", op):
        size = scope.sizes.bytes(stored_shape(result), width_of(result.type.dtype))
        scope.lines.add(f"memset({scope.address(result)}, 0, {size});")


@writes(vocabulary.NEST)
def _nest(scope: Scope, op: Op) -> None:
    if "unless_dense" in op.attrs:
        with _view_unless(scope, _moves_anything(scope, op), op, op.attrs["unless_dense"]):
            _call_chain(scope, op)
        return
    updates, nest = updates_of([op]), chain_of(op).stages[0]
    for result in op.results:
        if result not in updates:
            scope.make_room(result)
        elif vocabulary.is_scalar(result):
            scope.declare_scalar(result, scope.element(updates[result]))
    if nest.extents or nest.scatter:
        _call_chain(scope, op)
        return
    with scope.sizes.scope():
        body = Body(nest, scope, scope.lines)
        body.compute(range(len(nest.nodes)))
        body.store_all(nest.stores)


def _call_chain(scope: Scope, op: Op) -> None:
    function = ChainFunction(chain_of(op), op.attrs["plan"])
    scope.lines.add(function.call(scope.unit.loop(function.text), scope))


def _unless_empty(scope: Scope, sizes: Sequence[Dim], call: str) -> None:
    """An empty tensor's other sizes may be huge. The braces let the stack space of the arguments be used again."""
    condition = " && ".join(f"{scope.size(size)} > 0" for size in sizes if not isinstance(size, int) or size == 0)
    scope.lines.add(f"if ({condition}) {{ {call} }}" if condition else f"{{ {call} }}")


def _moves_anything(scope: Scope, op: Op) -> str:
    (nest,) = chain_of(op).stages
    loops = zip(nest.extents, nest.loads[0].position.strides, nest.stores[0].access.position.strides, strict=True)
    differing = [(extent, ours - theirs) for extent, ours, theirs in loops if ours != theirs]
    return " || ".join(f"({scope.size(extent)} > 1 && {scope.size(gap)} != 0)" for extent, gap in differing) or "0"


@writes(KERNEL)
def _kernel(scope: Scope, op: Op) -> None:
    call, unit = op.attrs["call"], scope.unit
    unit.sources.update(call.sources)
    if vocabulary.IN_PLACE not in op.attrs:
        scope.make_room(op.result)
    operands, results = ([scope.address(value) for value in values] for values in (op.operands, op.results))
    _unless_empty(scope, op.results[0].type.shape, call.render("thread", operands, results, scope.size, unit.map))


def _call_with_layer(scope: Scope, op: Op, function: str, layer: str, **fields: str) -> None:
    listed = ", ".join(f".{name} = {text}" for name, text in fields.items())
    _unless_empty(scope, op.results[0].type.shape, f"{function}(thread, &({layer}){{{listed}}});")


@writes(vocabulary.ORDER)
def _order(scope: Scope, op: Op) -> None:
    (x,), (positions, scratch) = op.operands, op.results
    (*rows, columns), (groups, room, _) = x.type.shape, scratch.type.shape
    scope.unit.sources.add("ordering.c")
    for result in op.results:
        scope.make_room(result)
    sizes = {
        "rows": product(rows),
        "columns": columns,
        "count": positions.type.shape[-1],
        "groups": groups,
        "room": room,
    }
    fields = {name: scope.size(size) for name, size in sizes.items()}
    fields |= {"x": scope.address(x), "positions": scope.address(positions), "scratch": scope.address(scratch)}
    fields |= {"type": f"KILN_ORDER_{x.type.dtype.name.upper()}", "is_descending": str(int(op.attrs["descending"]))}
    _call_with_layer(scope, op, "kiln_order", "kiln_order_layer", **fields)


@writes(vocabulary.FOURIER)
def _fourier(scope: Scope, op: Op) -> None:
    x, roots = op.operands
    scope.unit.sources.add("fourier.c")
    scope.make_room(op.result)
    fields = {"kind": f"KILN_{op.attrs['kind'].upper()}", "half_scratch": str(op.attrs["scratch_floats"] * 4 // 2)}
    fields |= {"rows": scope.size(product(x.type.shape[:-1])), "length": scope.size(roots.type.shape[0])}
    fields |= {"roots": scope.address(roots), "x": scope.address(x), "y": scope.address(op.result)}
    _call_with_layer(scope, op, f"kiln_fourier_{real_dtype(x.type.dtype)}", "kiln_fourier_layer", **fields)


@writes("core.nonzero")
def _nonzero(scope: Scope, op: Op) -> None:
    (mask,), (symbol,) = op.operands, op.binds
    scope.unit.sources.add("ordering.c")
    scope.make_room(op.result)
    found = f"kiln_nonzero({scope.address(mask)}, {scope.size(mask.type.shape[0])}, {scope.address(op.result)})"
    scope.sizes.declare(symbol, found)


@writes("core.size")
def _size(scope: Scope, op: Op) -> None:
    scope.sizes.declare(op.binds[0], f"kiln_size_of({scope.element(op.operands[0])})")


@writes("core.grow")
def _grow(scope: Scope, op: Op) -> None:
    """To exactly the rows asked for. It is the slot that grows in large steps."""
    x, rows = op.operands
    scope.sizes.declare(
        op.binds[0], f"kiln_size_max({scope.size(x.type.shape[0])}, kiln_size_of({scope.element(rows)}))"
    )
    before, after = scope.bytes(x), scope.bytes(op.result)
    scope.reserve(op.result, kept=before)
    scope.lines.add(f"memset((char *){scope.address(op.result)} + {before}, 0, {after} - {before});")


def shown_sizes(scope: Scope, sizes: Dim | Shape) -> str:
    listed, count = (sizes, len(sizes)) if isinstance(sizes, tuple) else ((sizes,), -1)
    return f"{{(int64_t[]){{{', '.join(map(scope.size, listed)) or 0}}}, {count}, 'i', 8}}"


def _shown_tensor(scope: Scope, value: Value) -> str:
    type = value.type
    count = scope.size(product(type.shape)) if type.shape else "-1"
    return f"{{{scope.address(value)}, {count}, '{type.dtype.kind[0]}', {width_of(type.dtype)}}}"


def fail(scope: Scope, status: str, message: str, shown: Sequence[str]) -> None:
    listed = f"(kiln_shown[]){{{', '.join(shown)}}}" if shown else "NULL"
    scope.lines.add(f"return kiln_fail(context, {status}, {string_literal(message)}, {len(shown)}, {listed});")


def _message(op: Op) -> str:
    return f"{str(op.location).replace('{}', '{ }')}: {op.attrs['message']}"


@writes("core.check")
def _check(scope: Scope, op: Op) -> None:
    holds, *shown = op.operands
    with scope.sizes.scope(f"if (!{scope.element(holds)})"):
        fail(scope, "KILN_CHECK_FAILED", _message(op), [_shown_tensor(scope, value) for value in shown])


@writes("core.require")
def _require(scope: Scope, op: Op) -> None:
    left, right = op.attrs["left"], op.attrs["right"]
    is_equality = op.attrs["relation"] == "=="
    broken = scope.sizes.is_nonzero(left - right) if is_equality else f"{scope.size(left)} > {scope.size(right)}"
    with scope.sizes.scope(f"if ({broken})"):
        fail(scope, "KILN_CHECK_FAILED", _message(op), [shown_sizes(scope, sizes) for sizes in op.attrs["shown"]])
