"""The flags for variables."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfkiln.errors import Error, did_you_mean
from tfkiln.importers.tensorflow.references import ANONYMOUS
from tfkiln.ir import Array, Function, Module, Op, Role, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import BOOL
from tfkiln.ir.text.literals import GLOBALS
from tfkiln.passes.simplify.forwarding import forward_identities, forward_invariants
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.state.aliases import Aliases, Resource, is_handle
from tfkiln.tf.state.freezing import freeze, is_read_only
from tfkiln.tf.state.handles import gather_handles
from tfkiln.tf.state.lifting import ASSIGN, READ, forward_accesses, lift
from tfkiln.tf.state.value_forms import expose_accesses
from tfkiln.tf_opt.passes.callee_regions import callees_as_regions, forward_handles, passes_handles
from tfkiln.tf_opt.passes.devices import ancestors, argument_attrs
from tfkiln.tf_opt.registry import flag

GROUP = "Variables"
_BOUND = "tf_saved_model.bound_input"


@flag("tf-resource-op-lifting", GROUP)
def resource_op_lifting(module: Module) -> None:
    """Reads variables before clusters, loops, branches and calls, and writes them after, so that those work on values.

    A variable that lives only inside one goes altogether. As upstream, a function's arguments are taken to be
    different variables, and those that a cluster uses to be initialised.

    Differs: control flow outside clusters is lifted from too, a loop's condition may write, and ops such as
    `tf.AssignAddVariableOp` need no pass before. A function that picks a handle at run time stays as it is.
    """
    with callees_as_regions(module, passes_handles, "_resource_lifted") as roots:
        for function in roots:
            _lift_in(function)


def _lift_in(function: Function) -> None:
    forward_identities(function, lambda op: op.block.op is not None and not op.attrs.get("device"))
    makers = [op.attrs for op in function.walk() if op.name == "tf.VarHandleOp"]
    names = Counter((attrs.get("container", ""), attrs.get("shared_name", ANONYMOUS)) for attrs in makers)
    gather_handles(function, [name for (_, name), count in names.items() if 1 < count == _namesakes(names, name)])
    if not forward_handles(function):
        return
    expose_accesses(Module({function.name: function}))
    for op in [op for block in function.region.blocks for op in block.walk_inner_first()]:
        if op.name == "tf.VarIsInitializedOp" and any(it.name == "tf_device.cluster" for it in ancestors(op)):
            op.replace([Emitter.ahead_of(op).constant(True, BOOL)])
        elif op.role in (Role.LOOP, Role.BRANCH) or op.name == "tf_device.cluster":
            lift(op)
            if op.name == "tf_device.cluster":
                end = op.blocks[0].terminator
                end.set_operands(Emitter.ahead_of(end).retyped(end.operands, types_of(op.results)))
    for op in function.walk():
        if op.name == "tf.MlirLocalVarOp" or (op.name == "tf.VarHandleOp" and op.attrs.get("shared_name") == ANONYMOUS):
            _dissolve_local(op)


def _namesakes(names: Counter[tuple[str, str]], name: str) -> int:
    """How many handles have this name, in any container."""
    return sum(count for (_, other), count in names.items() if other == name != ANONYMOUS)


def _dissolve_local(maker: Op) -> None:
    users = list(maker.result.users)
    if any(user.name not in (READ, ASSIGN, "tf.DestroyResourceOp") or user.block is not maker.block for user in users):
        return
    accesses = forward_accesses(maker.block, [maker.result]).get(maker.result)
    if not (accesses and accesses.read):
        for op in [*maker.result.users, maker]:
            op.erase()


@flag("tf-promote-var-handles-to-args", GROUP)
def promote_var_handles_to_args(module: Module) -> None:
    """Makes each variable that a `tf.VarHandleOp` names an argument of its function, marked with `tf.resource_name`.

    Differs: a function that something in the module calls stays as it is, since its callers would not match.
    """
    called = {name for op in module.walk() for name in functions_named(op)}
    for function in module.functions.values():
        if function.name not in called and function.region.blocks:
            _handles_to_arguments(function)


def _handles_to_arguments(function: Function) -> None:
    arguments: dict[tuple[str, str], Value] = {}
    for op in function.walk():
        name = op.attrs.get("shared_name") if op.name == "tf.VarHandleOp" else None
        if name and name != ANONYMOUS and op.attrs.get("_is_initialized", True):
            key = op.attrs.get("container", ""), name
            if key not in arguments:
                arguments[key] = function.body.add_argument(op.result.type)
                _annotate(function, "arg_attrs", len(function.arguments) - 1, {"tf.resource_name": name})
            op.replace([arguments[key]])


def _annotate(function: Function, key: str, index: int, extra: dict[str, Any]) -> None:
    listed = list(function.attrs.get(key, ()))
    listed += [{}] * (index + 1 - len(listed))
    listed[index] = listed[index] | extra
    function.attrs[key] = tuple(listed)


def _remove_arguments(function: Function, gone: Iterable[Value]) -> None:
    kept = [argument for argument in function.arguments if argument not in set(gone)]
    function.attrs["arg_attrs"] = tuple(argument_attrs(function, argument.index) for argument in kept)
    if len(shapes := function.attrs.get("tf._input_shapes", ())) == len(function.arguments):
        function.attrs["tf._input_shapes"] = tuple(shapes[argument.index] for argument in kept)
    function.body.arguments = kept


@flag("tf-promote-resources-to-args", GROUP)
def promote_resources_to_args(module: Module, functions: tuple[str, ...] = ("main",)) -> None:
    """Makes the value of each variable an argument of the function, and a result too if the function writes it.

    Variables are first lifted out of control flow. `tf.aliasing_output` ties an argument to its result.
    """
    for name in functions:
        if name not in module.functions or len(module.functions[name].region.blocks) != 1:
            hint = did_you_mean(name, module.functions) or " Name one with the option functions=NAME."
            raise Error(f"the module has no function @{name} of one block.{hint}")
    resource_op_lifting(module)
    for name in functions:
        _promote(module.functions[name])


def _promote(function: Function) -> None:
    given = len(function.arguments)
    _handles_to_arguments(function)
    handles = [argument for argument in function.arguments if is_handle(argument)]
    for handle in handles:
        _check_promotable(function, handle)
    found, end, unread = forward_accesses(function.body, handles), function.body.terminator, []
    for handle in handles:
        accesses, attrs = found.get(handle), dict(argument_attrs(function, handle.index))
        is_needed = handle.index < given or bool(accesses and accesses.read)
        is_written = bool(accesses and accesses.write)
        handle.type = handle.type.dtype.subtypes[0]
        last = accesses.dissolve(handle) if accesses else None
        if last and is_written:
            end.set_operands([*end.operands, last])
            if is_needed:
                _annotate(function, "arg_attrs", handle.index, {"tf.aliasing_output": len(end.operands) - 1})
            else:
                _annotate(function, "res_attrs", len(end.operands) - 1, attrs)
        if not is_needed:
            unread.append(handle)
    _remove_arguments(function, unread)


def _check_promotable(function: Function, handle: Value) -> None:
    if len(handle.type.dtype.subtypes) != 1:
        raise Error(f"argument {handle.index} of @{function.name} does not say what it holds. Add that to its type.")
    for user in handle.users:
        if user.name not in (READ, ASSIGN) or user.block is not function.body:
            raise Error(f"{user.location}: {user.name} needs a variable's handle, so that variable cannot be promoted.")


@flag("tf-saved-model-freeze-global-tensors", GROUP)
def freeze_global_tensors(module: Module, allow_mutable_tensors: bool = False) -> None:
    """Turns the reads of each `tf_saved_model.global_tensor` into constants, through calls and control flow.

    One that is marked `is_mutable`, or that is written, is an error unless `allow-mutable-tensors` is given, and
    then it stays.
    """
    tensors = {op.attrs["sym_name"]: op for op in module.attrs.get(GLOBALS, ()) if op.kind == "global_tensor"}
    if not tensors:
        return
    with callees_as_regions(module, passes_handles, "_frozen") as roots:
        bound = {argument: name for function in roots for argument, name in _bound_inputs(function) if name in tensors}
        aliases = Aliases(None, roots)
        staying = {name for argument, name in bound.items() if not is_read_only(aliases, argument)}
        staying |= {name for name, op in tensors.items() if "is_mutable" in op.attrs}
        if staying and not allow_mutable_tensors:
            name = min(staying)
            raise Error(f"{tensors[name].location}: @{name} is not immutable. Add allow-mutable-tensors to keep it.")
        staying |= {name for name, op in tensors.items() if not isinstance(op.attrs.get("value"), np.ndarray)}
        values: dict[Resource, Array] = {
            argument: tensors[name].attrs["value"] for argument, name in bound.items() if name not in staying
        }
        freeze(module, aliases, values)
        for function in roots:
            forward_handles(function)
            forward_invariants(function)
            _remove_arguments(function, [it for it in function.arguments if it in values and not it.users])
    still_bound = {name for function in module.functions.values() for _, name in _bound_inputs(function)}
    for name in tensors.keys() - staying - still_bound:
        tensors[name].erase()


def _bound_inputs(function: Function) -> list[tuple[Value, str]]:
    attrs = [
        argument_attrs(function, index) for index in range(len(function.arguments) if function.region.blocks else 0)
    ]
    return [(function.arguments[index], extra[_BOUND].name) for index, extra in enumerate(attrs) if _BOUND in extra]
