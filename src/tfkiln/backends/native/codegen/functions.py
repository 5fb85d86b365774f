"""Functions, loops and branches as C."""

from collections.abc import Sequence

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.bufferize.memory import FIRST_SLOT, MemoryPlan
from tfkiln.backends.native.codegen.elements import c_type
from tfkiln.backends.native.codegen.host_calls import write_host_call
from tfkiln.backends.native.codegen.scopes import Scope
from tfkiln.backends.native.codegen.steps import STEPS, fail, shown_sizes, writes
from tfkiln.backends.native.codegen.text import comment
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.backends.native.schedule.nest_ops import chain_of
from tfkiln.backends.native.select import KERNEL, scratch_floats
from tfkiln.backends.native.text.steps import TEXT_STEPS
from tfkiln.ir import Block, Function, Op, Role, Value
from tfkiln.ir.dependencies import symbol_sources, symbols_used, values_used
from tfkiln.ir.dims import product
from tfkiln.passes.partition.host_calls import HOST_CALL

_AT_HAND = ("kiln_slot *const slots = context->slots;", "const void *const *const constants = context->constants;")
_POLL = "KILN_TRY(kiln_poll(context));"
_BRIEF_ELEMENTS, _BRIEF_ITERATIONS = 1 << 14, 256

STEPS[HOST_CALL] = write_host_call
STEPS.update(TEXT_STEPS)


def write_function(unit: Unit, name: str, function: Function, memory: MemoryPlan, labels: Sequence[str]) -> None:
    """Add a `kiln_routine` to `unit`. `labels` name its arguments in messages."""
    scope = Scope(unit, memory)
    unit.slot_count = max(unit.slot_count, memory.slot_count)
    with scope.sizes.scope(
        f"KILN_API kiln_status {name}(kiln_context *context, const kiln_tensor *inputs, kiln_tensor *outputs)"
    ):
        scope.lines.add(*_AT_HAND, "kiln_thread thread[1];")
        scope.lines.add(*(f"void *result{index} = NULL;" for index in memory.direct_results))
        _take_inputs(scope, function.arguments, labels)
        scope.lines.add(f"KILN_TRY(kiln_begin(context, {scope.size(scratch_floats(function))}, thread));")
        if memory.packed_bytes:
            scope.lines.add(f"KILN_TRY(kiln_reserve(context, {FIRST_SLOT}, {memory.packed_bytes}, 0));")
        _write_block(scope, function.body)
        for at, result in enumerate(function.results):
            scope.lines.add(f"outputs[{at}].data = {scope.address(result)};")
            for axis, dim in enumerate(result.type.shape):
                scope.lines.add(f"outputs[{at}].shape[{axis}] = {scope.size(dim)};")
        scope.lines.add("return KILN_OK;")
    unit.functions.append(str(scope.lines))


def _take_inputs(scope: Scope, arguments: Sequence[Value], labels: Sequence[str]) -> None:
    for symbol, (argument, axis) in symbol_sources(arguments).items():
        scope.sizes.declare(symbol, f"kiln_size_of(inputs[{argument.index}].shape[{axis}])")
    for at, (argument, label) in enumerate(zip(arguments, labels, strict=True)):
        shape = argument.type.shape
        if wrong := " || ".join(f"inputs[{at}].shape[{axis}] != {scope.size(dim)}" for axis, dim in enumerate(shape)):
            with scope.sizes.scope(f"if ({wrong})"):
                shown = [f"{{inputs[{at}].shape, {len(shape)}, 'i', 8}}", shown_sizes(scope, shape)]
                fail(
                    scope, "KILN_BAD_ARGUMENT", label.replace("{}", "{ }") + " has shape {}, where {} is needed", shown
                )
        if vocabulary.is_scalar(argument):
            scope.declare_scalar(argument, f"*(const {c_type(argument.type.dtype)} *)inputs[{at}].data")
        else:
            scope.point(argument, f"inputs[{at}].data")


def _write_block(scope: Scope, block: Block) -> None:
    unit = scope.unit
    for op in block.ops()[:-1]:
        work = _work_of(op)
        if work:
            scope.lines.add(comment(str(op.location)))
        started = work and unit.is_timed and scope.variable("const double", "kiln_now()")
        STEPS[op.name](scope, op)
        if started:
            scope.lines.add(f"context->seconds[{len(unit.steps)}] += kiln_now() - {started};")
            unit.steps.append((op.location, f"{work} -> {', '.join(str(result.type) for result in op.results)}"))


def _work_of(op: Op) -> str:
    """What an op does, if that can take any time."""
    if op.name == KERNEL:
        first, *named = (name.removeprefix("kiln_") for name in op.attrs["call"].functions)
        return f"{first}({' '.join(named)})" if named else str(first)
    if op.name in TEXT_STEPS:
        return str(op.attrs.get("function", "")).removeprefix("kiln_")
    if op.name == vocabulary.NEST and chain_of(op).stages[0].extents:
        return f"loop({'; '.join(stage.summary for stage in chain_of(op).stages)})"
    return (
        op.kind
        if op.name in (vocabulary.COPY, vocabulary.ORDER, vocabulary.FOURIER, "core.nonzero", "core.grow")
        else ""
    )


