"""Arithmetic, activations, casts and the elementary functions."""

import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, both_raise, integers, normal
from support.known_failures import tflite_refuses
from tensorflow import raw_ops as raw

AWKWARD = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 7, 1e-6, np.inf, -np.inf, np.nan])
STATIC = ("static",)
UNARY = "Abs Neg Square Floor Ceil Round Rint Sign Reciprocal Inv Sqrt Rsqrt Exp Log IsNan IsInf IsFinite"


def each(names, *operands):
    """The ops of these names, on the same operands."""
    return [getattr(raw, name).__wrapped__(*operands) for name in names.split()]


def extremes(dtype):
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, 0, 1, 2, 7, info.max // 2, info.max - 1, info.max], dtype)


def test_unary_ops_on_awkward_floats():
    agrees(lambda x: each(UNARY, x), AWKWARD, also=[(np.zeros(0, np.float32),)])


def test_activations():
    names = "Relu Relu6 Elu Selu Softplus Softsign Sigmoid Tanh LeakyRelu Softmax LogSoftmax L2Loss StopGradient"
    agrees(lambda x: each(names, x), normal(4, 9) * 4, also=[(normal(0, 3),), (normal(2, 5) * 100,)])


def test_activation_gradients():
    names = """ReluGrad Relu6Grad EluGrad SeluGrad SoftplusGrad SoftsignGrad SigmoidGrad TanhGrad LeakyReluGrad
        SqrtGrad RsqrtGrad ReciprocalGrad InvGrad"""
    agrees(lambda x, y: each(names, x, y), normal(20) * 2, normal(20, seed=1) * 5, shapes=STATIC)


ELEMENTARY = "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Expm1 Log1p"


def test_unary_ops():
    def function(x):
        return each(f"{UNARY} Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Atanh Expm1 Log1p Erf Erfc", x), tf.acosh(
            1 / x
        )

    agrees(function, np.float32([0.1, 0.5, 0.75, 0.99]), shapes=STATIC)


def test_elementary_functions_on_awkward_floats():
    agrees(lambda x: each(f"{ELEMENTARY} Erf Erfc", x), AWKWARD, shapes=STATIC)


def test_elementary_functions_keep_their_precision_near_zero():
    agrees(
        lambda x: [y / x for y in each("Sinh Asinh Atanh Asin Tan Erf", x)], np.float32([1e-7, -1e-4]), shapes=STATIC
    )


def test_binary_ops_broadcast():
    names = """Add AddV2 Sub Mul Div RealDiv DivNoNan MulNoNan Xdivy Xlogy Xlog1py FloorDiv FloorMod Mod TruncateDiv
        Pow Atan2 Maximum Minimum SquaredDifference Less LessEqual Greater GreaterEqual Equal NotEqual"""
    x, y = np.float32([[0], [1.5], [-3.25], [4]]), np.float32([0.75, -2, 4])
    agrees(lambda x, y: each(names, x, y), x, y, also=[(x[:0], y), (x.T, y[:1])])


def test_binary_ops_on_awkward_floats():
    names = "Maximum Minimum DivNoNan MulNoNan Xdivy Xlogy Less GreaterEqual Equal NotEqual"
    agrees(lambda x: each(names, x[:, None], x), AWKWARD, shapes=STATIC)


INTEGER_BINARY = (
    "AddV2 Sub Mul FloorDiv FloorMod TruncateDiv Maximum Minimum Less Equal BitwiseAnd BitwiseOr BitwiseXor"
)


def test_integer_arithmetic():
    def function(x, y):
        shifts = each("LeftShift RightShift", x, y * 9)
        return each(f"{INTEGER_BINARY} Mod TruncateMod", x, y), each("Abs Neg Sign Invert", x), shifts, y ** abs(y)

    agrees(function, extremes(np.int32)[:, None], np.int32([1, 2, -3, 7]), shapes=STATIC)


def test_every_integer_type():
    dtypes = [np.int8, np.int16, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]

    def function(*xs):
        return [[each(INTEGER_BINARY, x, tf.constant(3, x.dtype)), each("PopulationCount", x)] for x in xs]

    agrees(function, *map(extremes, dtypes), shapes=STATIC)


def test_other_float_types():
    def function(x):
        typed = [tf.cast(x, dtype) for dtype in (tf.float16, tf.bfloat16, tf.float64)]
        names = "Exp Tanh Sigmoid Softplus Sinh Softmax Erf Relu Atan"
        return [[each(names, y), y * y + y, tf.reduce_mean(y)] for y in typed]

    agrees(
        function,
        normal(11),
        shapes=STATIC,
        known_failures=tflite_refuses("AddV2 Atan Erf Exp Mean Mul Relu Sigmoid Sinh Softmax Softplus Tanh"),
    )


