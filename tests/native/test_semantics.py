"""Generated C computes what core says, in every dtype."""

import math

import ml_dtypes
import numpy as np
import pytest
from support.core_programs import executable, same_as_reference
from support.core_semantics import CASES, normal

from tfkiln import core
from tfkiln.core import fourier
from tfkiln.ir import dtypes
from tfkiln.ir.dtypes import F16, F32

BINARY = ["add", "sub", "mul", "div", "equal", "not_equal"]
ORDERED = ["max", "min", "less", "less_equal", "rem"]
ANALYTIC = ["neg", "abs", "sign", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "logistic"]
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-6, "complex64": 1e-5}


def on_native(program, *arrays, **options):
    assert not same_as_reference(program, *arrays, backend="native", **options).host_ops


def apply_all(b, x, y, unary, binary):
    return [*(b.emit(kind, x) for kind in unary), *(b.emit(kind, x, y) for kind in binary)]


@pytest.mark.parametrize("open_axes", [True, False], ids=["open", "static"])
@pytest.mark.parametrize("name", CASES)
def test_edge_cases(name, open_axes):
    program, arrays, also = CASES[name]
    on_native(program, *arrays, also=also if open_axes else (), open_axes=open_axes)


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integers_wrap_around(name):
    limits = np.iinfo(name)
    x = np.array([limits.min, limits.max, limits.max - 1, 0, 1, 5, 77, limits.min + 1, 3], name)
    y = np.array([3, limits.max, 2, 7, limits.max // 2, 1, 6, 5, 100], name)

    def program(b, x, y):
        plain = apply_all(b, x, y, ["neg", "abs", "sign", "not"], [*BINARY, *ORDERED, "and", "or", "xor", "pow"])
        folds = [core.reduce(x, kind) for kind in ("sum", "prod", "max", "min")]
        return [*plain, x << (y & 7), x >> (y & 7), *folds, core.argsort(x), x.astype(F32), x.astype(dtypes.I8)]

    on_native(program, x, y, open_axes=False)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_floats(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    x = np.array([0.0, -0.0, 0.5, -1.5, 2.5, 1e-3, 7.3, -3.1, np.inf, -np.inf, np.nan], dtype)

    def program(b, x, y):
        unary = [*ANALYTIC, "floor", "ceil", "round", "erf", "erfc"]
        results = apply_all(b, x, y, unary, [*BINARY, *ORDERED, "pow", "atan2"])
        return [result.astype(F32) if result.dtype == dtypes.BF16 else result for result in results]

    on_native(program, x, np.roll(x, 3), open_axes=False, tolerance=TOLERANCES.get(name, 1e-13))


@pytest.mark.parametrize("name", ["complex64", "complex128"])
def test_complex_numbers(name):
    z = (normal(7) + 1j * normal(7, 1)[:, 0]).astype(name)

    def program(b, x, y):
        product = core.matmul(x[:, None], y[None, :])
        return [*apply_all(b, x, y, [*ANALYTIC, "real", "imag"], [*BINARY, "pow"]), core.reduce(x, "prod"), product]

    on_native(program, z, np.roll(z, 1), open_axes=False, tolerance=TOLERANCES.get(name, 1e-13))


@pytest.mark.parametrize("dtype", [F16, dtypes.BF16], ids=str)
def test_sixteen_bit_floats_convert_exactly(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    wide = every.astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (wide[:-1] + wide[1:]) / 2
        between = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        expected = between.astype(dtype.numpy).astype(np.float32)
    run = executable(lambda b, x, y: [x.astype(F32), y.astype(dtype)], every, between, backend="native")
    widened, narrowed = run.call(every, between)
    np.testing.assert_array_equal(widened, wide)
    np.testing.assert_array_equal(narrowed.astype(np.float32), expected)


@pytest.mark.parametrize("name", ["float32", "float64", "int32", "int64", "uint64"])
def test_rows_of_any_length_sort_and_select_stably(name):
    """Rows are ranked, sorted by digits or searched with a heap, by one thread or by several, with and without ties."""

    def program(b, x, count):
        return [core.argsort(x), *core.top_k(x, b.dim(count))]

    def rows(shape, distinct):
        x = np.random.default_rng(shape).integers(-distinct, distinct, shape) * (1 if distinct < 9 else 7919)
        if name.startswith("float"):
            x = np.where(x == 2, np.nan, x * np.exp(normal(*shape) * (distinct > 9) * 9))
        return x.astype(name)

    shapes = [(3, 1), (70, 33), (3, 64), (2, 128), (5, 129), (2, 9000), (1, 40_000)]
    calls = [
        (rows(shape, distinct), np.int32(min(count, shape[1])))
        for shape in shapes
        for distinct, count in ((4, 7), (1 << 40, 60), (1 << 12, 3000))
    ]
    on_native(program, *calls[0], also=calls, threads=3)


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("float32", [1, 2, 30, 77, 512, 134, 6000]),
        ("float64", [12, 35, 67]),
        pytest.param("float32", [3, 61, 122, 2048, 4096, 4099, 1 << 17, 99_000], marks=pytest.mark.slow),
    ],
)
def test_fourier_transforms(name, lengths):
    def program(b, *signals):
        results = []
        for x in signals:
            z, length = core.make_complex(x, core.reverse(x, [1])), x.shape[1]
            spectra = [fourier.fft(z), fourier.rfft(x)]
            inverses = [fourier.fft(z, inverse=True), fourier.irfft(z[:, : length // 2 + 1], length)]
            results += [*(y / math.sqrt(length) for y in spectra), *(y * math.sqrt(length) for y in inverses)]
        return results

    signals = [normal(19 if length < 1000 else 2, length, dtype=name) for length in lengths]
    on_native(program, *signals, open_axes=False, tolerance=1e-5 if name == "float32" else 1e-13)


def test_long_sums_lose_nothing():
    x = np.full((1 << 21, 4), 0.1, np.float32)
    on_native(lambda b, x: [core.reduce(x, "sum"), core.reduce(x, "sum", [0])], x, tolerance=2e-6)


def test_a_product_is_rounded_before_it_is_added_to():
    x = normal(40)
    (difference,) = executable(lambda b, x, y: x * x - y, x, x, backend="native").call(x, x * x)
    assert not difference.any()
