"""The passes that prepare, lower and optimise a module. `driver.py` has the whole road that they are part of."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tfkiln.core.broadcast_constraints import TooManyConstraintsError
from tfkiln.errors import BlockedError, Blocker, Error
from tfkiln.ir import Function, Module, Signature, Stage, TensorType
from tfkiln.ir.cloning import clone_function, clone_module
from tfkiln.ir.dims import symbol
from tfkiln.passes.optimise import OPTIMISATIONS
from tfkiln.passes.simplify.dead_code import remove_dead_code, remove_dead_functions
from tfkiln.passes.simplify.forwarding import forward_identities, forward_invariants
from tfkiln.passes.simplify.inlining import inline_calls, inline_calls_in
from tfkiln.rewrite.passes import Instruments, Pass, on_each_function, run_passes
from tfkiln.tf.passes.dataset_loops import reductions_to_loops
from tfkiln.tf.passes.replicas import expand_replicas
from tfkiln.tf.passes.stablehlo_calls import forward_stablehlo_arguments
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
        on_each_function(forward_stablehlo_arguments),
        freeze_tables,
        *state.PASSES,
        *tidy,
    ]


def prepare(module: Module, instruments: Instruments | None = None, last_passes: Sequence[Pass] = ()) -> Module:
    """A copy that is flat, has its variables frozen or promoted to arguments, and so is ready to lower."""
    module = clone_module(module)
    if module.stage is Stage.IMPORTED:
        run_passes(module, [*tf_passes(), *last_passes], instruments)
        module.stage = Stage.PREPARED
    return module


def lower(prepared: Module, instruments: Instruments | None = None, keep_unknown: bool = False) -> Module:
    """Every entry point as core. The functions that host ops name stay as they are."""
    lowered = replace(prepared, functions=dict(prepared.functions), stage=max(prepared.stage, Stage.CORE))
    errors = list(prepared.refused.items())
    for key, signature in _entry_points(prepared):
        try:
            lowered.functions[signature.function] = lower_one(
                prepared, signature.function, None, instruments, keep_unknown
            )
        except Error as error:
            errors.append((key, error))
    if errors:
        raise BlockedError("compiling", (blocker for key, error in errors for blocker in blockers_of(key, error)))
    remove_dead_functions(lowered)
    return lowered


def optimise(core: Module, instruments: Instruments | None = None) -> Module:
    """In place."""
    if core.stage is Stage.CORE:
        for signature in core.entry_points():
            _optimise(core.functions[signature.function], instruments)
        remove_dead_functions(core)
        core.stage = Stage.OPTIMISED
    return core


def to_optimised_core(module: Module, instruments: Instruments | None = None) -> Module:
    """All three stages, for no target in particular."""
    return optimise(lower(prepare(module, instruments), instruments), instruments)


def specialise(
    prepared: Module, name: str, types: Sequence[TensorType] | None = None, instruments: Instruments | None = None
) -> Function:
    """One function as optimised core, for arguments of these types."""
    function = lower_one(prepared, name, types, instruments)
    if prepared.stage < Stage.OPTIMISED:
        _optimise(function, instruments)
    return function


def lower_one(
    prepared: Module,
    name: str,
    types: Sequence[TensorType] | None = None,
    instruments: Instruments | None = None,
    keep_unknown: bool = False,
) -> Function:
    """One function as core that has not been optimised."""
    if prepared.stage >= Stage.CORE:
        return clone_function(prepared.functions[name])

    def lower_to_core(alone: Module) -> None:
        alone.add(_lower_under_constraints(prepared.functions[name], types, keep_unknown))

    alone = Module()
    run_passes(alone, [lower_to_core], instruments)
    return alone.functions[name]


def _optimise(function: Function, instruments: Instruments | None) -> None:
    run_passes(Module({function.name: function}), map(on_each_function, OPTIMISATIONS), instruments)


def _lower_under_constraints(source: Function, types: Sequence[TensorType] | None, keep_unknown: bool) -> Function:
    """The result's arguments share a symbol wherever two sizes had to be taken as equal."""
    types = types or [argument.type for argument in source.arguments]
    while True:
        try:
            return lower_function(source, types, keep_unknown)
        except TooManyConstraintsError as error:
            for first, *others in error.groups:
                types = [type.substitute(dict.fromkeys(others, symbol(first))) for type in types]


def blockers_of(signature: str, error: Error) -> list[Blocker]:
    return error.blockers if isinstance(error, BlockedError) else [Blocker(f"signature {signature}", str(error))]


def _entry_points(module: Module) -> Iterable[tuple[str, Signature]]:
    yield from module.signatures.items()
    if module.initializer:
        yield "initializer", module.initializer
