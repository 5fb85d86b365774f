"""Gradients on core, against `tf.GradientTape`."""

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import assert_close, exported, feed_of, normal

import tfkiln

X, Y = normal(3, 4), normal(3, 4, seed=1)
IMAGE = normal(2, 5, 6, 4)


def matches_tape(function, *inputs, also=(), shapes=("open",), only=("reference",), **options):
    """`function` gives one tensor or a list. The gradient of each, under random weights, is checked by itself."""
    floats = [index for index, x in enumerate(inputs) if np.asarray(x).dtype.kind == "f"]
    for mode in shapes:
        with exported(function, inputs, mode) as (concrete, load, scratch):
            model = load()
            for output in range(len(concrete.outputs)):
                derived = model.gradient(
                    f"y{output}:0", wrt=[f"x{index}:0" for index in floats], output_gradients=True, **options
                )
                runs = {
                    name: backends.RUNNERS[name](derived, scratch)
                    for name in backends.CHOSEN
                    if not only or name in only
                }
                for call in [inputs, *(also if mode == "open" else ())]:
                    y, weights, expected = _by_tape(function, call, output, floats)
                    for name, run in runs.items():
                        results = run(feed_of(call) | {f"grad_y{output}:0": weights})
                        assert_close(results[f"y{output}:0"], y, what=f"output {output} on {name}")
                        for index, want in zip(floats, expected, strict=True):
                            what = f"gradient of output {output} by input {index} on {name}, {mode}"
                            assert_close(results[f"grad_x{index}:0"], want, what=what)


def _by_tape(function, inputs, output, floats):
    tensors = list(map(tf.constant, inputs))
    with tf.GradientTape() as tape:
        tape.watch([tensors[index] for index in floats])
        y = tf.nest.flatten(function(*tensors))[output]
    weights = normal(*y.shape, seed=7, dtype=y.dtype.as_numpy_dtype)
    found = tape.gradient(y, [tensors[index] for index in floats], tf.constant(weights), "zero")
    return y.numpy(), weights, [tf.convert_to_tensor(each).numpy() for each in found]


def test_functions_of_one_element():
    everywhere = "abs negative exp expm1 sin cos tan tanh sigmoid erf erfc square softplus sinh cosh atan asinh floor"
    positive = "sqrt rsqrt log log1p reciprocal"
    layers = [tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.selu, tf.nn.gelu, tf.nn.silu, tf.nn.softsign, tf.nn.leaky_relu]

    def program(x):
        plain = [getattr(tf.math, name)(x) for name in everywhere.split()]
        guarded = [getattr(tf.math, name)(x * x + 0.5) for name in positive.split()]
        return [*plain, *guarded, *(layer(3 * x) for layer in layers), tf.asin(x / 4), tf.acos(x / 4), tf.atanh(x / 4)]

    matches_tape(program, X)


def test_ties_and_kinks():
    def program(x):
        ties = [extreme(*pair) for extreme in (tf.maximum, tf.minimum) for pair in ((x, 0.0), (0.0, x))]
        smooth = [tf.nn.softplus(x), tf.asinh(x), tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(x), x)]
        return [*ties, *smooth, tf.nn.relu(x), tf.nn.relu6(x), tf.clip_by_value(x, 0, 6), tf.nn.elu(x * 50)]

    matches_tape(program, np.float32([-1, 0, 1, 6]))


def test_a_masked_row_of_zeros_spoils_no_gradient():
    def program(x):
        squares = tf.reduce_sum(x * x, 1)
        return [tf.where(squares > 0, root(squares), 0) for root in (tf.sqrt, tf.math.rsqrt)]

    matches_tape(program, np.float32([[0, 0], [3, 4]]))


def test_cross_entropy_with_labels_that_do_not_sum_to_one():
    matches_tape(lambda logits, labels: tf.nn.softmax_cross_entropy_with_logits(labels, logits), X, abs(Y))


def test_ctc_loss():
    def program(logits):
        labels = tf.sparse.from_dense(np.int32([[1, 1, 2], [2, 0, 0]]))
        return tf.compat.v1.nn.ctc_loss(labels, logits, np.int32([6, 3]))

    matches_tape(program, normal(6, 2, 4))


def test_broadcasting_that_is_known_only_at_run_time():
    def program(x, y):
        functions = [tf.add, tf.subtract, tf.multiply, tf.divide, tf.maximum, tf.minimum, tf.atan2, tf.math.floormod]
        others = [(x * x + 1) ** y, tf.where(x > 0, x, y), tf.math.squared_difference(x, y)]
        return [*(function(x, y) for function in functions), *others, tf.math.divide_no_nan(x, tf.nn.relu(y))]

    matches_tape(program, X, Y, also=[(X, Y[:1]), (X[:, :1], Y[:1])])


def test_reductions():
    def program(x):
        reductions = [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod, tf.reduce_logsumexp]
        rows = [tf.nn.softmax(x), tf.nn.log_softmax(x), tf.cumsum(x, 1, True, True), tf.math.cumprod(x + 3, 1)]
        return [*(reduce(x, 1) for reduce in reductions), tf.reduce_prod(x), *rows, tf.math.top_k(x, 2).values]

    matches_tape(program, X, also=[(np.float32([[2, 2, 0], [0, 0, 1]]),)])


