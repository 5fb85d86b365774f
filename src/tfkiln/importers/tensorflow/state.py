"""Gives a module its variables, and an initializer for just the resources that its signatures use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tfkiln.errors import Error
from tfkiln.importers.tensorflow.emitter import resource_name
from tfkiln.importers.tensorflow.nodes import Graph
from tfkiln.importers.tensorflow.references import VARIABLES
from tfkiln.importers.tensorflow.restoring import Restoration
from tfkiln.importers.tensorflow.translation import Cut, Translator
from tfkiln.ir import Array, Function, Module, Op, Signature, TensorType, Variable
from tfkiln.ir.dtypes import RESOURCE

_INITIALIZER = "__initializer"


def add_state(
    module: Module, translator: Translator, init_ops: Sequence[str], restore: Callable[[], Restoration | None]
) -> None:
    """Add the variables and the initializer. `restore` is called only if the signatures use some resource."""
    used = _resources(module.functions.values())
    if not used:
        return
    restoration = restore()
    steps = {name: _touched(translator, name) for name in _steps(translator.graph, init_ops)}
    targets: list[str] = []
    settled: set[str] = set()
    # Setting one resource up may need another, so this repeats until it finds no more.
    while fresh := [name for name in used if name not in settled]:
        settled.update(fresh)
        for name in fresh:
            if used[name].name == "tf.VarHandleOp":
                variable = module.variables[name] = _variable(used[name], restoration)
                if variable.load is None and not any(name in touched for touched in steps.values()):
                    steps |= _fall_back_on_initial_value(module, translator, used[name], restoration)
        for step, touched in steps.items():
            if step not in targets and not settled.isdisjoint(touched):
                targets.append(step)
                used = touched | used
    initializer = translator.entry_point(_INITIALIZER, Cut(targets=targets))
    first = initializer.body.first
    if restoration:
        for op in restoration.other_effects(used):
            initializer.body.insert(op, first)
    if initializer.body.first is not initializer.body.last:
        module.functions |= {function.name: function for function in translator.with_callees([initializer])}
        module.initializer = Signature(initializer.name, (), ())
        for name, op in _resources([initializer]).items():
            if op.name == "tf.VarHandleOp" and name not in module.variables:
                module.variables[name] = _variable(op, restoration)


def _resources(functions: Iterable[Function]) -> dict[str, Op]:
    """The first op to name each resource."""
    resources: dict[str, Op] = {}
    for function in functions:
        for op in function.walk():
            if "shared_name" in op.attrs and op.results and op.results[0].type.dtype == RESOURCE:
                resources.setdefault(op.attrs["shared_name"], op)
    return resources


def _touched(translator: Translator, target: str) -> dict[str, Op]:
    return _resources(translator.with_callees([translator.entry_point(_INITIALIZER, Cut(targets=[target]))]))


def _steps(graph: Graph, init_ops: Sequence[str]) -> Sequence[str]:
    """The separate steps of initialisation, which the init ops only group together."""
    names = list(init_ops)
    seen = set(names)
    for name in names:
        if graph[name].kind == "NoOp":
            names += [control for control in graph[name].controls if control not in seen]
            seen.update(graph[name].controls)
    return [name for name in names if graph[name].kind != "NoOp"]


def _variable(handle: Op, restoration: Restoration | None) -> Variable:
    declared = Variable(handle.attrs["shared_name"], TensorType(handle.attrs["dtype"], handle.attrs["shape"].dims))
    return restoration.variable(declared) if restoration else declared


def _fall_back_on_initial_value(
    module: Module, translator: Translator, handle: Op, restoration: Restoration | None
) -> dict[str, dict[str, Op]]:
    """Give a variable that was not saved the value that the graph first assigns to it.

    If that value is not a constant, this gives the step that must run to assign it.
    """
    graph, node, name = translator.graph, handle.location.layer, handle.attrs["shared_name"]
    assign = f"{node}/Assign"
    if assign not in graph or graph[assign].kind not in ("Assign", "AssignVariableOp"):
        return {}
    target, value = (graph[source] for source, _ in graph[assign].inputs)
    if target.kind not in VARIABLES or resource_name(target) != name or (restoration and restoration.sets(name)):
        return {}
    if value.kind == "Const":
        array: Array = value.attrs["value"]
        module.variables[name] = replace(module.variables[name], load=lambda: array)
        return {}
    kinds = {node.kind for node in graph.reach((), [assign], translator.constants)}
    if any("Random" in kind or "TruncatedNormal" in kind or kind == "Placeholder" for kind in kinds):
        raise Error(
            f"the variable {name!r} has no saved value, and the graph gives it no fixed one. "
            "Load the SavedModel, or the .meta file with its checkpoint beside it, or freeze the graph first."
        )
    return {assign: _touched(translator, assign)}
