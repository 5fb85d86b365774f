"""Core on LiteRT, against the reference."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.core_programs import assert_same
from support.core_semantics import CASES, normal
from support.litert import module_of, operators, runner, same_on_litert

from tfkiln import core
from tfkiln.backends.tflite.target import TFLite
from tfkiln.errors import BlockedError
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.ir.dtypes import F32, F64, I32


@pytest.mark.parametrize("open_axes", [False, True])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"wide_and_narrow_types"}))
def test_core_semantics(path, name, open_axes):
    program, arrays, also = CASES[name]
    also = also if open_axes and name != "empty_tensors" else ()
    same_on_litert(path, program, *arrays, also=also, open_axes=open_axes)


def test_double_precision_is_all_that_is_refused_of_the_wide_and_narrow_types(path):
    program, arrays, _ = CASES["wide_and_narrow_types"]
    with pytest.raises(BlockedError) as refusal:
        same_on_litert(path, program, *arrays)
    assert {blocker.cause.split()[-1] for blocker in refusal.value.blockers} == {"float64.", "complex128."}


def test_int64_division_and_bits_are_exact(path):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-(2**63) + 1, 2**63 - 1, 400) >> rng.integers(0, 62, 400) for _ in range(2))
    x[:3], y[:3] = [-(2**63), -(2**63) + 1, 5], [3, -7, 9]
    same_on_litert(
        path, lambda b, x, y: [x / y, x // y, x % y, x & y, x | y, x ^ y, x >> y % 64, x << y % 64], x, y | 1
    )


def test_sorting_puts_nan_last(path):
    x = np.array([[1, np.nan, -0.0, 0.0, 1, -np.inf, np.inf]], np.float32)
    same_on_litert(path, lambda b, x: [core.argsort(x), *core.top_k(x, 4), core.arg_reduce(x, "min", 1)], x)


def test_high_ranks(path):
    def program(b, x, y):
        moved = core.transpose(x, [6, 4, 2, 0, 5, 3, 1])
        return [moved, core.pad(x, [(1, 0)] * 7, 2.0)[1:, :, ::2], (x < y).astype(F32) + y, core.matmul(x, x, True)]

    same_on_litert(path, program, normal(2, 3, 2, 1, 2, 3, 2), normal(3, 1))


def test_complex_arithmetic(path):
    def program(b, x, y):
        z = core.make_complex(x, y)
        return [z * z - z, z / (z + 3), core.exp(z), core.reduce(z, "sum", [0]), core.matmul(z, z, True)]

    same_on_litert(path, program, normal(3, 4), normal(1, 4))


def test_a_dense_layer_is_one_operator_at_any_batch(path):
    def program(b, x):
        return core.clamp(core.matmul(x[:, :4], b.constant(normal(4, 5))) + normal(5), 0, 6)

    assert same_on_litert(path, program, normal(3, 4), open_axes=False) == ["fully_connected"]


PLACES = {
    "forwards": lambda i, length: i,
    "backwards": lambda i, length: length - 1 - i,
    "past both ends": lambda i, length: i + i - 40,
    "scattered": lambda i, length: i * i % (length + 1),
}


@pytest.mark.parametrize(
    ("order", "reads"), [*((order, False) for order in PLACES), ("backwards", True), ("scattered", True)]
)
def test_a_loop_fills_a_list_without_carrying_it(path, order, reads):
    def program(b, x):
        def step(i, total, rows):
            at = PLACES[order](i, x.shape[0])
            total = core.tanh(total + core.dynamic_slice(x, [i], [1]))
            total += core.dynamic_slice(rows, [at + 2], [1]) / 2 if reads else 0
            rows = core.dynamic_update_slice(rows, total, [at])
            return [total - core.dynamic_slice(rows, [at - 1], [1]) / 4 if reads else total, rows]

        return [
            -y for y in core.for_loop(b, x.shape[0], step, [b.zeros((1, x.shape[1]), F32), b.full(x.shape, 7, F32)])
        ]

    lengths = [(normal(steps, 3),) for steps in (0, 1, 32, 33, 257, 2100, 5)]
    assert same_on_litert(path, program, normal(70, 2), also=lengths, tolerance=1e-4).count("while") > 3
    for subgraph in read_model(path)[0]["subgraphs"]:  # The format's verifier asks this.
        assert all({*op["outputs"]}.isdisjoint([*op["inputs"], *subgraph["inputs"]]) for op in subgraph["operators"])


def test_lists_are_filled_along_any_axis_while_other_sizes_change(path):
    def program(b, x, count):
        def step(i, seen, columns, rows):
            columns = core.dynamic_update_slice(columns, x[:, :2] * i.astype(F32), [i + i], [1])
            rows = core.dynamic_update_slice(rows, x[:1] + i.astype(F32), [i * 7 % 50])
            return [core.concat([seen, i[None]], 0), columns, rows]

        return [-y for y in core.for_loop(b, count, step, [b.zeros([0], I32), x, x])]

    x = normal(70, 90)
    same_on_litert(path, program, x, np.int32(43), also=[(x, np.int32(0))], open_axes=False)


def test_scattering_extremes_and_products(path):
    def program(b, x, rows, updates):
        return [core.scatter(x, rows, updates, combine) for combine in ("max", "min", "mul")]

    rows = np.int32([2, 0, 2, 9, 2, -1, 2, 2, 0])
    same_on_litert(path, program, normal(4, 2), rows, normal(9, 2), also=[(normal(4, 2), rows[:0], normal(0, 2))])


def test_sines_of_large_numbers_and_what_is_not_finite(path):
    def program(b, x, y):
        extremes = core.maximum(x, y), core.minimum(y, x), core.reduce(core.stack([x, y]), "max", [0])
        return [
            core.sin(x * 2),
            core.cos(x),
            core.exp(x),
            core.log(x),
            *extremes,
            core.maximum(x, 2),
            core.minimum(x, 2),
        ]

    x = np.float32([1e5, 1.7e9, -3e9, 1e30, np.nan, np.inf, -np.inf, 0, -1, 2])
    same_on_litert(path, program, x, y := np.roll(x, 3))
    plain = runner(path, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    assert_same(plain(x, y)[1:], runner(path)(x, y)[1:])


def test_a_convolution_of_an_empty_batch_keeps_its_other_sizes(path):
    def program(b, x):
        return core.conv(
            core.reshape(x, (x.shape[0], 6, 6, 3)), b.constant(normal(3, 3, 3, 4)), (1, 1), ((0, 0), (0, 0))
        )

    same_on_litert(path, program, normal(2, 108), also=[(normal(0, 108),)])


def test_loops_that_swap_and_grow(path):
    def program(b, x, y, count):
        def step(i, first, second, seen):
            return [second, first, core.concat([seen, core.expand_dims(i, 0)], 0)]

        return core.for_loop(b, count, step, [x, y, b.zeros([0], I32)])

    x, y = normal(3), normal(3) + 1
    same_on_litert(path, program, x, y, np.int32(1), also=[(x, y, np.int32(n)) for n in (0, 4, 3)], open_axes=False)


def test_a_list_grows_between_runs_of_an_inner_loop(path):
    def program(b, x, limit):
        def step(i, total, rows):
            return [i + 1, total + x, core.dynamic_update_slice(core.grow(rows, i + 1), total[None], [i])]

        start = [b.constant(0, I32), x, b.zeros((0, 2), F32)]
        count, _, rows = core.while_loop(b, lambda i, total, _: total[0] < limit, step, start)
        return rows[: b.dim(count)]

    x = np.float32([1, 2])
    ops = same_on_litert(path, program, x, np.float32(40), also=[(x, np.float32(n)) for n in (2, 3)], open_axes=False)
    assert ops.count("while") >= 2


@pytest.mark.parametrize("grows", [False, True])
def test_a_random_condition_is_drawn_once_a_turn(path, grows):
    def program(b, x):
        def proceed(i, _):
            return (i < 100) & (b.emit("random", distribution="uniform", shape=(), dtype=F32) < 0.5)

        def step(i, rows):
            return [i + 1, core.dynamic_update_slice(core.grow(rows, i + 1) if grows else rows, x[None], [i])]

        count, rows = core.while_loop(b, proceed, step, [b.constant(0, I32), b.zeros((0 if grows else 100, 2), F32)])
        return rows[: b.dim(count)]

    TFLite().write(module_of(program, np.float32([1, 2]), open_axes=False), path)
    assert operators(path).count("random_uniform") == 1


def test_branches_that_give_sizes_duplicates_and_other_shapes(path):
    def program(b, x, flag):
        size = lambda: b.from_dims(x.shape[0])  # noqa: E731
        same = core.branch(flag, lambda: [doubled := x * 2, doubled, size()], lambda: [x, -x, size() + 1])
        return same + core.branch(flag, lambda: [x * 3], lambda: [x[:1] * 5])

    calls = [(normal(n), np.bool_(flag)) for n in (1, 4) for flag in (False, True)]
    same_on_litert(path, program, *calls[0], also=calls)


def test_a_failed_check_fails_the_call_unless_checks_are_left_out(path):
    def program(b, x):
        b.check(x > 0, "not positive")
        return x + 1

    TFLite().write(module_of(program, normal(2)), path)
    with pytest.raises(RuntimeError):
        runner(path)(np.float32([1, -1]))
    TFLite(checks=False).write(module_of(program, normal(2)), path)
    assert operators(path) == ["add"]


def test_stored_shapes_are_valid_before_any_resize(path):
    def program(b, x):
        return core.conv(x, b.constant(normal(5, 5, 3, 2)), (1, 1), ((0, 0), (0, 0)))

    TFLite().write(module_of(program, normal(2, 9, 9, 3)), path)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).size


def test_float64_is_refused_whole_or_narrowed(path):
    x = normal(3, dtype=np.float64)
    with pytest.raises(BlockedError, match=r"(?s)2 things.*--narrow-float64"):
        TFLite().write(module_of(lambda b, x: core.exp(x) + x, x), path)
    assert not path.exists()
    same_on_litert(path, lambda b, x: core.exp(x) + x, x, narrow_float64=True)


def test_uint64_orders_shifts_and_divides_exactly(path):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 2**64, 400, np.uint64) >> rng.choice(np.uint64([0, 0, 1, 30, 60]), 400) for _ in range(2))

    def program(b, x, y):
        return [x < y, x <= x, core.maximum(x, y), core.minimum(x, y), x >> 32, x >> y % 64, x // y, x % y]

    same_on_litert(path, program, x, y | 1)


def test_an_output_can_be_empty_after_it_was_not(path):
    def program(b, x, rows):
        rows = b.dim(rows)
        return [core.reshape(x[:rows] * 2, (1, rows, x.shape[1], 1)), x[:rows], b.iota(rows)]

    x = normal(4, 3)
    same_on_litert(path, program, x, np.int32(3), also=[(x, np.int32(0)), (x, np.int32(2))])


def test_reversing_a_tensor_that_turns_out_empty(path):
    def program(b, x):
        return [core.reverse(x, [0, 2]), core.reverse(x[:, None, :, None, :, None], [2])]

    same_on_litert(path, program, normal(2, 3, 4), also=[(normal(2, 0, 4),), (normal(0, 3, 4),), (normal(2, 3, 0),)])


@pytest.mark.parametrize("open_axes", [False, True])
def test_reductions_of_high_ranks(path, open_axes):
    def program(b, x):
        return [core.reduce(x, "sum", [0, 2, 4, 6]), core.reduce(x, "max", [7]), core.mean(x, [1, 3])]

    same_on_litert(path, program, normal(1, 2, 1, 3, 2, 2, 1, 2), open_axes=open_axes)


def test_quotients_of_integers_need_no_float64(path):
    def program(b, x, y):
        quotients = x.astype(F64) / y.astype(F64), x.astype(F64) * 0.25, x.astype(F64) / 3
        rounded = [each for quotient in quotients for each in (quotient, core.floor(quotient), core.ceil(quotient))]
        return [each.astype(I32) for each in rounded] + [each.astype(F32) for each in (rounded[0], *rounded[3:])]

    same_on_litert(path, program, np.int32([[7], [-7], [6], [0], [2**31 - 1], [1 - 2**31]]), np.int32([2, -3, 1]))


def test_a_quotient_that_may_be_infinite_needs_float64(path):
    def program(b, x, y):
        return [core.floor(x.astype(F64) / y.astype(F64)).astype(F32)]

    with pytest.raises(BlockedError, match="float64"):
        same_on_litert(path, program, np.int32([7]), np.int32([0]))


def test_positions_that_are_wanted_only_for_their_count(path):
    same_on_litert(path, lambda b, x: b.zeros(core.nonzero(x > 0).shape, F32) + 1, normal(9))
