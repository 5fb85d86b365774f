"""Chooses kernels for each case, calls them from a bare C program, and compares with core's own evaluation.

Every buffer is an allocation of its exact size, so that the sanitizers see any step outside it.
"""

import numpy as np
import pytest
from support.kernel_cases import CASES
from support.toolchains import KERNELS, TOOLCHAINS

from tfkiln.backends.native import select
from tfkiln.backends.native.bufferize.memory import stored_bytes
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.core import Builder
from tfkiln.ir import Block, Function, Op, Region, TensorType
from tfkiln.ir.dims import evaluate, symbol
from tfkiln.ir.dtypes import F32

THREADS = (1, 2, 3)
SLOW_TO_BUILD = ("clang", "narrow", "neon_dot", "no_vnni", "sanitized_portable")
PRELUDE = """
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include "kernels.h"
#include "generated.h"

/* The cases only fill in structs, and optimising that would take most of the test's time. */
#ifdef __clang__
#define UNOPTIMISED __attribute__((optnone))
#else
#define UNOPTIMISED __attribute__((optimize("O0")))
#endif

static FILE *given, *answers;
static void *held[100];
static int held_count;

static void *aligned(size_t bytes) {
    void *memory;
    assert(posix_memalign(&memory, 64, bytes) == 0);
    return memory;
}

static void *buffer(size_t bytes, bool filled) {
    void *memory = held[held_count++] = memset(aligned(bytes), 0xff, bytes);
    if (filled) assert(fread(memory, 1, bytes, given) == bytes);
    return memory;
}

static void answer(const void *memory, size_t bytes) {
    fwrite(memory, 1, bytes, answers);
    while (held_count) free(held[--held_count]);
}

static void run_cases(kiln_pool *pool, int threads);

int main(int count, char **words) {
    answers = fopen("answers", "wb");
    for (int i = 1; i < count; i++) {
        kiln_pool pool;
        given = fopen("given", "rb");
        run_cases(&pool, kiln_pool_open(&pool, atoi(words[i])));
        kiln_pool_close(&pool);
        fclose(given);
    }
    return fclose(answers);
}
"""


def inputs_of(case):
    random = np.random.default_rng(0)
    inputs = [random.standard_normal([case.sizes.get(dim, dim) for dim in shape], np.float32) for shape in case.shapes]
    if case.dtype != F32:
        return [random.integers(0, 256, x.shape).astype(case.dtype.numpy) for x in inputs]
    if case.has_holes:
        inputs[0][:, inputs[0].shape[1] // 2 :] = 0
    return inputs


def expected(case):
    b = Builder(Function("expected", Region(Block())), eager=True)
    return case.build(*map(b.constant, inputs_of(case))).constant


def with_kernels(case):
    shapes = [tuple(symbol(dim) if isinstance(dim, str) else dim for dim in shape) for shape in case.shapes]
    function = Function("case", Region(Block(TensorType(case.dtype, shape) for shape in shapes)))
    result = case.build(*map(Builder(function).wrap, function.arguments))
    function.body.insert(Op("func.return", [result.value]))
    select.select_kernels(function)
    return function


def statements(case, given, unit):
    """C for one case. The arrays that it reads are appended to `given`."""
    function, names = with_kernels(case), {}

    def size(dim):
        return str(evaluate(dim, case.sizes))

    def bytes_of(value):
        return evaluate(stored_bytes(value), case.sizes)

    def declare(value, array=None):
        names[value] = f"v{len(names)}"
        length = bytes_of(value) if array is None else array.nbytes
        given.append(b"" if array is None else array.tobytes())
        return f"void *{names[value]} = buffer({length}, {int(array is not None)});"

    yield from map(declare, function.arguments, inputs_of(case))
    for op in function.body:
        if op.name == "core.constant":
            yield declare(op.result, op.result.constant)
        elif op.name == select.KERNEL:
            call = op.attrs["call"]
            yield declare(op.result)
            scratch = evaluate(call.scratch_floats, case.sizes)
            yield f"thread = kiln_pool_enter(pool, buffer(threads * {4 * scratch}, 0), {scratch});"
            yield call.render("&thread", [names[x] for x in op.operands], [names[op.result]], size, unit.map)
    (result,) = function.results
    yield f"answer({names[result]}, {bytes_of(result)});"


@pytest.fixture(scope="module")
def program():
    given, unit = [], Unit()
    bodies = ("\n".join(statements(case, given, unit)) for case in CASES.values())
    functions = [
        f"UNOPTIMISED void case_{i}(kiln_pool *pool, int threads) {{\nkiln_thread thread;\n{body}\n}}"
        for i, body in enumerate(bodies)
    ]
    calls = "".join(f"case_{i}(pool, threads);\n" for i in range(len(CASES)))
    source = "\n".join(
        [PRELUDE, str(unit), *functions, f"static void run_cases(kiln_pool *pool, int threads) {{\n{calls}}}"]
    )
    return source, b"".join(given), {name: expected(case) for name, case in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_case_becomes_its_kernels_and_nothing_else(name):
    ops = [op for op in with_kernels(CASES[name]).body if op.results and op.name != "core.constant"]
    assert [op.name for op in ops if op.name != select.KERNEL] == []
    found = [name.removeprefix("kiln_") for op in ops for name in op.attrs["call"].functions]
    assert CASES[name].kernels in (None, " ".join(found))


@pytest.mark.parametrize(
    "toolchain", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_TO_BUILD)) for name in TOOLCHAINS]
)
def test_kernels_compute_every_case(toolchain, program, tmp_path):
    source, given, wanted = program
    (tmp_path / "cases.c").write_text(source)
    (tmp_path / "given").write_bytes(given)
    TOOLCHAINS[toolchain].run(tmp_path, ["cases.c", *KERNELS.glob("*.c")], *map(str, THREADS))
    answers, wrong = np.fromfile(tmp_path / "answers", np.uint8), []
    for threads in THREADS:
        for name, want in wanted.items():
            got, answers = np.split(answers, [want.nbytes])
            allowed = 2e-5 * np.abs(want).max(initial=0) if want.dtype.kind == "f" else 0
            if not np.allclose(got.copy().view(want.dtype), want.ravel(), rtol=0, atol=allowed):
                wrong.append(f"{name} on {threads} threads")
    assert not wrong
