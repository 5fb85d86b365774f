"""The TensorFlow ops whose gradient is not that of their lowering. No other op needs a rule here.

A lowering may have a kink where the op has none, may be an approximation, or may overflow in a choice that it does not
take. TensorFlow also has conventions of its own: for ties, for what counts as flat, and for approximate gradients.
"""

import math
from collections.abc import Callable
from typing import Any

from tfkiln import core
from tfkiln.autodiff.protocol import Gradients, Step, rule
from tfkiln.autodiff.rules.arithmetic import by_derivative, flat
from tfkiln.core import Tensor, conj, matmul, select
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf.lowerings.diagonals import diagonal_numbers
from tfkiln.tf.lowerings.segments import reduce_segments
from tfkiln.tf.lowerings.solvers import adjoint_of, identity_like
from tfkiln.tf.lowerings.state import value_form

WITH_STATISTICS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
"""Their second and third results, a mean and a variance, pass no gradient on."""


def _tf(kind: str, x: Tensor, *others: Tensor, **attrs: Any) -> Any:
    """The lowering of a TensorFlow op, applied to tensors."""
    return all_lowerings()[kind].function(x.builder, x, *others, **attrs)


@rule(
    "tf.Identity",
    "tf.QuantizeAndDequantize",
    "tf.QuantizeAndDequantizeV2",
    "tf.QuantizeAndDequantizeV3",
    broadcasts=True,
)
def straight_through(s: Step, *_: Tensor) -> Gradients:
    return [s.g]


@rule("tf.CTCLoss", broadcasts=True)
def ctc_loss(s: Step, *_: Tensor) -> Gradients:
    """The op's second result is the gradient of its first."""
    return [s.g[:, None] * s.results[1]]


@rule("tf.SoftmaxCrossEntropyWithLogits", broadcasts=True)
def cross_entropy(s: Step, logits: Tensor, labels: Tensor) -> Gradients:
    """TensorFlow differentiates as if each row of labels summed to one."""
    logits = core.broadcast_to(logits, core.broadcast_shapes(logits.shape, labels.shape))
    g, shares, of_error = s.g[:, None], core.softmax(logits), s.gradients[1]
    through_error = (of_error - core.reduce(of_error * shares, "sum", [1], keepdims=True)) * shares
    return [g * (shares - labels) + through_error, -g * core.log_softmax(logits)]


@rule("tf.NthElement", broadcasts=True)
def nth_element(s: Step, x: Tensor, n: Tensor) -> Gradients:
    hits = core.equal(x, s.y[..., None]).astype(x.dtype)
    return [hits * s.g[..., None] / core.reduce(hits, "sum", [-1], keepdims=True)]


@rule("tf.SegmentMax", "tf.SegmentMin", broadcasts=True)
def segment_extreme(s: Step, x: Tensor, ids: Tensor) -> Gradients:
    """Elements that tie share the gradient, even if they equal the infinity that the reduction starts from."""
    hits = core.equal(x, core.gather(s.y, ids)).astype(x.dtype)
    return [hits * core.gather(s.g / reduce_segments(hits, ids, s.y.shape[0], "add"), ids)]


