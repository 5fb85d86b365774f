"""The order in which core's optimisations run."""

from collections.abc import Callable

from tfkiln.ir import Function
from tfkiln.passes.loops import projections, rules
from tfkiln.passes.loops.capacity import reserve_capacity
from tfkiln.passes.loops.hoisting import hoist_invariants
from tfkiln.passes.simplify import activations, algebra, composites, layout_rules, linear_rules, slice_rules
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.passes.simplify.forwarding import forward_invariants
from tfkiln.rewrite.driver import Rules

SIMPLIFICATIONS = Rules(algebra.rules, layout_rules.rules, slice_rules.rules, rules.rules)


def clean_up(function: Function) -> None:
    """Fold, simplify, merge duplicates and remove dead code. It brings in no composite, so it may follow legalising."""
    remove_dead_code(function)
    SIMPLIFICATIONS.apply(function)
    forward_invariants(function)
    merge_duplicates(function)
    remove_dead_code(function)


def optimise_loops(function: Function, lift_projections: bool = True) -> None:
    """Merge counters, hoist invariants, and lift each recurrent layer's input projection out of its loop."""
    if any(op.name == "core.while" for op in function.walk()):
        rules.merge_counters(function)
        hoist_invariants(function)
        clean_up(function)
        hoist_invariants(function)
        if reserve_capacity(function):
            clean_up(function)
            hoist_invariants(function)
        if lift_projections:
            projections.rules.apply(function)


def fuse_layers(function: Function) -> None:
    """Recognise layer normalisation and activations, then fold scales, biases and padding into the layers."""
    composites.rules.apply(function)
    activations.rules.apply(function)
    Rules(SIMPLIFICATIONS, linear_rules.rules).apply(function)
    merge_duplicates(function)
    remove_dead_code(function)


OPTIMISATIONS: list[Callable[[Function], None]] = [clean_up, optimise_loops, fuse_layers]
