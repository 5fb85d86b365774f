"""What is compiled and what stays on the host, for both compiling back ends."""

import ctypes
import graphlib

import clustering
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.core_programs import assert_same, executable, same_as_reference, traced
from support.core_semantics import normal
from support.paths import CORPORA

from tfkiln import Error, core
from tfkiln.backends import table
from tfkiln.backends.native import compiler
from tfkiln.backends.reference.interpreter import Interpreter
from tfkiln.backends.xla.clusters import partition_for_xla
from tfkiln.ir import Location, TensorType
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.dependencies import values_used
from tfkiln.ir.dtypes import F32, I32
from tfkiln.ir.verifier import verify_function
from tfkiln.passes.partition import CLUSTER, Capabilities, partition

CORE_ONLY = Capabilities("test", lambda op: op.kind != "nonzero")


def on_host(b, kind, x):
    return b.insert(f"tf.{kind}", [x], [x.type])[0]


def kinds(function):
    return [op.kind for op in function.walk() if op.kind not in ("constant", "return", "yield")]


def test_independent_work_shares_its_clusters():
    def program(b, x):
        columns = [on_host(b, "AsString", core.exp(x + offset)) for offset in range(5)]
        for column in columns:
            b.check(column > 0, "not positive")
        return [core.tanh(column) for column in columns]

    function = traced(program, normal(3))
    found = partition(function, CORE_ONLY)
    assert kinds(function) == ["cluster", *["AsString"] * 5, "cluster"]
    assert [op.kind for op in found.on_host] == ["AsString"] * 5


def test_a_failed_check_comes_before_a_later_write():
    def program(b, x, y):
        b.check(core.exp(on_host(b, "AsString", x)) > 2, "too small")
        b.insert("tf.LookupTableInsertV2", [y])
        return x

    function = traced(program, normal(3), normal(3))
    partition(function, CORE_ONLY)
    assert kinds(function) == ["AsString", "cluster", "LookupTableInsertV2"]


def test_shape_arithmetic_and_copies_make_no_cluster():
    def program(b, x, sizes):
        return on_host(b, "AsString", sizes * 2 + 1), core.transpose(on_host(b, "AsString", x), [1, 0])

    found = partition(traced(program, normal(2, 3), np.int32([1, 2]), open_axes=False), CORE_ONLY)
    assert not found.clusters
    assert all(found.on_host.values())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("+*hwnlb"), st.integers(0, 99), st.integers(0, 99)), max_size=14))
def test_random_programs_keep_their_results_and_the_order_of_their_effects(steps):
    def program(b, x):
        values = [x]
        for kind, *picks in steps:
            u, v = (values[pick % len(values)] for pick in picks)
            values.append(apply(b, kind, u, v))
        return values[-3:]

    def apply(b, kind, u, v):
        if kind in "hw":
            return on_host(b, "Neg" if kind == "h" else "QueueEnqueueV2", u)
        if kind == "n":
            return u + core.reduce(core.exp(core.gather(v, core.nonzero(v > 0)) / 9), "sum")
        if kind == "l":
            return core.for_loop(b, 2, lambda i, t: [core.tanh(apply(b, "w", t, v)) + v], [u])[0]
        if kind == "b":
            return core.branch(core.reduce(u, "sum") > 0, lambda: [apply(b, "n", u, v)], lambda: [v * 2])[0]
        return core.tanh(u + v if kind == "+" else u * v)

    def run(function):
        written = []

        def kernel(op):
            if op.name == CLUSTER:
                verify_function(op.attrs["function"])
                return Interpreter(op.attrs["function"])
            return lambda x: written.append(x) or [x] if op.kind == "QueueEnqueueV2" else [-x]

        verify_function(function)  # Every operand is defined before its use, so the clusters form no cycle.
        return [*Interpreter(function, kernel)(normal(4)), *written]

    function = traced(program, normal(4))
    expected = run(clone_function(function))
    partition(function, CORE_ONLY)
    assert_same(run(function), expected)


def test_sizes_cross_edges_and_products_stay_compiled():
    def program(b, x, y):
        b.location = Location("select", "Where")
        rows = core.gather(x, core.nonzero(x[:, 0] > 0))
        b.location = Location("dense", "MatMul")
        doubled = core.concat([rows, rows], 0)
        return core.matmul(doubled, b.constant(normal(3, 2))) + y.shape[0], b.iota(rows.shape[0])

    run = same_as_reference(program, normal(6, 3), normal(2), also=[(-abs(normal(2, 3)), normal(5))])
    assert "Where" in run.host_ops