def test_moving_elements():
    def program(x, y, at):
        return [
            tf.transpose(x)[::-1, 1::2],
            x[::2, 1:],
            tf.concat([x, y * x], 1),
            tf.pad(x, [[1, 0], [2, 1]]),
            tf.pad(x, [[1, 0], [2, 1]], "REFLECT"),
            tf.tile(x, [2, 1]),
            tf.gather(x, at, axis=1),
            tf.gather(x, tf.stack([at] * 3), batch_dims=1),
            tf.gather_nd(x, at[:, None]),
            tf.tensor_scatter_nd_add(x, at[:, None], y),
            tf.tensor_scatter_nd_update(x, at[:2, None], y[:2]),
            tf.tensor_scatter_nd_max(x, at[:, None], y),
            tf.math.unsorted_segment_sum(x, at, 3),
            tf.math.unsorted_segment_prod(x, at, 3),
            tf.boolean_mask(x, y > 0),
            x[at[0]] * tf.stop_gradient(y[0]),
        ]

    matches_tape(program, X, Y, np.int32([2, 0, 2]), shapes=["static", "open"])


def test_products():
    def program(x, y):
        pairs = [tf.matmul(x, y, True), tf.matmul(x, y, False, True), tf.matmul(x, tf.transpose(y), True, True)[:1]]
        square = tf.matmul(x, x, False, True) + tf.eye(3)
        return [
            *pairs,
            tf.stack([x, y]) @ tf.transpose(y),
            tf.linalg.cholesky(square),
            tf.linalg.triangular_solve(square, y),
        ]

    matches_tape(program, X[:, :3], Y[:, :3], shapes=["static"])


def test_layers_of_images():
    def program(x, kernel):
        return [
            tf.nn.conv2d(x, kernel, 2, "SAME"),
            tf.nn.atrous_conv2d(x, kernel, 2, "VALID"),
            tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME"),
            tf.nn.conv2d_transpose(x, kernel, [2, 10, 12, 4], 2),
            tf.nn.max_pool2d(tf.nn.relu(x), 3, 2, "SAME"),
            tf.nn.avg_pool2d(x, 3, 2, "SAME"),
            tf.image.resize(x, [7, 4]),
            tf.quantization.fake_quant_with_min_max_args(x, -1, 1),
        ]

    matches_tape(program, IMAGE, normal(2, 3, 4, 4), shapes=["static"])


def test_through_complex_numbers():
    def program(x, y):
        z = tf.complex(x, y)
        return [
            tf.abs(tf.signal.rfft(x)),
            tf.math.imag(tf.exp(z) * z / (z + 3)),
            tf.signal.irfft(tf.signal.rfft(x) ** 2),
        ]

    matches_tape(program, X, Y, shapes=["static"])


def recurrence(x, w):
    return tf.scan(lambda h, row: tf.tanh(tf.linalg.matvec(w, h) + row), x, x[0])


def nested_loops(x, w):
    def outer(i, h):
        return i + 1, tf.while_loop(lambda j, _: j <= i, lambda j, h: (j + 1, tf.tanh(h * x[j] + w[0])), (0, h))[1]

    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], outer, (0, x[0]))[1]


def branch_in_loop(x, w):
    return tf.map_fn(lambda row: tf.cond(row[0] > 0, lambda: tf.exp(row) * w[1], lambda: tf.cos(row * row)), x)


def until_large(x, w):
    def step(i, h, rows):
        earlier = rows.read(i // 2)
        return i + 1, h + tf.abs(earlier * w[0]) + 0.5, rows.write(i + 1, tf.sin(h))

    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False).write(0, x[0])
    return tf.while_loop(lambda i, h, _: h[0] < 4, step, (0, x[0], rows))[2].stack()


def lengthening(x, w):
    def step(i, seen):
        return i + 1, tf.concat([seen, tf.tanh(tf.reduce_sum(seen, 0, keepdims=True) @ w)], 0)

    return tf.while_loop(lambda i, _: i < 3, step, (0, x), (tf.TensorShape([]), tf.TensorShape([None, None])))[1]


@pytest.mark.parametrize("function", [recurrence, nested_loops, branch_in_loop, until_large, lengthening])
@pytest.mark.usefixtures("quick_on_reference")
def test_control_flow(function):
    matches_tape(function, X, normal(4, 4), also=[(normal(5, 4), normal(4, 4))], only=None)


class Regression(tf.Module):
    def __init__(self):
        self.weights, self.unused = tf.Variable(normal(4, 2), name="weights"), tf.Variable(1.0)

    @tf.function(input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec([])])
    def loss(self, x, ignored):
        return {"loss": tf.reduce_mean(tf.square(x @ self.weights - 1))}


def test_variables_and_unconnected_inputs(tmp_path):
    module = Regression()
    tf.saved_model.save(module, tmp_path, module.loss)
    model = tfkiln.load(tmp_path)
    (name,) = model._module.variables
    run = model.gradient(wrt=[name, "ignored"]).compile("reference")
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = module.loss(X, 1.0)["loss"]
        expected, results = tape.gradient(loss, module.weights), run(x=X, ignored=1.0)
        assert_close(results[f"grad_{name}"], expected.numpy())
        assert results["grad_ignored"] == 0
        run.variables[name] = module.weights.assign_sub(0.1 * expected).numpy()


@pytest.mark.parametrize(
    ("function", "wrt", "message"),
    [
        (lambda x, n: x * 2, "x9:0", "no input or variable 'x9:0'"),
        (lambda x, n: x * 2, "x1:0", "needs floats"),
        (lambda x, n: tf.cond(n > 0, lambda: x * tf.random.normal([]), lambda: x), "x0:0", "run this random again"),
    ],
)
def test_refusals(function, wrt, message):
    with exported(function, (X, np.int32(1)), "open") as (_, load, _), pytest.raises(tfkiln.Error, match=message):
        load().gradient("y0:0", wrt=wrt).compile("reference")
