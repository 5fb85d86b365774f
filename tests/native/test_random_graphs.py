"""Whatever the schedule, the number of threads and the processor, generated code computes what the reference does."""

import numpy as np
import pytest
from support.core_programs import assert_same
from support.random_graphs import Graph, schedule_at_random
from support.toolchains import TOOLCHAINS

from tfkiln.backends.native import compiler, sources
from tfkiln.backends.native.codegen.functions import write_function
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.backends.native.executable import load
from tfkiln.backends.native.stages import lower
from tfkiln.backends.table import backend_named
from tfkiln.ir import Module
from tfkiln.runtime.host import Host

TOLERANCES = {"float32": 1e-4, "float64": 1e-11}
GRAPHS_IN_A_PROGRAM = 6

# Every input, constant and slot is an allocation of its own, so that the sanitizers see any step outside it.
HARNESS = """
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

static FILE *given, *answers;

static void *next_array(void) {
    int64_t bytes;
    assert(fread(&bytes, sizeof bytes, 1, given) == 1);
    void *array = malloc(bytes);
    assert(fread(array, 1, bytes, given) == (size_t)bytes);
    return array;
}

static void run(kiln_routine *routine, const void *const *constants, int threads, int results, int width, int *ranks) {
    static kiln_context context;
    kiln_slot slots[SLOTS] = {{0}};
    context = (kiln_context){.allocator = kiln_heap(), .slots = slots, .slot_count = SLOTS, .constants = constants};
    int64_t *shape = next_array(), shapes[results][8];
    kiln_tensor inputs[2], outputs[results];
    for (int i = 0; i < 2; i++) inputs[i] = (kiln_tensor){next_array(), shape};
    for (int i = 0; i < results; i++) outputs[i].shape = shapes[i];
    kiln_open(&context, threads, NULL, 0);
    kiln_tidy(&context);
    kiln_pool_begin_call(&context.pool);
    assert(routine(&context, inputs, outputs) == KILN_OK);
    kiln_pool_end_call(&context.pool);
    for (int i = 0; i < results; i++) {
        int64_t count = 1;
        for (int axis = 0; axis < ranks[i]; axis++) count *= shapes[i][axis];
        fwrite(outputs[i].data, width, count, answers);
    }
    kiln_close(&context);
    free(shape), free((void *)inputs[0].data), free((void *)inputs[1].data);
}

int main(void) {
    given = fopen("given", "rb"), answers = fopen("answers", "wb");
    static const void *constants[CONSTANTS + 1];
    for (int i = 0; i < CONSTANTS; i++) constants[i] = next_array();
    CALLS
    return fclose(answers);
}
"""


def seeds(quick, long):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, long))]


def expected(graph, arguments):
    return backend_named("reference").compile(graph.function(), Host(Module()).kernel).call(*arguments)


@pytest.mark.parametrize("seed", seeds(9, 600))
def test_in_this_process(seed, monkeypatch):
    """Without products, the number of threads changes no bit of a result."""
    graph = Graph(seed, has_products=seed % 3 != 0)
    if seed % 4:
        schedule_at_random(monkeypatch, seed)
    program = compiler.build_program(graph.function())
    runs = [load(program, threads) for threads in (1, 2, 3, 4)]
    for arguments in (graph.arguments, graph.smaller_arguments()):
        wanted, results = expected(graph, arguments), [run(*arguments) for run in runs]
        for result in results:
            assert_same(result, wanted, TOLERANCES[graph.dtype.name])
            assert graph.has_products or all(map(np.array_equal, result, results[0]))


@pytest.mark.parametrize(
    ("toolchain", "first"),
    [
        ("sanitized", 0),
        ("neon", 1),
        *(
            pytest.param(name, first, marks=pytest.mark.slow)
            for name in ("sanitized", "neon", "portable", "narrow", "wide", "clang")
            for first in range(2, 12)
        ),
    ],
)
def test_with_other_compilers_and_processors(toolchain, first, monkeypatch, tmp_path):
    machine, unit, calls = schedule_at_random(monkeypatch, first), Unit(), []
    numbers = range(1000 + first * GRAPHS_IN_A_PROGRAM, 1000 + (first + 1) * GRAPHS_IN_A_PROGRAM)
    # The quick cases leave out products, whose kernels take long to build and have their own tests on these targets.
    graphs = [Graph(seed, has_products=first > 1) for seed in numbers]
    for graph in graphs:
        function, name = graph.function(), f"graph_{graph.seed}"
        write_function(unit, name, function, lower(function, machine=machine), ["x", "y"])
        ranks = ", ".join(str(len(result.type.shape)) for result in function.results)
        settings = f"{1 + graph.seed % 4}, {len(function.results)}, {graph.dtype.bits // 8}"
        calls.append(f"run({name}, constants, {settings}, (int[]){{{ranks}}});")
    settings = {
        "SLOTS": unit.slot_count,
        "CONSTANTS": len(unit.constants),
        "CALLS": "\n".join(calls).replace("\n", " "),
    }
    text = compiler.source_text(unit) + "".join(f"#define {name} {value}\n" for name, value in settings.items())
    for name, shipped in {**sources.shipped_files(), "graphs.c": text + HARNESS}.items():
        (tmp_path / name).write_text(shipped)
    feeds = (x for graph in graphs for x in (np.array(graph.arguments[0].shape, np.int64), *graph.arguments))
    arrays = [*unit.constants, *feeds]
    (tmp_path / "given").write_bytes(b"".join(np.int64(x.nbytes).tobytes() + x.tobytes() for x in arrays))
    macros = [f"-D{macro}" for macro in sources.unused_forms(unit.sources, text)]
    TOOLCHAINS[toolchain].run(tmp_path, [*macros, "graphs.c", *sorted(unit.sources)])
    with (tmp_path / "answers").open("rb") as answers:
        for graph in graphs:
            wanted = expected(graph, graph.arguments)
            results = [np.frombuffer(answers.read(x.nbytes), x.dtype).reshape(x.shape) for x in wanted]
            assert_same(results, wanted, TOLERANCES[graph.dtype.name])