def _linear_in_second(kind: str, by_first: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[..., Gradients]:
    """For gradient ops. Their lowerings pass a zero `dy` through a select, which would lose the derivative there."""
    return lambda s, y, dy: [conj(s.g) * by_first(conj(y), dy, s.y), _tf(kind, conj(y), s.g)]


@rule("tf.ImageProjectiveTransformV2", "tf.ImageProjectiveTransformV3", broadcasts=True)
def projective_transform(s: Step, images: Tensor, transforms: Tensor, *_: Tensor) -> Gradients:
    """As in TensorFlow, the gradient is warped back by the inverse transform."""
    matrices = core.reshape(core.pad_along(transforms, 1, 0, 1, 1), (transforms.shape[0], 3, 3))
    inverses = core.reshape(_tf("MatrixInverse", matrices, adjoint=False), (transforms.shape[0], 9))
    size = images.builder.from_dims(images.shape[1:3])
    modes = {name: s.attrs[name] for name in ("interpolation", "fill_mode")}
    return [_tf("ImageProjectiveTransformV2", s.g, inverses[:, :8] / inverses[:, 8:], size, **modes)]


@rule("tf.CropAndResize", broadcasts=True)
def crop_and_resize(s: Step, images: Tensor, boxes: Tensor, which: Tensor, _: Tensor) -> Gradients:
    """Boxes get the gradient of bilinear sampling, whatever the method."""
    shape, method = images.builder.from_dims(images.shape), s.attrs["method"]
    return [
        _tf("CropAndResizeGradImage", s.g, boxes, which, shape, T=images.dtype, method=method)
        if images.dtype.is_float
        else None,
        _tf("CropAndResizeGradBoxes", s.g, images, boxes, which),
    ]


def _inverse(x: Tensor) -> Tensor:
    """1 / x, but 0 at 0, which is where two eigenvalues or singular values coincide."""
    return x / (x * x + 1e-20)


def _gaps(values: Tensor) -> Tensor:
    return values[..., None, :] - values[..., None]


@rule("tf.SelfAdjointEigV2", broadcasts=True)
def eigenvalues(s: Step, x: Tensor) -> Gradients:
    """Only the lower triangle is read, so it gets the whole gradient."""
    vectors = s.results[1] if s.attrs["compute_v"] else _tf("SelfAdjointEigV2", x, compute_v=True)[1]
    middle = identity_like(x) * s.g[..., None]
    if s.attrs["compute_v"]:
        middle = middle + _inverse(_gaps(s.y)) * matmul(conj(vectors), s.gradients[1], True)
    full, above = matmul(matmul(vectors, middle), adjoint_of(vectors)), diagonal_numbers(x.builder, *x.shape[-2:])
    return [select(above < 0, full + adjoint_of(full), select(above > 0, 0, core.real(full).astype(x.dtype)))]


@rule("tf.Svd", broadcasts=True)
def singular_values(s: Step, x: Tensor) -> Gradients:
    if not s.attrs["compute_uv"]:
        _, left, right = _tf("Svd", x, compute_uv=True, full_matrices=False)
        return [matmul(left * s.g[..., None, :], adjoint_of(right))]
    count, values = s.y.shape[-1], s.y[..., None, :]

    def through(vectors: Tensor, gradient: Tensor) -> Tensor:
        """One side's term, before it meets the other side's vectors. Vectors beyond `count` complete the basis."""
        kept, of_kept = vectors[..., :count], gradient[..., :count]
        overlap = matmul(conj(kept), of_kept, True)
        within = matmul(kept, _inverse(_gaps(s.y * s.y)) * (overlap - adjoint_of(overlap)) * values)
        across = of_kept - matmul(kept, overlap)
        if vectors.shape[-1] != count:
            across = across - matmul(vectors[..., count:], matmul(conj(gradient[..., count:]), kept, True))
        return within if vectors.shape[-2] == count else within + across * _inverse(values)

    left, right = (vectors[..., :count] for vectors in s.results[1:])
    of_left, of_right = map(through, s.results[1:], s.gradients[1:])
    along = s.g[..., None, :]
    if x.dtype.is_complex:  # The phase that the two vectors of a pair share.
        turning = core.reduce(conj(right) * s.gradients[2][..., :count], "sum", [-2], keepdims=True)
        along = core.real(along).astype(x.dtype) + (conj(turning) - turning) * 0.5 * _inverse(values)
    return [matmul(left * along + of_left, adjoint_of(right)) + matmul(left, adjoint_of(of_right))]


@rule("tf.MatrixDeterminant", broadcasts=True)
def determinant(s: Step, x: Tensor) -> Gradients:
    """The cofactors. A singular matrix has no inverse to give them, so they come from its singular values."""

    def by_inverse() -> list[Tensor]:
        return [conj(s.y)[..., None, None] * _tf("MatrixInverse", x, adjoint=True)]

    def by_singular_values() -> list[Tensor]:
        values, left, right = _tf("Svd", x, compute_uv=True, full_matrices=True)
        others = core.reduce(select(core.equal(identity_like(x), 0), values[..., None, :], 1), "prod", [-1])
        phase = conj(_tf("MatrixDeterminant", matmul(left, adjoint_of(right))))
        return [core.conform(matmul(left * (phase[..., None] * others)[..., None, :], adjoint_of(right)), x.shape)]

    (cofactors,) = core.branch(core.reduce(core.equal(s.y, 0), "any"), by_singular_values, by_inverse)
    return [s.g[..., None, None] * cofactors]


@rule("tf.Betainc", broadcasts=True)
def incomplete_beta(s: Step, a: Tensor, b: Tensor, x: Tensor) -> Gradients:
    log_beta = _tf("Lgamma", a) + _tf("Lgamma", b) - _tf("Lgamma", a + b)
    return [None, None, s.g * core.exp(_tf("Xlog1py", b - 1, -x) + _tf("Xlogy", a - 1, x) - log_beta)]


@rule("tf.RandomGamma", "tf.StatelessRandomGammaV2", "tf.StatelessRandomGammaV3", broadcasts=True)
@rule(f"tf.{value_form('RandomGamma')}", broadcasts=True)
def gamma_draws(s: Step, *operands: Tensor) -> Gradients:
    """The shapes are the last operand, and the draws the last result."""
    return [*[None] * (len(operands) - 1), s.gradients[-1] * _tf("RandomGammaGrad", operands[-1], s.results[-1])]


@rule("tf.QuantizeAndDequantizeV4", broadcasts=True)
def quantized_within_range(s: Step, x: Tensor, low: Tensor, high: Tensor) -> Gradients:
    return list(_tf("QuantizeAndDequantizeV4Grad", s.g, x, low, high, axis=s.attrs["axis"]))


def _arcsine_slope(x: Tensor) -> Tensor:
    return core.rsqrt(1 - x * x if x.dtype.is_complex else (1 - x) * (1 + x))


_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Softplus": lambda x, y: core.logistic(x),
    "Sinh": lambda x, y: _tf("Cosh", x),
    "Asin": lambda x, y: _arcsine_slope(x),
    "Acos": lambda x, y: -_arcsine_slope(x),
    "Asinh": lambda x, y: 1 / _tf("Cosh", y),
    "Acosh": lambda x, y: 1 / _tf("Sinh", y),
    "Erfinv": lambda x, y: math.sqrt(math.pi) / 2 * core.exp(y * y),
    "Ndtri": lambda x, y: math.sqrt(2 * math.pi) * core.exp(y * y / 2),
    "Lgamma": lambda x, y: _tf("Digamma", x),
    "Digamma": lambda x, y: _tf("Polygamma", x.builder.full(x.shape, 1, x.dtype), x),
    "BesselI0": lambda x, y: _tf("BesselI1", x),
    "BesselI0e": lambda x, y: _tf("BesselI1e", x) - core.sign(x) * y,
    "BesselI1": lambda x, y: select(core.equal(x, 0), 0.5, _tf("BesselI0", x) - y / x),
    "BesselI1e": lambda x, y: select(core.equal(x, 0), 0.5, _tf("BesselI0e", x) - y * (core.sign(x) + 1 / x)),
}
for _kind, _derivative in _DERIVATIVES.items():
    rule(f"tf.{_kind}", broadcasts=True)(by_derivative(_derivative))

