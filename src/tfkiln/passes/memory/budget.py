"""Versions of a module that need less and less memory. The driver takes the first that keeps to the budget."""

from collections.abc import Iterator, Mapping

from tfkiln.analysis.bounds import Bounds
from tfkiln.analysis.memory import BUDGETED, ORDERED, bytes_of, peak_bytes
from tfkiln.errors import BlockedError, Error, did_you_mean
from tfkiln.ir import Function, Module
from tfkiln.ir.cloning import clone_module
from tfkiln.ir.dims import symbols_of
from tfkiln.passes.memory.rematerialisation import recompute, reorder
from tfkiln.passes.simplify.dead_code import remove_dead_code

_STEP = 0.93
"""Each version aims at this share of the previous version's goal."""
_OUT_OF_REACH = 0.6
"""The search ends when the goal falls below this share of the lowest peak that was reached."""
_SHARES = (1 / 16, 1)
"""The share of a function's work that recomputing one value may cost. Costly values go only after the cheap ones."""
_MOST_GROWTH = 4
"""A version may have this many times the ops of the original. Beyond that, much more work saves little."""


def leaner_forms(module: Module, bounds: Mapping[str, int]) -> Iterator[Module]:
    """`module` as it is, then reordered, then with more and more of its values rematerialised. It is modified."""
    sizes = _sizes(module, bounds)
    for function in sizes:
        function.attrs |= {ORDERED: True, BUDGETED: True}
    yield module
    if sum(reorder(function.body, sizes[function]) for function in sizes):
        yield module
    inputs = max(sum(bytes_of(x, sizes[function]) for x in function.arguments) for function in sizes)
    most_ops = _MOST_GROWTH * len(list(module.walk()))
    met = peak = live_peak(module, bounds) - inputs
    for share in _SHARES:
        goal = met
        while (goal := int(min(goal, peak) * _STEP)) > peak * _OUT_OF_REACH:
            form = _recomputed(module, sizes, inputs + goal, share)
            if len(list(form.walk())) > most_ops:
                break
            if (reached := live_peak(form, bounds) - inputs) < peak:
                met, peak = goal, reached
                yield form


def live_peak(module: Module, bounds: Mapping[str, int]) -> int:
    """The most bytes that any signature has live at once."""
    return max(peak_bytes(function.body, sizes) for function, sizes in _sizes(module, bounds).items())


def _sizes(module: Module, given: Mapping[str, int]) -> dict[Function, dict[str, int]]:
    """For each signature's function, the bound on each of its sizes."""
    entries = {module.functions[each.function]: each.inputs for each in module.signatures.values()}
    found = {function: Bounds(function, inputs, given) for function, inputs in entries.items()}
    names = {name for bounds in found.values() for name in bounds.names}
    if unknown := min(given.keys() - names, default=None):
        raise Error(f"there is no size {unknown!r} to bound.{did_you_mean(unknown, names)} Leave it out.")
    if blockers := [each for function, bounds in found.items() for each in bounds.blockers(_symbols(function))]:
        raise BlockedError("keeping to a memory budget", blockers)
    return {function: bounds.sizes for function, bounds in found.items()}


def _recomputed(module: Module, sizes: Mapping[Function, Mapping[str, int]], goal: int, share: float) -> Module:
    form = clone_module(module)
    for function, bounds in sizes.items():
        recompute(form.functions[function.name].body, goal, bounds, share)
        remove_dead_code(form.functions[function.name])
    return form


def _symbols(function: Function) -> set[str]:
    values = [*function.arguments, *(result for op in function.walk() for result in op.results)]
    if any(value.type.dims is None for value in values):
        raise Error("a memory budget needs the rank of every tensor. Give the inputs' shapes with --shape.")
    return symbols_of(dim for value in values for dim in value.type.shape)
