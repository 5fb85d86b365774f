"""Core's optimisations, in the order in which they run."""

from tfkiln.ir import Function
from tfkiln.passes.loops import projections, rules
from tfkiln.passes.loops.capacity import reserve_capacity
from tfkiln.passes.loops.hoisting import hoist_invariants
from tfkiln.passes.simplify import (
    activations,
    algebra,
    composites,
    layout_rules,
    linear_rules,
    quantized_rules,
    slice_rules,
)
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.passes.simplify.forwarding import forward_invariants
from tfkiln.rewrite.passes import FunctionPass
from tfkiln.rewrite.rules import Rules

SIMPLIFICATIONS = Rules(algebra.rules, layout_rules.rules, slice_rules.rules, quantized_rules.rules, rules.rules)


def simplify(function: Function) -> None:
    """Fold constants, apply algebraic identities, and merge or cancel transposes, reshapes and slices."""
    SIMPLIFICATIONS.apply(function)


CLEAN_UP: list[FunctionPass] = [remove_dead_code, simplify, forward_invariants, merge_duplicates, remove_dead_code]
"""These bring in no composite, so they may also run after a back end has expanded those that it lacks."""


def clean_up(function: Function) -> None:
    for run in CLEAN_UP:
        run(function)


def simplify_loops(function: Function) -> None:
    """Simplify what merging counters and hoisting have exposed, and hoist what has then become invariant."""
    if _has_loops(function):
        clean_up(function)
        hoist_invariants(function)


def reserve_lists(function: Function) -> None:
    """Give a list that grows in a counted loop its whole capacity before the loop starts."""
    if _has_loops(function) and reserve_capacity(function):
        simplify_loops(function)


def _has_loops(function: Function) -> bool:
    return any(op.name == "core.while" for op in function.walk())


LOOP_OPTIMISATIONS: list[FunctionPass] = [rules.merge_counters, hoist_invariants, simplify_loops, reserve_lists]


def lift_projections(function: Function) -> None:
    """Take a recurrent layer's input projection out of its loop, where it becomes one large product."""
    projections.rules.apply(function)


def recognise_composites(function: Function) -> None:
    """Find layer normalisation, GELU and the other activations, however they are spelt, and make each one op."""
    composites.rules.apply(function)
    activations.rules.apply(function)


def fold_into_layers(function: Function) -> None:
    """Fold batch normalisation, scales, biases and padding into the convolutions and products beside them."""
    Rules(SIMPLIFICATIONS, linear_rules.rules).apply(function)


OPTIMISATIONS: list[FunctionPass] = [
    *CLEAN_UP,
    *LOOP_OPTIMISATIONS,
    lift_projections,
    recognise_composites,
    fold_into_layers,
    merge_duplicates,
    remove_dead_code,
]
