"""The way from an imported module to optimised core."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tfkiln.core.broadcast_constraints import TangledSizesError
from tfkiln.errors import BlockedError, Blocker, Error
from tfkiln.ir import Function, Module, Signature, TensorType
from tfkiln.ir.cloning import clone_function, clone_module
from tfkiln.ir.dims import symbol
from tfkiln.passes.optimise import OPTIMISATIONS
from tfkiln.passes.simplify.dead_code import remove_dead_code, remove_dead_functions
from tfkiln.passes.simplify.forwarding import forward_identities, forward_invariants
from tfkiln.passes.simplify.inlining import inline_calls, inline_calls_in
from tfkiln.rewrite.passes import Instruments, Pass, on_each_function, run_passes
from tfkiln.tf.passes.dataset_loops import reductions_to_loops
from tfkiln.tf.passes.replicas import expand_replicas
from tfkiln.tf.passes.static_tables import freeze_tables
from tfkiln.tf.passes.to_regions import functional_to_regions
from tfkiln.tf.walk import lower_function


def flatten(module: Module) -> None:
    """Inline the entry points, then the functions that are left: those that host ops such as datasets apply."""
    inline_calls(module)
    remove_dead_functions(module)
    for function in module.functions.values():
        inline_calls_in(function, module)
    remove_dead_functions(module)


def tf_passes() -> list[Pass]:
    from tfkiln.tf import state

    tidy = [on_each_function(transform) for transform in (forward_identities, forward_invariants, remove_dead_code)]
    return [
        functional_to_regions,
        reductions_to_loops,
        expand_replicas,
        flatten,
        *tidy,
        freeze_tables,
        *state.PASSES,
        *tidy,
    ]


def is_core(module: Module) -> bool:
    """Whether a module was read from a file that holds a later stage than `tf`."""
    return any(op.name.startswith("core.") for op in module.walk())


def prepare(module: Module, instruments: Instruments | None = None) -> Module:
    """A copy at the end of the tf stage: flat, its variables frozen or promoted, ready to lower."""
    module = clone_module(module)
    if not is_core(module):
        run_passes(module, tf_passes(), instruments)
    return module


def lower(
    prepared: Module,
    name: str,
    argument_types: Sequence[TensorType] | None = None,
    instruments: Instruments | None = None,
    keep_unknown: bool = False,
    optimise: bool = True,
) -> Function:
    """One function of a prepared module, as core."""

    def lower_to_core(alone: Module) -> None:
        source = prepared.functions[name]
        alone.add(clone_function(source) if is_core(prepared) else _untangled(source, argument_types, keep_unknown))

    alone = Module()
    run_passes(alone, [lower_to_core, *map(on_each_function, OPTIMISATIONS if optimise else ())], instruments)
    return alone.functions[name]


def _untangled(source: Function, types: Sequence[TensorType] | None, keep_unknown: bool) -> Function:
    """The result's arguments share a symbol wherever two sizes had to be taken as equal."""
    types = types or [argument.type for argument in source.arguments]
    while True:
        try:
            return lower_function(source, types, keep_unknown)
        except TangledSizesError as tangle:
            for first, *others in tangle.groups:
                types = [type.substitute(dict.fromkeys(others, symbol(first))) for type in types]


def to_core(
    module: Module,
    instruments: Instruments | None = None,
    keep_unknown: bool = False,
    optimise: bool = True,
    before_lowering: Sequence[Pass] = (),
) -> Module:
    """Every entry point as core. The functions that host ops name stay as they are."""
    prepared = prepare(module, instruments)
    run_passes(prepared, () if is_core(prepared) else before_lowering, instruments)
    lowered = replace(prepared, functions=dict(prepared.functions))
    errors = list(prepared.refused.items())
    for key, signature in _entry_points(prepared):
        try:
            lowered.functions[signature.function] = lower(
                prepared, signature.function, None, instruments, keep_unknown, optimise
            )
        except Error as error:
            errors.append((key, error))
    if errors:
        raise BlockedError("compiling", (blocker for key, error in errors for blocker in blockers_of(key, error)))
    remove_dead_functions(lowered)
    return lowered


def blockers_of(signature: str, error: Error) -> list[Blocker]:
    return error.blockers if isinstance(error, BlockedError) else [Blocker(f"signature {signature}", str(error))]


def _entry_points(module: Module) -> Iterable[tuple[str, Signature]]:
    yield from module.signatures.items()
    if module.initializer:
        yield "initializer", module.initializer
