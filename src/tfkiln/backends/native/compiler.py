"""Compiles a core function for this process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfkiln.analysis.batches import batched_arguments
from tfkiln.analysis.memory import BUDGETED
from tfkiln.backends.native.batch_splitting import plan_parts
from tfkiln.backends.native.codegen.functions import write_function
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.backends.native.executable import ENTRY, Executable, Program, load
from tfkiln.backends.native.schedule.costs import this_machine
from tfkiln.backends.native.stages import lower
from tfkiln.backends.native.text import crossing
from tfkiln.backends.native.toolchain import Toolchain
from tfkiln.ir import Array, Function, Location, Value
from tfkiln.ir.dtypes import STRING


@dataclass(frozen=True)
class Timing:
    """The seconds that one step takes in a call, over all the times that it runs."""

    location: Location
    work: str
    seconds: float


def compile_function(function: Function, threads: int | None = None) -> Executable:
    """Modifies `function`. The result maps arrays to new arrays, and raises `InvalidError` where a check fails."""
    return load(build_program(function), threads)


def profile_function(
    function: Function, arguments: Sequence[Array], threads: int | None = None, calls: int = 10
) -> list[Timing]:
    """Modifies `function`, and times its steps in their order. Reading the clock adds about 30 ns to each."""
    unit = Unit(is_timed=True)
    program = build_program(function, unit)
    seconds = np.zeros(len(unit.steps))
    executable = load(program, threads, seconds)
    for count in (2, calls):  # The first calls settle the arena and start the threads.
        seconds[:] = 0
        for _ in range(count):
            executable(*arguments)
    return [Timing(*step, total / calls) for step, total in zip(unit.steps, seconds.tolist(), strict=True)]


def build_program(function: Function, unit: Unit | None = None) -> Program:
    toolchain, unit = Toolchain(), unit or Unit()
    labels = [f"input {at}" for at in range(len(function.arguments))]
    batched = None if unit.is_timed else batched_arguments(function)
    memory = lower(function, is_compact=BUDGETED in function.attrs, machine=this_machine())
    write_function(unit, "kiln_main", function, memory, labels)
    parts = plan_parts(function, batched) if batched else None
    if any(value.type.dtype == STRING for value in (*function.arguments, *function.results)):
        unit.sources.add(crossing.SOURCE)
    code = toolchain.shared_library(f"{source_text(unit)}\nkiln_routine *const {ENTRY} = kiln_main;\n", unit.sources)
    return Program(
        code, unit.constants, _outline(function.arguments), _outline(function.results), unit.slot_count, parts
    )


def source_text(unit: Unit) -> str:
    optional = {"fourier.c": "fourier", "ordering.c": "ordering", "text.c": "text_kernels"}
    headers = ["kernels", *(header for source, header in optional.items() if source in unit.sources), "generated"]
    includes = "".join(f'#include "{header}.h"\n' for header in headers)
    return f"{includes}\n{unit}"


def _outline(values: Sequence[Value]) -> list[tuple[str, int]]:
    return [(value.type.dtype.name, len(value.type.shape)) for value in values]
