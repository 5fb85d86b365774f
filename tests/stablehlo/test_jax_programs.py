"""JAX functions, exported with fixed and with open sizes, against JAX's own answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import backends
from support.harness import assert_close, normal

import tfkiln

SPECIAL = np.float32([0, -0.0, 0.5, -1.5, 2.5, 3e9, -3e9, 300, np.inf, -np.inf, np.nan, 1e-30])
INTEGERS = np.int32([0, 1, -1, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31) + 1, 2, -2])
IMAGES, KERNEL = normal(3, 7, 8, 4), normal(3, 3, 4, 6, seed=1)
NHWC = ("NHWC", "HWIO", "NHWC")


def floats(x):
    y = x[::-1]
    return [
        *(f(x) for f in (jnp.sign, jnp.cbrt, lax.round, jnp.round, jnp.isfinite, jax.nn.sigmoid, jax.nn.softplus)),
        *(f(x) for f in (lax.erf, lax.erfc, lambda x: lax.reduce_precision(x, 5, 10), lambda x: jnp.clip(x, -1, 2))),
        *(x.astype(dtype) for dtype in (jnp.int32, jnp.uint8, jnp.uint32, bool)),
        jnp.maximum(x, y),
        jnp.arctan2(x, y),
        jnp.maximum(x.astype(jnp.bfloat16), jnp.bfloat16(1.5)).astype(jnp.float32),
        lax.bitcast_convert_type(x, jnp.uint8),
        jnp.where(abs(x) < 1, x * 2, 1 / x),
    ]


def integers(x):
    y = x[::-1]
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    return [*(f(x, y) for f in (lax.div, lax.rem, jnp.mod, *shifts)), x // 4, lax.clz(x), lax.population_count(x)]


def layouts(x):
    return [
        x[:, 1::2, ::-1].transpose(2, 0, 3, 1),
        lax.pad(x, 1.5, [(1, 0, 0), (-1, 2, 1), (2, -3, 2), (0, 0, 0)]),
        jnp.concatenate([x, x[:1]]).reshape(-1, 4),
        jnp.repeat(x, 2, 1) + jnp.arange(4.0) + jnp.arange(x.shape[0])[:, None, None, None],
        x[: x.shape[0] // 2].sum(0),
        lax.broadcast_in_dim(x[0, :, :, 0], (2, 7, 3, 8), (1, 3)),
        jnp.tril(x),
    ]


def indexing(x, i):
    return [
        x[:, i],
        jnp.take(x, i, 2),
        x[:, i % 7, i % 8],
        jnp.take_along_axis(x, jnp.broadcast_to(i[:4] % 8, (*x.shape[:2], 2, 4)), 2),
        lax.dynamic_slice(x, (0, i[0], i[1], 0), (1, 3, 2, 4)),
        lax.dynamic_slice_in_dim(x, i[2], 3, 1),
        jax.vmap(lambda at: lax.dynamic_slice(x[0], (at, at - 2, 1), (2, 3, 2)))(i),
        jax.vmap(lambda row, at: row[at])(x, jnp.arange(x.shape[0])),
        lax.dynamic_update_slice(x, x[:, :2, :3], (0, i[3], i[1], 0)),
        x.at[:, i].add(1.0),
        x.at[0, i, i].max(0.5),
        x.at[:, :, i[:2], 1:3].set(x[:, :, :2, :2]),
        x.at[:, i[:2]].apply(jnp.tanh),
        jax.grad(lambda x: jax.vmap(lambda at: lax.dynamic_slice(x[0], (at, 1, 0), (2, 3, 4)))(i).sum())(x),
        jax.ops.segment_sum(x[0, :5], i, 4),
    ]


def reductions(x):
    with_nan = x.at[0, 2].set(jnp.nan).round()
    return [
        x.mean((0, 2)),
        x.var(-1),
        x.prod(3),
        (x > 1).any(1),
        lax.reduce(x, 0.5, lax.max, [2]),
        lax.reduce((x * 9).astype(int), 0, lax.bitwise_xor, [1, 3]),
        with_nan.argmax(1),
        with_nan.argmin(3),
        *(jax.nn.softmax(x, axis) for axis in (1, -1)),
        jax.nn.log_softmax(x),
        jnp.cumsum(x, 1),
        lax.cummax(x, 2, reverse=True),
    ]


def windows(x):
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")

    def sums(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    return [
        sums(x) / sums(jnp.ones((1, 7, 8, 1))),
        sums(x) / 9,
        pool(x),
        jax.grad(lambda x: (pool(x) ** 2).sum())(x),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 3, 2), (1, 1, 2, 1), "SAME", (1, 2, 1, 1), (1, 1, 2, 1)),
        lax.reduce_window(x.reshape(-1, 224), jnp.inf, lax.min, (1, 50), (1, 20), "VALID"),
        lax.reduce_window(x, -jnp.inf, jnp.logaddexp, (1, 2, 2, 1), (1, 1, 3, 1), "SAME"),
    ]


def products(x):
    def depthwise(kernel):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, NHWC, 4)

    square = x[0, :4, :4, 0] + 4 * jnp.eye(4)
    return [
        jnp.einsum("bhwc,wcd->dbh", x, normal(8, 4, 5)),
        jnp.einsum("dh,bhwc->bdwc", normal(5, 7), x),
        jnp.einsum("bhwc,bkwc->wbkh", x, x),
        jnp.vdot(x, x),
        lax.conv_general_dilated(x, KERNEL, (2, 1), [(1, -1), (0, 2)], None, (1, 2), NHWC),
        lax.conv(x.transpose(0, 3, 1, 2), KERNEL.transpose(3, 2, 0, 1), (1, 1), "SAME"),
        *(lax.conv_transpose(x, KERNEL, (stride, 2), "SAME") for stride in (2, 4)),
        jax.grad(lambda kernel: (depthwise(kernel) ** 2).mean())(KERNEL[:, :, :1, :4]),
        jnp.fft.irfft2(jnp.fft.rfft2(x) * (1 + 2j)),
        abs(jnp.fft.ifft(jnp.fft.fft(x, axis=1), axis=2)),
        square @ x[0, 0].T,
    ]


def sorting(x):
    ties = x.round().at[0, 0, 0, 0].set(jnp.nan)
    return [
        jnp.sort(ties, 1),
        jnp.argsort(ties, 2),
        jnp.argsort(x, 1, descending=True),
        *lax.sort((ties, (x * 3).astype(int), x), 2, num_keys=2),
        *lax.top_k(x, 2),
    ]


def control(x):
    def step(level, frame):
        return 0.5 * level + frame, jnp.tanh(level)

    frames = x.swapaxes(0, 1)
    return [
        *lax.scan(step, frames[0], frames, reverse=True),
        lax.scan(step, x[0], x)[1],
        lax.while_loop(lambda y: abs(y).max() < 100, lambda y: y * 2, x),
        lax.cond(x[0, 0, 0, 0] > 0, jnp.sin, jnp.cos, x),
        lax.switch((x[0, 0, 0, 1] * 3).astype(int), [jnp.abs, jnp.exp, jnp.negative], x),
        jax.random.normal(jax.random.key(1), (5,)),
    ]


PROGRAMS = {
    floats: [SPECIAL],
    integers: [INTEGERS],
    indexing: [IMAGES, np.int32([2, 6, -1, 40, 2])],
    **{program: [IMAGES] for program in (layouts, reductions, windows, products, sorting, control)},
}


def loaded(program, arrays, folder, is_open):
    (batch,) = jax.export.symbolic_shape("batch")
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    if is_open:
        specs[0] = jax.ShapeDtypeStruct((batch, *arrays[0].shape[1:]), arrays[0].dtype)
    (folder / "model.stablehlo").write_bytes(jax.export.export(jax.jit(program))(*specs).mlir_module_serialized)
    return tfkiln.load(folder / "model.stablehlo")


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_gives_jaxs_answers(program, is_open, tmp_path):
    arrays = PROGRAMS[program]
    model, expected = loaded(program, arrays, tmp_path, is_open), jax.jit(program)(*arrays)
    model._instruments.verify = True
    for backend in {"reference", "native" if is_open else "reference"}.intersection(backends.CHOSEN):
        results = model.compile(backend)({f"arg_{place}": x for place, x in enumerate(arrays)})
        for (name, got), want in zip(results.items(), expected, strict=True):
            assert_close(got, np.asarray(want), what=f"{name} on {backend}")


def test_what_jax_spells_out_becomes_composites_again(tmp_path):
    def layer(x):
        x = jax.nn.standardize(jax.nn.gelu(x @ normal(4, 4), approximate=False), algorithm="stable")
        return jax.nn.softmax(jax.nn.silu(x) @ normal(4, 4))

    kinds = {op.kind for op in loaded(layer, [IMAGES], tmp_path, is_open=True)._core().walk()}
    assert kinds - {"constant", "require", "return"} == {"matmul", "gelu", "normalize", "swish", "softmax"}


def test_a_shape_that_the_export_rules_out_is_refused(tmp_path):
    run = loaded(lambda x: x + 1, [IMAGES], tmp_path, is_open=True).compile("reference")
    with pytest.raises(tfkiln.Error, match="Expected value >= 1 for dimension variable 'batch'"):
        run(IMAGES[:0])
