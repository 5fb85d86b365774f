"""The flags for loops and branches."""

import importlib

from tfkiln.analysis.loops import is_defined_outside
from tfkiln.ir import Function, Module, Op, Role, TensorType, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import BOOL
from tfkiln.ir.specs import OPAQUE, spec_of
from tfkiln.ir.text.printer import function_types
from tfkiln.passes.loops.hoisting import hoist_invariants
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.passes import to_functional, to_regions
from tfkiln.tf.state.aliases import Aliases, is_handle
from tfkiln.tf.state.freezing import is_read_only
from tfkiln.tf_opt.passes import to_cfg
from tfkiln.tf_opt.passes.devices import ancestors
from tfkiln.tf_opt.registry import flag

GROUP = "Control flow"


@flag("tf-functional-control-flow-to-regions", GROUP)
def functional_control_flow_to_regions(module: Module, allow_passthrough_args: bool = False) -> None:
    """Turns `tf.If`, `tf.Case` and `tf.While` into ops whose regions call the same functions.

    With `allow-passthrough-args`, a loop's condition also yields the loop's values.

    Differs: all of the op's attributes are kept, and `tf.GeneratorDataset` stays as it is.
    """
    written = set(module.walk())
    to_regions.functional_to_regions(module)
    for op in [op for op in module.walk() if op not in written]:
        if op.name == "func.call" and (callee := module.functions.get(op.attrs["callee"].name)):
            _type_call(op, callee)
    for op in [op for op in module.walk() if op not in written]:
        if op.name == "tf.IfRegion":
            op.set_operands([_as_bool(op, op.operands[0])])
        elif op.name == "tf.WhileRegion":
            condition, verdict = op.blocks[0], op.blocks[0].terminator
            passed_on = condition.arguments if allow_passthrough_args else []
            verdict.set_operands([_as_bool(verdict, verdict.operands[0]), *passed_on])


def _type_call(call: Op, callee: Function) -> None:
    """MLIR wants exactly the callee's types, which the pipeline has no need of."""
    inputs, outputs = function_types(callee)
    call.set_operands(Emitter.ahead_of(call).retyped(call.operands, inputs))
    for result, type in zip(call.results, outputs, strict=True):
        result.type = type


def _as_bool(user: Op, value: Value) -> Value:
    scalar = TensorType(BOOL, ())
    return value if value.type == scalar else Emitter.ahead_of(user).value("ToBool", [value], scalar)


@flag("tf-region-control-flow-to-functional", GROUP)
def region_control_flow_to_functional(module: Module) -> None:
    """Turns `tf.IfRegion`, `tf.CaseRegion` and `tf.WhileRegion` into ops that name functions.

    A region that only calls a function gives way to that function. Values from outside become arguments, except
    constants, which are copied in. The GraphDef and SavedModel exports run this.

    Differs: the new functions come last in the module, and all of the op's attributes are kept.
    """
    to_functional.regions_to_functional(module)


@flag("tf-functional-control-flow-to-cfg", GROUP)
def functional_control_flow_to_cfg(module: Module) -> None:
    """Turns the `tf.If` and `tf.While` at the top level of functions into blocks and `cf` branches.

    `tfkiln.load` reads the result, so every back end runs it.
    """
    to_cfg.functional_to_cfg(module)


@flag("tf-hoist-loop-invariant", GROUP)
def hoist_loop_invariant(module: Module) -> None:
    """Moves the pure ops that give the same result in each iteration ahead of their `tf.WhileRegion`.

    Reads of a variable that the function does not write move too, unless it takes a handle or calls a function.
    As upstream, a hoisted op runs, and may fail, even if the loop never runs.
    """
    for function in module.functions.values():
        if function.region.blocks:
            hoist_invariants(function, _is_known)
            _hoist_constant_reads(function)
            hoist_invariants(function, _is_known)


def _is_known(op: Op) -> bool:
    """An unknown op may say that it is stateless, but nothing says that it is safe to run early."""
    return all(spec_of(inner.name) is not OPAQUE for inner in op.walk())


def _hoist_constant_reads(function: Function) -> None:
    """The pipeline has frozen these by now."""
    aliases = Aliases(None, [function])
    reads = (
        [] if any(map(is_handle, function.arguments)) else [op for op in function.walk() if op.kind == "ReadVariableOp"]
    )
    for read in reads:
        variable = aliases.sole(read.operands[0])
        if isinstance(variable, str) and is_read_only(aliases, variable) and not _may_write_by_name(function):
            while (loop := read.block.op) and loop.role is Role.LOOP and is_defined_outside(read.operands[0], loop):
                loop.block.insert(read, loop)


def _may_write_by_name(function: Function) -> bool:
    """A callee can make a handle of its own."""
    return any(any(functions_named(op)) for op in function.walk())


@flag("tf-remove-unused-while-results", GROUP)
def remove_unused_while_results(module: Module) -> None:
    """Stops a `tf.WhileRegion` from carrying the values that no result, no effect and no condition depends on.

    Differs: values that only feed each other go too, as do all pure ops in the loop that nothing uses.
    """
    _reduce_loops(module, "tf.WhileRegion")


@flag("tfl-reduce-while", GROUP)
def reduce_while(module: Module) -> None:
    """Stops a `tfl.while` from carrying the values that no result, no effect and no condition depends on."""
    importlib.import_module("tfkiln.backends.tflite.vocabulary")
    # To the converter a `tfl.while` is finished, and so opaque. Before that, the same loop goes by this name.
    loops = [op for op in module.walk() if op.name == "tfl.while" and len(op.blocks) == 2]
    for loop in loops:
        loop.name = "core.while"
    _reduce_loops(module, "core.while")
    for loop in loops:
        loop.name = "tfl.while"


def _reduce_loops(module: Module, name: str) -> None:
    """Dead code removal, with everything outside the loops held on to meanwhile."""
    for function in module.functions.values():
        outside = [op for op in function.walk() if op.results and all(it.name != name for it in (op, *ancestors(op)))]
        holders = [Emitter.behind(op).op("tfkiln.hold", op.results) for op in outside]
        holders += [
            Emitter(op.blocks[0], op.blocks[0].first).op("tfkiln.hold") for op in function.walk() if op.name == name
        ]
        remove_dead_code(function, module)
        for holder in holders:
            holder.erase()