def test_a_loop_whose_sizes_grow_is_interpreted_around_its_clusters():
    def program(b, x, count):
        def step(i, rows):
            return [core.concat([rows, core.matmul(rows[-1:], b.constant(normal(3, 3)))], 0)]

        return core.for_loop(b, count, step, [x])

    found = partition_for_xla(traced(program, normal(1, 3), np.int32(3), open_axes=False))
    assert "while" in [op.kind for op in found.on_host]
    assert "matmul" not in [op.kind for op in found.on_host]
    same_as_reference(program, normal(1, 3), np.int32(3), open_axes=False)


def test_a_loop_on_the_host_does_not_copy_its_buffer():
    def program(b, x):
        def step(i, buffer):
            previous = core.dynamic_slice(buffer, [i], [1])
            negated = b.insert("tf.Neg", [core.exp(previous + x)], [TensorType(F32, (1, 4))], {"T": F32})[0]
            return [core.dynamic_update_slice(buffer, core.tanh(negated), [i + 1])]

        return core.for_loop(b, 5, step, [b.zeros((1000, 4), F32)])

    found = partition_for_xla(traced(program, normal(4), open_axes=False), can_call_host=False)
    crossing = [value.type.shape for cluster in found.clusters for value in (*cluster.arguments, *cluster.results)]
    assert crossing
    assert (1000, 4) not in crossing
    for backend in ("xla", "native"):
        same_as_reference(program, normal(4), backend=backend, open_axes=False)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_thousand_lengths(backend, monkeypatch, tmp_path):
    """`auto` compiles once, and `xla` drops old executables, 600 of which would take over 150 MB.

    JAX notes each new shape in caches of its own, which end at 4,096 entries.
    """

    def program(b, x):
        return core.tanh(core.matmul(x, b.constant(normal(40, 40))))

    monkeypatch.setenv("TFKILN_CACHE", str(tmp_path))
    compiled, build_program = [], compiler.build_program
    monkeypatch.setattr(compiler, "build_program", lambda *args: compiled.append(args) or build_program(*args))
    run, megabytes = executable(program, normal(1, 40), backend=backend), []
    for length in range(1, 1001):
        run.call(np.ones((length, 40), np.float32))
        if length in (400, 1000):
            ctypes.CDLL(None).malloc_trim(0)  # The C library holds on to 10 MB or more that is free.
            megabytes.append(psutil.Process().memory_info().rss >> 20)
    assert len(compiled) == (backend == "auto")
    assert megabytes[1] - megabytes[0] < (2 if backend == "auto" else 20)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(CORPORA.glob("mlir/graphs/*.pbtxt")), ids=lambda path: path.stem)
def test_the_clusters_of_a_training_graph_form_no_cycle(path):
    function = clustering.whole_graph(path)
    assert clustering.CUTS["no conv"](function).clusters
    producers = {op: [value.op for value in values_used(op) if value.op] for op in function.body}
    graphlib.TopologicalSorter(producers).prepare()
    verify_function(function)


@pytest.mark.parametrize(("has_jax", "expected"), [(True, "xla"), (False, "reference")])
def test_auto_without_a_c_compiler_says_so_once(has_jax, expected, monkeypatch, caplog):
    monkeypatch.setattr(table.Native, "is_installed", lambda: False)
    monkeypatch.setattr(table.Xla, "is_installed", lambda: has_jax)
    table._say_once_that_it_is_slow.cache_clear()
    try:
        assert [table.backend_named("auto").key, table.backend_named("auto").key] == [expected] * 2
    finally:
        table._say_once_that_it_is_slow.cache_clear()
    assert caplog.text.count("install a C compiler") == 1


@pytest.mark.parametrize(("backend", "replicas"), [("native", 2), ("xla", 0), ("xla", 4096)])
def test_impossible_replicas_are_refused(backend, replicas):
    with pytest.raises(Error, match="replicas"):
        executable(lambda b, x: x.astype(I32), normal(2), backend=backend, replicas=replicas)