def test_complex_numbers():
    def function(x, y):
        z = tf.complex(x, y)
        unary = each(f"{ELEMENTARY} Real Imag Angle Conj ComplexAbs Sign Exp Log Sqrt Tanh Square", z)
        return unary, each("Mul RealDiv SquaredDifference Equal", z, z[::-1]), tf.cast(z, tf.float32)

    agrees(
        function,
        normal(9),
        normal(9, seed=1),
        shapes=STATIC,
        known_failures=tflite_refuses("Acos Asin Asinh Atan Atanh Cos Expm1 Log1p Sin Sinh Tan Tanh", "complex64"),
    )


def test_logic_and_selection():
    def function(x, y):
        p, q = x > 0, y > 0
        selections = [raw.Select(condition=condition, x=x, y=y) for condition in (p, p[:, 0], p[0, 0])]
        others = tf.where(p[:1], x, 2.0), raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.5)
        near = raw.ApproximateEqual(x=x, y=y, tolerance=1.0)
        return each("LogicalAnd LogicalOr Equal", p, q), ~p, selections, others, near, tf.add_n([x, y, x])

    agrees(function, normal(3, 3), normal(3, 3, seed=1))


def test_casts():
    def function(x, n):
        return [tf.cast(value, to) for value in (x, n, x > 0) for to in (tf.int32, tf.int64, tf.bool, tf.float32)]

    agrees(function, np.float32([-2.7, -0.2, 0, 0.9, 100.5]), np.int64([-1, 0, 5, 2**31 - 200]), shapes=STATIC)


def test_bit_patterns():
    def function(x):
        casts = [tf.bitcast(x, to) for to in (tf.int32, tf.uint8, tf.int16, tf.uint64, tf.complex64)]
        back = tf.bitcast(casts[1], tf.float32), tf.bitcast(casts[4], tf.int32)
        stepped = tf.bitcast(tf.math.nextafter(x, x[::-1]), tf.int32)
        return casts, back, stepped, tf.bitcast(raw.Cast(x=x, DstT=tf.float16, Truncate=True), tf.int16)

    agrees(function, normal(5, 2), shapes=STATIC)


def test_losses():
    def function(logits, labels):
        return each("SparseSoftmaxCrossEntropyWithLogits", logits, labels), each(
            "SoftmaxCrossEntropyWithLogits", logits, tf.nn.softmax(-logits)
        )

    agrees(function, normal(4, 5), integers(5, 4))


def test_markers_and_checks_that_pass():
    def function(x):
        with tf.control_dependencies([tf.Assert(tf.size(x) > 0, ["empty {}", tf.size(x)])]):
            checked = each("CheckNumerics CheckNumericsV2", x, "x")
        return checked, each("PreventGradient DebugGradientIdentity", x), tf.ensure_shape(x, [None, 3])

    agrees(function, normal(2, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n: 7 // n, "division by zero"),
        (lambda n: n ** (n - 1), "negative powers"),
        (lambda n: tf.debugging.check_numerics(1 / tf.cast(n, tf.float32), "the inverse"), "the inverse"),
        (lambda n: [tf.debugging.assert_positive(n, message="needs more"), n][1], "needs more"),
        (lambda n: raw.SparseSoftmaxCrossEntropyWithLogits(features=tf.ones([2, 3]), labels=n), "label"),
    ],
)
def test_errors(function, message):
    both_raise(function, np.int32([0, 3]), match=message, shapes=STATIC)


def test_casts_to_narrow_integers_saturate():
    """TensorFlow wraps around on the elements that do not fill a vector register, so there are none."""
    x = np.repeat(np.float32([-40000, -200, -1.5, 0.9, 127.9, 255.9, 300, 70000]), 32)
    agrees(lambda x: [tf.cast(x, to) for to in (tf.uint8, tf.int8, tf.int16)], x, shapes=STATIC)


def test_a_zero_gradient_stays_zero_on_an_infinite_slope():
    def function(y, gradient):
        return each("SqrtGrad", y, gradient), each("RsqrtGrad ReciprocalGrad", 1 / y, gradient)

    agrees(function, np.float32([0, 4]), np.float32([0, 3]), shapes=STATIC)


def test_complex_functions_far_from_one():
    def function(z, scale):
        small = tf.stop_gradient(z / scale)
        return tf.math.log1p(small) * scale, tf.asinh(small) * scale, tf.asinh(tf.stop_gradient(z * scale))

    z = np.complex64([1 + 2j, -3 + 0.5j])
    agrees(
        function, z, np.complex64(1e25), shapes=["static"], known_failures=tflite_refuses("Asinh Log1p", "complex64")
    )


def test_complex_functions_on_their_branch_cuts():
    def function(x, y):
        return each("Asin Acos Asinh Tan", tf.complex(x, y))

    x, y = np.float32([2, -2, 0, 0, 0]), np.float32([0, 0, 2, -2, 100])
    agrees(
        function, x, y, shapes=STATIC, tolerance=1e-4, known_failures=tflite_refuses("Acos Asin Asinh Tan", "complex64")
    )


def test_bitcast_to_a_wider_complex_type():
    def function(x):
        return tf.bitcast(tf.complex(x, -x), tf.complex128)

    agrees(function, normal(3, 2), shapes=STATIC, known_failures=tflite_refuses("Bitcast"))
