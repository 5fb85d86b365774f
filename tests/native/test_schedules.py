"""How many passes over memory common computations take, and how their loops run."""

import re

import numpy as np
import pytest
from support.core_programs import executable, traced
from support.core_semantics import normal

from tfkiln import core
from tfkiln.analysis.work import count_work
from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.codegen.functions import write_function
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.backends.native.sources import shipped_files
from tfkiln.backends.native.stages import lower
from tfkiln.reports.layer_profile import executions


def nests(program, *shapes, dtype=np.float32, open_axes=False):
    function = traced(program, *(np.broadcast_to(dtype(0), shape) for shape in shapes), open_axes=open_axes)
    lower(function)
    return [op for op in function.body if op.name == vocabulary.NEST and op.attrs["chain"].stages[0].extents]


def rms_norm(x):
    return x * core.rsqrt(core.mean(x * x, [-1], True) + 1e-6)


def softmax_gradient(y, upstream):
    return y * (upstream - core.reduce(y * upstream, "sum", [-1], True))


def layer_norm_gradient(x, upstream):
    centred = x - core.mean(x, [-1], True)
    inverse = core.rsqrt(core.mean(centred * centred, [-1], True) + 1e-3)
    unit = centred * inverse
    return inverse * (upstream - core.mean(upstream, [-1], True) - unit * core.mean(upstream * unit, [-1], True))


ROW_WISE = {
    "softmax": lambda x, y: core.softmax(x + y),
    "log_softmax": lambda x, y: core.log_softmax(x),
    "layer_norm": lambda x, y: core.normalize(x, 1e-3) * y[0, 0] + y[0, 1],
    "rms_norm": lambda x, y: rms_norm(x),
    "softmax_gradient": softmax_gradient,
    "layer_norm_gradient": layer_norm_gradient,
}


@pytest.mark.parametrize("open_axes", [True, False], ids=["open", "static"])
@pytest.mark.parametrize("name", ROW_WISE)
def test_work_along_rows_is_one_pass_that_stores_only_its_result(name, open_axes):
    def program(b, x):
        return ROW_WISE[name](x[0], x[1])

    (op,) = nests(program, (2, 4, 50, 300), open_axes=open_axes)
    assert len(op.attrs["chain"].stages) > 1
    # A row of open length has no room on the stack, and only one value can wait in the result.
    assert len(op.results) == (2 if open_axes and name == "softmax" else 1)


def test_a_group_norm_reads_whole_rows_with_full_vectors():
    def program(b, x):
        centred = x - core.mean(x, [1, 3], True)
        return centred * core.rsqrt(core.mean(centred * centred, [1, 3], True) + 1e-3)

    large = [op for op in nests(program, (2, 4096, 8, 4)) if op.operands[0].op is None or op.operands[-1].op is None]
    vector_loops = [op.attrs["chain"].stages[0].extents[op.attrs["plan"].schedules[0].vector] for op in large]
    assert vector_loops == [32, 32, 32]


def test_a_full_sum_is_shared_among_threads_and_is_the_same_on_any_number():
    def program(b, x):
        return core.reduce(x, "sum")

    parts, _ = nests(program, (1000, 1003))
    assert parts.attrs["plan"].parallel
    x = normal(1000, 1003)
    assert len({executable(program, x, backend="native", threads=n).call(x)[0].item() for n in (1, 2, 3)}) == 1


def test_an_empty_tensor_costs_nothing_however_long_its_other_axes():
    def program(b, x):
        mixed = core.transpose(x, [1, 0, 2]) + 1
        return [core.softmax(x), core.normalize(x, 1e-3), core.reduce(mixed, "sum", [0, 2]), core.argsort(x), mixed]

    run = executable(program, normal(2, 2, 2), backend="native")
    *_, total, _, _ = run.call(np.zeros((3, 1 << 40, 0), np.float32))
    assert total.tolist() == [0, 0, 0]


def test_no_macro_hides_a_variable_of_the_generated_code():
    def program(b, x):
        return [
            core.softmax(x),
            core.arg_reduce(x, "max", 0),
            core.reduce(core.sin(x), "sum"),
            core.transpose(x, [1, 0]),
        ]

    def declared(text):
        return set(re.findall(r"\b(?:type|int|int64_t|__auto_type|vfloat32) (\w+)(?: =|;)", text))

    function, unit = traced(program, normal(9, 9)), Unit()
    chained = traced(lambda b, x: core.softmax(x), normal(99, 9), open_axes=False)
    for name, each in {"first": function, "second": chained}.items():
        write_function(unit, name, each, lower(each), ["x"])
    macros = "".join(re.findall(r"#define V(?:.*\\\n)+.*", shipped_files()["lanes.h"]))
    assert {"start", "left"} <= declared(str(unit)) and "built" in declared(macros)
    assert not declared(str(unit)) & declared(macros)


def test_transposes_and_products_of_doubles_go_through_packed_tiles():
    (transpose,) = nests(lambda b, x: core.transpose(x, [1, 0]) + 1, (1000, 1003))
    (product,) = nests(lambda b, x, y: core.matmul(x, y), (200, 300), (300, 400), dtype=np.float64)
    (moving,), (multiplying,) = transpose.attrs["plan"].schedules, product.attrs["plan"].schedules
    assert len(moving.tiles) == 2 and len(moving.packed) == 1
    assert len(multiplying.unroll) == 2 and len(multiplying.packed) == 1


def test_work_counts_each_iteration_and_no_value_that_stays_inside():
    def program(b, x, w):
        return core.for_loop(b, 3, lambda i, y: [core.tanh(core.matmul(y, w))], [x])

    arrays = normal(2, 5), normal(5, 5)
    function = traced(program, *arrays, open_axes=False)
    work = count_work(executions(function, arrays), lambda op: "cell" if op.kind in ("matmul", "tanh") else "")["cell"]
    assert (work.operations, work.bytes) == (3 * (2 * 2 * 5 * 5 + 10), 3 * 4 * (10 + 25 + 10))