def _sizes_passed(scope: Scope, op: Op, sources: Sequence[Value], targets: Sequence[Value]) -> dict[str, str]:
    """What each symbol that `op` binds becomes when `sources` are passed to `targets`."""
    places = symbol_sources(targets)
    return {
        symbol: scope.size(sources[targets.index(target)].type.shape[axis])
        for symbol, (target, axis) in places.items()
        if symbol in op.binds
    }


def _hand_over(scope: Scope, op: Op, block: Block) -> None:
    """Give what `block` yields to its aliased_results, all at once."""
    sources, targets = block.yielded, vocabulary.aliased_results(block.terminator)
    moves = [
        ("int64_t", scope.sizes.variable(symbol), size)
        for symbol, size in _sizes_passed(scope, op, sources, targets).items()
    ]
    moves += [
        (c_type(target.type.dtype), scope.element(target), scope.element(source))
        for source, target in zip(sources, targets, strict=True)
        if vocabulary.is_scalar(target)
    ]
    scope.lines.add(*[f"{to} = {scope.variable(f'const {type}', value)};" for type, to, value in moves])
    for first, second in scope.memory.exchanges[block.terminator]:
        scope.lines.add(f"kiln_swap(&slots[{first.slot}], &slots[{second.slot}]);")


@writes("core.while")
def _loop(scope: Scope, op: Op) -> None:
    condition, body = op.blocks
    for symbol, size in _sizes_passed(scope, op, op.operands, body.arguments).items():
        scope.sizes.declare(symbol, size)
    for initial, *carried in zip(op.operands, body.arguments, condition.arguments, op.results, strict=True):
        if vocabulary.is_scalar(carried[0]):
            scope.declare_scalar(carried[0], scope.element(initial), *carried[1:])
    if _is_brief(op):
        head, poll = "for (unsigned iteration = 1;; iteration++)", f"if (iteration % {_BRIEF_ITERATIONS} == 0) {_POLL}"
    else:
        head, poll = "for (;;)", _POLL
    with scope.sizes.scope(head):
        scope.lines.add(poll)
        _write_block(scope, condition)
        scope.lines.add(f"if (!{scope.element(condition.yielded[0])}) break;")
        _write_block(scope, body)
        _hand_over(scope, op, body)


def _is_brief(loop: Op) -> bool:
    """Whether an iteration may be so short that polling for cancellation in each would slow the loop down."""
    inner = [op for block in loop.blocks for op in block.walk()]
    if any(op.role is Role.LOOP or op.name == HOST_CALL for op in inner):
        return False
    sizes = (product(value.type.shape) for op in inner for value in (*op.operands, *op.results))
    return all(isinstance(size, int) and size <= _BRIEF_ELEMENTS for size in sizes)


def _declare_results(scope: Scope, op: Op) -> None:
    for symbol in op.binds:
        scope.sizes.declare(symbol)
    for result in filter(vocabulary.is_scalar, op.results):
        scope.declare_scalar(result)


@writes("core.if")
def _branch(scope: Scope, op: Op) -> None:
    _declare_results(scope, op)
    for head, arm in zip((f"if ({scope.element(op.operands[0])})", "else"), op.blocks, strict=True):
        with scope.sizes.scope(head):
            _write_block(scope, arm)
            _hand_over(scope, op, arm)


@writes(vocabulary.SIDE_BY_SIDE)
def _side_by_side(scope: Scope, op: Op) -> None:
    _declare_results(scope, op)
    regions = ", ".join(_region_function(scope, block) for block in op.blocks)
    settings = f"{len(op.blocks)}, {int(op.attrs['is_small'])}"
    scope.lines.add(f"KILN_TRY(kiln_side_by_side(thread, (kiln_region[]){{{regions}}}, {settings}));")


def _region_function(outer: Scope, block: Block) -> str:
    """Write `block` as a function of its own, and give the `kiln_region` that calls it."""
    unit, work = outer.unit, block.ops()[:-1]
    symbols = sorted(set().union(*map(symbols_used, work)))
    used = dict.fromkeys(value for op in work for value in values_used(op))
    captured = [value for value in used if value.block is not block and value.constant is None]
    captured += filter(vocabulary.is_scalar, vocabulary.aliased_results(block.terminator))
    name, scope = f"kiln_region_{len(unit.functions)}", Scope(unit, outer.memory)
    parameters = "kiln_context *context, const kiln_thread *thread, const kiln_argument *arguments"
    with scope.sizes.scope(f"static kiln_status {name}({parameters})"):
        scope.lines.add(*_AT_HAND)
        for at, value in enumerate(captured):
            scope.point(value, f"arguments[{at}].to")
        for at, symbol in enumerate(symbols, len(captured)):
            scope.sizes.declare(symbol, f"arguments[{at}].size")
        _write_block(scope, block)
        assert block.op is not None
        _hand_over(scope, block.op, block)
        scope.lines.add("return KILN_OK;")
    unit.functions.append(str(scope.lines))
    arguments = [f"{{.from = {outer.address(value)}}}" for value in captured]
    arguments += [f"{{.size = {outer.sizes.variable(symbol)}}}" for symbol in symbols]
    return f"{{{name}, context, (kiln_argument[]){{{', '.join(arguments) or '{0}'}}}, KILN_OK}}"