_FLAT = ("Sign", "OneHot", "Range", "LinSpace", "HSVToRGB", "ResizeBilinearGrad")
_FLAT_DRAWS = ("RandomShuffle", "RandomPoisson", "RandomPoissonV2")
_FAKE_QUANT_GRADIENTS = [f"FakeQuantWithMinMax{kind}Gradient" for kind in ("Args", "Vars", "VarsPerChannel")]
_SHORT_RULES: dict[str, Callable[..., Gradients]] = {
    "Relu": lambda s, x: [select(s.y > 0, s.g, 0)],
    "Relu6": lambda s, x: [select((s.y > 0) & (s.y < 6), s.g, 0)],
    "Elu": lambda s, x: [_tf("EluGrad", s.g, s.y)],
    "Selu": lambda s, x: [_tf("SeluGrad", s.g, s.y)],
    "Zeta": lambda s, x, q: [None, -s.g * x * _tf("Zeta", x + 1, q)],
    "Polygamma": lambda s, n, x: [None, s.g * _tf("Polygamma", n + 1, x)],
    "Xlogy": lambda s, x, y: [s.g * core.log(y), s.g * _tf("Xdivy", x, y)],
    "Xlog1py": lambda s, x, y: [s.g * core.log1p(y), s.g * _tf("Xdivy", x, y + 1)],
    "SquaredDifference": lambda s, x, y: [2 * s.g * (x - y), -2 * s.g * (x - y)],
    "SqrtGrad": _linear_in_second("SqrtGrad", lambda y, dy, result: -result / y),
    "RsqrtGrad": _linear_in_second("RsqrtGrad", lambda y, dy, result: -1.5 * dy * y * y),
    **dict.fromkeys(["ReciprocalGrad", "InvGrad"], _linear_in_second("InvGrad", lambda y, dy, result: -2 * dy * y)),
    **dict.fromkeys(
        [*_FLAT, *_FLAT_DRAWS, *map(value_form, _FLAT_DRAWS), "StatelessRandomPoisson", *_FAKE_QUANT_GRADIENTS], flat
    ),
}
for _kind, _function in _SHORT_RULES.items():
    rule(f"tf.{_kind}", broadcasts=True)(_function)
