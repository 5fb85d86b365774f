"""The single ops that ops.py times: a TensorFlow function, its NumPy twin where there is one, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Case:
    tensorflow: Callable
    numpy: Callable | None
    inputs: tuple[Callable, ...]


CASES = {}


def add(name, tensorflow, numpy, *inputs):
    assert name not in CASES, name
    CASES[name] = Case(tensorflow, numpy, inputs)


def data(*shape, dtype="float32", low=None, high=100):
    """Normal floats, or with `low`, uniform ones. Integers are below `high`."""

    def make(random):
        kind = np.dtype(dtype).kind
        if kind == "b":
            return random.random(shape) < 0.5
        if kind in "iu":
            return random.integers(low or 0, high, shape).astype(dtype)
        if kind == "c":
            return (random.normal(size=shape) + 1j * random.normal(size=shape)).astype(dtype)
        return (random.normal(size=shape) if low is None else random.uniform(low, high, shape)).astype(dtype)

    return make


def text(sizes):
    return "x".join(map(str, sizes))


def constant(*shape):
    return data(*shape)(np.random.default_rng(1)) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32)


SQUARE = (1000, 1003)

# Elementwise arithmetic.
for dtype in ("float32", "float64", "float16", "int8", "int32", "int64", "complex64"):
    add(f"arithmetic/mul {dtype}", tf.multiply, np.multiply, *[data(*SQUARE, dtype=dtype)] * 2)
for dtype in ("float32", "int32", "int64"):
    operands = data(*SQUARE, dtype=dtype, low=-1000, high=1000), data(*SQUARE, dtype=dtype, low=1, high=50)
    add(f"arithmetic/floor_divide {dtype}", tf.math.floordiv, np.floor_divide, *operands)
    add(f"arithmetic/mod {dtype}", tf.math.floormod, np.mod, *operands)
for dtype in ("float32", "uint8"):
    add(f"arithmetic/maximum {dtype}", tf.maximum, np.maximum, *[data(*SQUARE, dtype=dtype)] * 2)
    add(f"arithmetic/less {dtype}", tf.less, np.less, *[data(*SQUARE, dtype=dtype)] * 2)
add("arithmetic/divide float32", tf.divide, np.divide, *[data(*SQUARE)] * 2)
add("arithmetic/where float32", tf.where, np.where, data(*SQUARE, dtype="bool"), *[data(*SQUARE)] * 2)
add("arithmetic/and bool", tf.logical_and, np.logical_and, *[data(2000, 2003, dtype="bool")] * 2)
add("arithmetic/shift int32", lambda x: tf.bitwise.right_shift(x, 3), lambda x: x >> 3, data(*SQUARE, dtype="int32"))
add("arithmetic/clip float32", lambda x: tf.clip_by_value(x, -1, 1), lambda x: np.clip(x, -1, 1), data(*SQUARE))
for shapes in (
    [(300_000, 3), (3,)],
    [(300_000, 3), (300_000, 1)],
    [(40_000, 21), (21,)],
    [(1000, 1), (1, 1003)],
    [(8, 56, 56, 40), (8, 1, 1, 40)],
    [(16, 1, 64, 5), (1, 200, 1, 5)],
):
    add(f"broadcast/add {text(shapes[0])} {text(shapes[1])}", tf.add, np.add, *(data(*shape) for shape in shapes))
for source, target in (
    ("uint8", "float32"),
    ("float32", "uint8"),
    ("float32", "int32"),
    ("float32", "float16"),
    ("float16", "float32"),
    ("float32", "float64"),
    ("int64", "float32"),
    ("int64", "int32"),
    ("bool", "float32"),
):
    functions = lambda x, to=target: tf.cast(x, to), lambda x, to=target: x.astype(to)
    add(f"cast/{source} to {target}", *functions, data(*SQUARE, dtype=source, low=0))

# Functions of one or two elements.
for dtype in ("float32", "float64"):
    for name in ("exp", "expm1", "tanh", "sin", "cos", "floor"):
        add(f"function/{name} {dtype}", getattr(tf.math, name), getattr(np, name), data(500, 1003, dtype=dtype))
    positive = data(500, 1003, dtype=dtype, low=0.01, high=9)
    for name in ("log", "log1p", "sqrt"):
        add(f"function/{name} {dtype}", getattr(tf.math, name), getattr(np, name), positive)
    for name in ("sigmoid", "erf", "softplus"):
        add(f"function/{name} {dtype}", getattr(tf.math, name), None, data(500, 1003, dtype=dtype))
    add(f"function/pow {dtype}", tf.pow, np.power, positive, data(500, 1003, dtype=dtype))
    add(f"function/atan2 {dtype}", tf.atan2, np.arctan2, *[data(500, 1003, dtype=dtype)] * 2)
for name, twin in (("tan", np.tan), ("asin", np.arcsin), ("sinh", np.sinh), ("erfc", None), ("lgamma", None)):
    add(f"function/{name} float32", getattr(tf.math, name), twin, data(500, 1003, low=0.01, high=0.99))
add("function/gelu float32", tf.nn.gelu, None, data(500, 1003))
add("function/tanh float16", tf.tanh, np.tanh, data(500, 1003, dtype="float16"))
add("function/abs complex64", tf.abs, np.abs, data(500, 1003, dtype="complex64"))


# Reductions and scans.
def along(family, name, tensorflow, numpy, shape, axis, dtype="float32"):
    label = "all" if axis is None else f"axis {text(np.atleast_1d(axis))}"
    functions = lambda x: tensorflow(x, axis), numpy and (lambda x: numpy(x, axis))
    add(f"{family}/{name} {text(shape)} {label} {dtype}", *functions, data(*shape, dtype=dtype))


for shape, axis in (
    (SQUARE, None),
    (SQUARE, 0),
    (SQUARE, 1),
    ((1024, 4096), 0),
    ((300_000, 3), 0),
    ((300_000, 3), 1),
    ((3, 300_000), 1),
    ((100_000, 10), 1),
    ((64, 49, 320), 1),
    ((8, 56, 56, 40), (0, 1, 2)),
    ((30, 100, 300), (0, 2)),
):
    along("reduce", "sum", tf.reduce_sum, np.sum, shape, axis)
for axis in (0, 1):
    along("reduce", "max", tf.reduce_max, np.max, SQUARE, axis)
    along("reduce", "max", tf.reduce_max, np.max, (2000, 2003), axis, "uint8")
    along("reduce", "argmax", tf.argmax, np.argmax, SQUARE, axis)
    along("scan", "cumsum", tf.cumsum, np.cumsum, SQUARE, axis)
    for dtype in ("float64", "int64"):
        along("reduce", "sum", tf.reduce_sum, np.sum, SQUARE, axis, dtype)
along("reduce", "mean", tf.reduce_mean, np.mean, SQUARE, 1, "float16")
along("reduce", "variance", tf.math.reduce_variance, np.var, SQUARE, 0)
along("reduce", "logsumexp", tf.reduce_logsumexp, None, SQUARE, 1)
along("reduce", "all", tf.reduce_all, np.all, (2000, 2003), 0, "bool")
along("reduce", "argmax", tf.argmax, np.argmax, (1_000_000,), 0)
along("reduce", "argmax", tf.argmax, np.argmax, (100_000, 10), 1)
along("reduce", "argmin", tf.argmin, np.argmin, SQUARE, 1, "int32")
along("scan", "cumsum", tf.cumsum, np.cumsum, (1_000_000,), 0)
along("scan", "cumsum", tf.cumsum, np.cumsum, SQUARE, 1, "int64")
along("scan", "cumsum", tf.cumsum, np.cumsum, (100_000, 10), 1)


# Norms, softmax and their gradients.
def normalised(x, axes):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3)


def group_norm(x):
    return tf.reshape(normalised(tf.reshape(x, [-1, 64, 64, 16, 4]), [1, 2, 4]), [-1, 64, 64, 64])


def rms_norm(x):
    return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6)


def gradient_of(function):
    def gradient(x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, upstream)

    return gradient


for shape in ((1000, 1003), (200_000, 3), (50_000, 21), (4, 50_257)):
    add(f"norm/softmax {text(shape)}", tf.nn.softmax, None, data(*shape))
add("norm/softmax 8x21x4096 axis 1", lambda x: tf.nn.softmax(x, 1), None, data(8, 21, 4096))
add("norm/softmax 1000x1003 float64", tf.nn.softmax, None, data(*SQUARE, dtype="float64"))
for name, function, shape in (
    ("log_softmax", tf.nn.log_softmax, SQUARE),
    ("layer", lambda x: normalised(x, [-1]), (1024, 768)),
    ("rms", rms_norm, (1024, 768)),
    ("instance", lambda x: normalised(x, [1, 2]), (2, 96, 96, 48)),
    ("batch", lambda x: normalised(x, [0, 1, 2]), (16, 32, 32, 48)),
    ("group", group_norm, (2, 64, 64, 64)),
):
    add(f"norm/{name} {text(shape)}", function, None, data(*shape))
    add(f"norm/{name} gradient {text(shape)}", gradient_of(function), None, data(*shape), data(*shape))

# Moving elements.
for shape, axes, dtype in (
    (SQUARE, (1, 0), "float32"),
    ((1024, 1024), (1, 0), "float32"),
    (SQUARE, (1, 0), "float64"),
    ((2000, 2003), (1, 0), "uint8"),
    ((8, 224, 224, 3), (0, 3, 1, 2), "float32"),
    ((8, 3, 224, 224), (0, 2, 3, 1), "float32"),
    ((8, 56, 56, 40), (0, 3, 1, 2), "float32"),
    ((8, 128, 12, 64), (0, 2, 1, 3), "float32"),
    ((30, 31, 32, 33), (3, 2, 1, 0), "float32"),
):
    functions = lambda x, axes=axes: tf.transpose(x, axes), lambda x, axes=axes: x.transpose(axes).copy()
    add(f"layout/transpose {text(shape)} to {text(axes)} {dtype}", *functions, data(*shape, dtype=dtype))
for shape, axis in (((500, 1003), 0), ((500, 1003), 1), ((100_000, 3), 1)):
    functions = lambda *xs, axis=axis: tf.concat(xs, axis), lambda *xs, axis=axis: np.concatenate(xs, axis)
    add(f"layout/concat {text(shape)} axis {axis}", *functions, *[data(*shape)] * 3)
FRAME = [(0, 0), (1, 2), (1, 2), (0, 0)]
add("layout/stack last", lambda *xs: tf.stack(xs, -1), lambda *xs: np.stack(xs, -1), *[data(500, 1003)] * 2)
add("layout/pad", lambda x: tf.pad(x, FRAME), lambda x: np.pad(x, FRAME), data(8, 56, 56, 40))
add("layout/reflect", lambda x: tf.pad(x, FRAME, "REFLECT"), lambda x: np.pad(x, FRAME, "reflect"), data(8, 56, 56, 40))
add("layout/reverse rows", lambda x: tf.reverse(x, [1]), lambda x: x[:, ::-1].copy(), data(*SQUARE))
add("layout/reverse channels", lambda x: x[..., ::-1], lambda x: x[..., ::-1].copy(), data(8, 224, 224, 3))
add("layout/every other", lambda x: x[:, ::2], lambda x: x[:, ::2].copy(), data(*SQUARE))
add("layout/tile", lambda x: tf.tile(x, [3, 5]), lambda x: np.tile(x, [3, 5]), data(300, 201))
add("layout/roll", lambda x: tf.roll(x, 7, 1), lambda x: np.roll(x, 7, 1), data(*SQUARE))
add("layout/depth_to_space", lambda x: tf.nn.depth_to_space(x, 2), None, data(4, 128, 128, 12))

# Positions that come from data.
for table, count in (((50_000, 64), 16_000), ((50_000, 3), 200_000), ((100_000,), 500_000)):
    picks = data(count, dtype="int32", high=table[0])
    add(f"index/gather {text(table)}", tf.gather, lambda x, at: np.take(x, at, 0), data(*table), picks)
PICKS = data(500, dtype="int32", high=1003)
add("index/gather columns", lambda x, at: tf.gather(x, at, axis=1), lambda x, at: x.take(at, 1), data(*SQUARE), PICKS)
PAIRS = data(200_000, 2, dtype="int32", high=1000)
add("index/gather_nd", tf.gather_nd, lambda x, at: x[at[:, 0], at[:, 1]], data(*SQUARE), PAIRS)
add("index/scatter_nd_add", tf.tensor_scatter_nd_add, None, data(*SQUARE), PAIRS, data(200_000))
for shape in ((16_000, 64), (200_000, 3), (500_000,)):
    segments = data(shape[0], dtype="int32", high=2000)
    add(
        f"index/segment_sum {text(shape)}",
        lambda x, at: tf.math.unsorted_segment_sum(x, at, 2000),
        None,
        data(*shape),
        segments,
    )
SEGMENTS = data(16_000, dtype="int32", high=200)
add("index/segment_max", lambda x, at: tf.math.unsorted_segment_max(x, at, 200), None, data(16_000, 64), SEGMENTS)
add("index/bincount", tf.math.bincount, np.bincount, data(500_000, dtype="int32", high=2000))
add("index/one_hot", lambda at: tf.one_hot(at, 1003), None, data(1000, dtype="int32", high=1003))
add("index/boolean_mask", tf.boolean_mask, lambda x, mask: x[mask], data(500_000), data(500_000, dtype="bool"))

# Ordering.
for shape, dtype in (
    ((300_000,), "float32"),
    ((300, 1003), "float32"),
    ((10_000, 30), "float32"),
    ((300, 1003), "int64"),
):
    values = data(*shape, dtype=dtype, high=1 << 30)
    functions = lambda x: tf.argsort(x, stable=True), lambda x: np.argsort(x)
    add(f"order/argsort {text(shape)} {dtype}", *functions, values)
    add(f"order/sort {text(shape)} {dtype}", tf.sort, np.sort, values)
for shape, count in (((8, 100_000), 50), ((1, 1_000_000), 100), ((1000, 1003), 5), ((16, 20_000), 2000)):
    add(f"order/top {count} of {text(shape)}", lambda x, k=count: tf.math.top_k(x, k).indices, None, data(*shape))

# Products.
for sizes, dtype in (
    ((384, 384, 384), "float32"),
    ((384, 384, 384), "float64"),
    ((512, 512, 512), "float64"),
    ((131, 257, 67), "float64"),
    ((1, 1003, 1000), "float64"),
    ((1000, 1003, 1), "float64"),
    ((256, 256, 256), "int32"),
    ((256, 256, 256), "int64"),
    ((256, 256, 256), "float16"),
    ((192, 192, 192), "complex64"),
):
    twin = np.matmul if dtype in ("float32", "float64", "complex64") else None  # Its other types take seconds.
    add(
        f"product/matmul {text(sizes)} {dtype}",
        tf.matmul,
        twin,
        data(*sizes[:2], dtype=dtype),
        data(*sizes[1:], dtype=dtype),
    )
DOUBLES = data(384, 384, dtype="float64")
add(
    "product/matmul transposed float64",
    lambda x, y: tf.matmul(x, y, False, True),
    lambda x, y: x @ y.T,
    DOUBLES,
    DOUBLES,
)
add("product/matmul batched 4x4 float64", tf.matmul, np.matmul, *[data(20_000, 4, 4, dtype="float64")] * 2)
for depth, columns, dtype in ((3, 32, "float32"), (40, 40, "float32"), (16, 16, "float64")):
    kernel = constant(3, 3, depth, columns).astype(dtype)
    image = data(2, 56, 56, depth, dtype=dtype)
    add(f"product/conv {depth} to {columns} {dtype}", lambda x, w=kernel: tf.nn.conv2d(x, w, 1, "SAME"), None, image)

# Pools and resizes.
for shape, dtype in (
    ((8, 56, 56, 40), "float32"),
    ((8, 224, 224, 3), "float32"),
    ((8, 320, 320, 1), "float32"),
    ((8, 56, 56, 40), "float64"),
):
    image = data(*shape, dtype=dtype)
    add(f"image/max_pool {text(shape)} {dtype}", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), None, image)
    add(f"image/avg_pool {text(shape)} {dtype}", lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"), None, image)
for shape, size, dtype in (
    ((8, 240, 320, 3), (128, 128), "uint8"),
    ((1, 64, 64, 21), (256, 256), "float32"),
    ((2, 200, 200, 1), (500, 500), "float32"),
):
    for method in ("bilinear", "nearest"):
        name = f"image/{method} {text(shape)} to {text(size)} {dtype}"
        add(name, lambda x, size=size, method=method: tf.image.resize(x, size, method), None, data(*shape, dtype=dtype))

# Fourier transforms.
for shape, dtype in (
    ((256, 1024), "complex64"),
    ((200, 1000), "complex64"),
    ((64, 1009), "complex64"),
    ((2, 65_536), "complex64"),
    ((256, 512), "complex128"),
):
    add(f"fourier/fft {text(shape)} {dtype}", tf.signal.fft, np.fft.fft, data(*shape, dtype=dtype))
for shape in ((400, 512), (1000, 400), (4, 48_000)):
    add(f"fourier/rfft {text(shape)}", tf.signal.rfft, np.fft.rfft, data(*shape))
add("fourier/irfft 400x257", tf.signal.irfft, np.fft.irfft, data(400, 257, dtype="complex64"))
add("fourier/fft2d 4x256x256", tf.signal.fft2d, np.fft.fft2, data(4, 256, 256, dtype="complex64"))
