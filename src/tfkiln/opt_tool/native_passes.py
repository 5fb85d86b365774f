"""What comes before and after the native back end's passes: finding a module's clusters, and printing their C."""

from collections.abc import Callable

from tfkiln.backends.native import listing
from tfkiln.backends.native.bufferize.memory import MemoryPlan
from tfkiln.backends.native.codegen.functions import write_function
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.backends.native.stages import partition_for_native
from tfkiln.errors import Error
from tfkiln.ir import Function, Module, Op, Value
from tfkiln.ir.text import literals
from tfkiln.passes.partition import CLUSTER
from tfkiln.passes.partition.host_calls import CALLBACK

_COMPILED = "tfkiln.compiled"
"""Marks the functions that the native passes work on."""


def partition(module: Module) -> None:
    """Leave to the host the ops that have no native code, and move the others into functions of their own."""
    for name in dict.fromkeys(entry.function for entry in module.entry_points()):
        function = module.functions[name]
        for cluster in partition_for_native(function).clusters:
            cluster.attrs[_COMPILED] = literals.Unit()
            if cluster is not function:
                module.add(cluster)


def clusters(module: Module) -> list[Function]:
    return [function for function in module.functions.values() if _COMPILED in function.attrs]


def emit_c(module: Module) -> str:
    """Plan memory, and print the C of each compiled function, without the kernels that it calls."""
    if not clusters(module):
        raise Error("all of this model runs on the host, so there is no C. `tfkiln inspect` says why.")
    unit = Unit()
    for number, function in enumerate(clusters(module)):
        labels = [f"input {at}" for at in range(len(function.arguments))]
        write_function(unit, f"kiln_main_{number}" if number else "kiln_main", function, MemoryPlan(function), labels)
    return str(unit)


def describe(op: Op, name_of: Callable[[Value], str]) -> list[str]:
    """Comments in place of the attributes that MLIR text cannot hold."""
    if op.name == CLUSTER and isinstance(function := op.attrs.get("function"), Function):
        return [f"runs @{function.name}"]
    if op.name == CALLBACK and isinstance(op.attrs.get("calls"), list):
        calls = (", ".join(inner.name for inner in call.function.body.ops()[:-1]) for call in op.attrs["calls"])
        return [f"host call {number} runs {names}" for number, names in enumerate(calls)]
    return listing.describe(op, name_of)
