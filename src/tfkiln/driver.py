"""The road from a model's files to an export or to running code.

    import -> prepare -> lower -> differentiate -> optimise -> quantise -> fit the budget -> emit

`Source.read` imports, and `pipeline.py` lists the passes that prepare, lower and optimise. Those three leave a module
alone if its `Stage` is already past them, as that of a gradient or of core read from a file is.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tfkiln import pipeline
from tfkiln.backends.target import Backend, Exporter, Target
from tfkiln.errors import Error
from tfkiln.files import refuse_overwriting
from tfkiln.importers.weights import check_files_unchanged, copy_weights
from tfkiln.ir import Module, Role, Stage
from tfkiln.ir.cloning import clone_module
from tfkiln.passes.memory.budget import leaner_forms
from tfkiln.program import Gradient, Program
from tfkiln.rewrite.passes import Instruments, on_each_function
from tfkiln.runtime.jit import Jit
from tfkiln.settings import Settings
from tfkiln.source import Source
from tfkiln.tf.passes.ranks import assume_ranks


def convert(program: Program, exporter: Exporter, settings: Settings, path: Path) -> None:
    """Take every signature down the whole road, and write the result at `path`."""
    for output in exporter.outputs(path):
        refuse_overwriting(output, program.source.files)
    if settings.io_type != "float32" and not exporter.has_integer_io:
        raise Error(
            f"the {exporter.key} target cannot say what {settings.io_type} inputs stand for. Leave out --io-type."
        )
    if settings.changes_core and not exporter.takes_core:
        raise Error("quantising and memory budgets come after the tf stage. Write the core stage instead.")
    module = program.module()
    check_files_unchanged(module)
    exporter.write(final_core(program, module, exporter, settings) if exporter.takes_core else module, path)


def compile(program: Program, backend: Backend, settings: Settings, allow_read: Sequence[str | Path] = ()) -> Jit:
    """Run the steps that need the whole module. `Jit` runs the rest for each signature, when it is first called."""
    module = clone_module(program.module())
    copy_weights(module)
    if settings.changes_core:
        module = final_core(program, module, backend, settings)
        copy_weights(module)  # A checkpointed gradient is imported anew.
    else:
        module = pipeline.prepare(module, program.instruments, backend.tf_passes())
    return Jit(module, backend, program.instruments, allow_read)


def final_core(program: Program, module: Module, target: Target, settings: Settings) -> Module:
    """The program's module as the core that `target` emits."""
    core = quantize(optimised_core(module, target, program.instruments), target, settings)
    if settings.memory_budget is None:
        return core
    footprints = []
    for form in budget_candidates(program, core, target, settings):
        footprints.append(target.footprint(form))
        if footprints[-1] <= settings.memory_budget:
            return form
    raise Error(
        f"this model cannot fit in {settings.memory_budget} bytes. "
        f"The lowest budget that can be met is {min(footprints)}."
    )


def optimised_core(module: Module, target: Target, instruments: Instruments) -> Module:
    last_tf_passes = [assume_ranks, *target.tf_passes()] if target.needs_ranks else target.tf_passes()
    module = pipeline.prepare(module, instruments, last_tf_passes)
    module = pipeline.lower(module, instruments, target.keeps_unknown_ops)
    return pipeline.optimise(module, instruments)


def quantize(core: Module, target: Target, settings: Settings) -> Module:
    if settings.quantize:
        from tfkiln.runtime import quantization  # It runs the model, to calibrate.

        quantization.quantize(
            core,
            settings.quantize,
            settings.calibration,
            reach="everywhere" if settings.integer_only else target.integer_reach,
            io_type=settings.io_type,
        )
    return core


def budget_candidates(program: Program, core: Module, target: Target, settings: Settings) -> Iterator[Module]:
    """These are the same for every budget, so the lowest one that a refusal reports can really be met."""
    yield from leaner_forms(core, target.bounds)
    if program.gradients and any(op.role is Role.LOOP for op in program.module().walk()):
        checkpointed = differentiate(program.source, program.gradients, checkpoint_within=target.bounds)
        core = quantize(optimised_core(checkpointed, target, program.instruments), target, settings)
        yield from leaner_forms(core, target.bounds)


def differentiate(
    source: Source, gradients: Sequence[Gradient], checkpoint_within: Mapping[str, int] | None = None
) -> Module:
    """Unoptimised core. Given bounds to `checkpoint_within`, the last gradient's loops record less and run twice."""
    from tfkiln import autodiff

    module = _lowered_with_marks(source.read(with_gradients=True), gradients[0])
    for each in gradients:
        bounds = checkpoint_within if each is gradients[-1] else None
        module = autodiff.differentiate(module, each.signature, each.of, each.wrt, each.output_gradients, bounds)
    on_each_function(autodiff.remove_marks)(module)
    return module


def _lowered_with_marks(module: Module, gradient: Gradient) -> Module:
    """One signature as core, with marks wherever TensorFlow's gradient is not that of the lowering."""
    from tfkiln.autodiff import mark_op_gradients, mark_overrides
    from tfkiln.tf.state.freezing import UNFROZEN

    check_files_unchanged(module)
    entry = module.signatures[gradient.signature]
    alone = replace(module, signatures={gradient.signature: entry}, refused={})
    if alone.stage is Stage.IMPORTED:
        on_each_function(mark_overrides)(alone)
        variables = tuple(name for name in gradient.wrt if name not in entry.inputs)
        alone = pipeline.prepare(replace(alone, attrs=module.attrs | {UNFROZEN: variables}))
        mark_op_gradients(alone.functions[alone.signatures[gradient.signature].function])
    return replace(pipeline.lower(alone), attrs=module.attrs)
