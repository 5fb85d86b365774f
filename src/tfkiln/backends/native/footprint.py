"""How much memory generated code works in, with every size at its bound."""

import os
from collections.abc import Mapping, Sequence

from tfkiln.analysis.bounds import Bounds
from tfkiln.backends.native.bufferize.memory import stored_bytes
from tfkiln.backends.native.export.blockers import library_blockers
from tfkiln.backends.native.export.contents import compile_module
from tfkiln.backends.native.schedule.costs import Machine, this_machine
from tfkiln.backends.native.stages import partition_for_native
from tfkiln.errors import BlockedError
from tfkiln.ir import Function, Module, Signature
from tfkiln.ir.cloning import clone_function, clone_module
from tfkiln.passes.randomness import seed_randomness


def workspace_bytes(module: Module, given: Mapping[str, int], machine: Machine) -> int:
    """Of a C library with one thread: the figure that --static-memory puts in its header."""
    module = clone_module(module)
    for function in module.functions.values():
        seed_randomness(function)
    if blockers := library_blockers(module):
        raise BlockedError("becoming a C library", blockers)
    contents = compile_module(module, given, machine)
    return contents.fixed_bytes + contents.capacities[0]


def arena_bytes(module: Module, given: Mapping[str, int], threads: int | None) -> int:
    """Of a model that runs in this process. Each cluster of each signature has an arena."""
    total = 0
    for signature in module.signatures.values():
        function = clone_function(module.functions[signature.function])
        seed_randomness(function)
        bounds = {**Bounds(function, signature.inputs, given).sizes, **given}
        for cluster in partition_for_native(function).clusters:
            inputs = signature.inputs if cluster is function else ()
            total += _cluster_bytes(cluster, inputs, bounds, threads or os.cpu_count() or 1)
    return total


def _cluster_bytes(function: Function, inputs: Sequence[str], given: Mapping[str, int], threads: int) -> int:
    """`inputs` name the function's first arguments."""
    names = (*inputs, *(f"argument {place}" for place in range(len(inputs), len(function.arguments))))
    signature = Signature(function.name, names, tuple(f"result {place}" for place in range(len(function.results))))
    bounds = Bounds(function, names, given)
    known = {name: bound for name, bound in given.items() if name in bounds.names}
    scratch, *slots = compile_module(
        Module({function.name: function}, {"main": signature}), known, this_machine()
    ).capacities
    # A list that had no room reserved grows by half at a time.
    spare = sum(bounds.largest(stored_bytes(op.result)) / 2 for op in function.walk() if op.name == "core.grow")
    return scratch * threads + sum(slots) + int(spare)
