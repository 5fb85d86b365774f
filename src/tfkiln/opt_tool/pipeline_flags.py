"""A flag for each pass of the compiler's pipeline, and one for each stage, made from the pipeline's own lists.

Most of these passes rely on the ones before them. So `Schedule` puts in whichever of those a command line leaves out.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tfkiln import pipeline
from tfkiln.backends.native import stages
from tfkiln.errors import Error
from tfkiln.importers.mlir.modules import as_model
from tfkiln.ir import Function, Module, Stage
from tfkiln.opt_tool.native_passes import clusters, emit_c, partition
from tfkiln.passes.optimise import OPTIMISATIONS
from tfkiln.rewrite.flags import Flag
from tfkiln.rewrite.passes import FunctionPass, Pass, function_of

STAGES = {
    "prepare": "Leaves one function of `tf.*` ops for each entry point, with its state as arguments and results.",
    "lower": "Lowers each entry point to core.",
    "optimise": "Optimises core, for no target in particular.",
    "native": "Lowers core to the kernel calls and loop nests that the native back end writes C for.",
    "emit": "Prints the generated C. It must come last.",
}


@dataclass(frozen=True)
class PipelineFlag(Flag):
    """`group` is its stage. `of` is the pass, which `transform` applies to a module that was read from text."""

    of: Callable[..., object]

    @property
    def manual(self) -> str:
        return inspect.getdoc(self.of) or ""


def pipeline_flags() -> list[PipelineFlag]:
    """In the order in which they run. A pass that runs twice is listed twice."""

    def flag(stage: str, run: Callable[..., object], transform: Callable[[Module], Any]) -> PipelineFlag:
        of = function_of(run)
        return PipelineFlag(f"{stage}-{of.__name__.replace('_', '-')}", stage, transform, of)

    return [
        flag("prepare", import_text, import_text),
        *(flag("prepare", run, _on_tf_ops(run)) for run in pipeline.tf_passes()),
        flag("lower", to_core, to_core),
        *(flag("optimise", run, _on_each(_entry_functions, run)) for run in OPTIMISATIONS),
        flag("native", partition, partition),
        *(flag("native", run, _on_each(clusters, run)) for run in stages.passes()),
        PipelineFlag("emit-c", "emit", emit_c, emit_c),
    ]


def import_text(module: Module) -> None:
    """Find the signatures, and replace executor graphs, device wrappers and `cf` branches, as `tfkiln.load` does."""
    if any(op.name.startswith(("native.", "runtime.")) for op in module.walk()):
        raise Error("what the native passes print cannot be read back. Start from the core text that they were given.")
    as_model(module, Path("the module"))


def to_core(module: Module) -> None:
    """Lower each op to core. This is also where shapes are inferred and constants are folded."""
    lowered = pipeline.lower(module)
    for field in fields(Module):
        setattr(module, field.name, getattr(lowered, field.name))


def _on_tf_ops(run: Pass) -> Callable[[Module], None]:
    def transform(module: Module) -> None:
        if module.stage < Stage.CORE:
            run(module)

    return transform


def _on_each(functions: Callable[[Module], Iterable[Function]], run: FunctionPass) -> Callable[[Module], None]:
    def transform(module: Module) -> None:
        for function in functions(module):
            run(function)

    return transform


def _entry_functions(module: Module) -> list[Function]:
    return [module.functions[name] for name in dict.fromkeys(entry.function for entry in module.entry_points())]


class Schedule:
    """Follows a command line along the pipeline, and says which passes each flag stands for."""

    def __init__(self) -> None:
        self._passes = pipeline_flags()
        self._done = 0

    @property
    def stage(self) -> str | None:
        """That of the furthest pass so far."""
        return self._passes[self._done - 1].group if self._done else None

    def through_stage(self, stage: str) -> list[PipelineFlag]:
        end = max(index for index, flag in enumerate(self._passes) if flag.group == stage) + 1
        if end <= self._done:
            raise Error(f"-{stage} comes too late: that stage has run already. Put the flags in the pipeline's order.")
        return self._advance_to(end)

    def through_pass(self, wanted: PipelineFlag) -> Iterator[PipelineFlag]:
        """An optimisation needs no other optimisation before it, so those may be given alone and in any order."""
        later = [index for index in range(self._done, len(self._passes)) if self._passes[index].name == wanted.name]
        if later:
            *earlier, _ = self._advance_to(later[0] + 1)
            yield from (flag for flag in earlier if not flag.group == wanted.group == "optimise")
        elif not self.stage == wanted.group == "optimise":
            raise Error(f"-{wanted.name} comes too late: it has run already. Put the flags in the pipeline's order.")
        yield wanted

    def _advance_to(self, end: int) -> list[PipelineFlag]:
        start, self._done = self._done, end
        return self._passes[start:end]
