"""Activations, their gradients, and the losses that are fused with a softmax."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import as_index, check_indices, expect, in_single_precision, lowers_to, ranked

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_FLOOR = 1.7580993408473768599402175208123


def softplus(x: Tensor) -> Tensor:
    return core.maximum(x, 0) + core.log1p(core.exp(-abs(x)))


def _softsign_grad(gradient: Tensor, x: Tensor) -> Tensor:
    denominator = 1 + abs(x)
    return gradient / (denominator * denominator)


lowers_to(
    Relu=core.relu,
    Relu6=lambda x: core.clamp(x, 0, 6),
    Elu=core.elu,
    Selu=lambda x: core.select(x < 0, _SELU_FLOOR * core.expm1(x), _SELU_SCALE * x),
    Softplus=in_single_precision(softplus),
    Softsign=lambda x: x / (1 + abs(x)),
    Sigmoid=core.logistic,
    Tanh=core.tanh,
    ReluGrad=lambda gradient, x: gradient * (x > 0).astype(x.dtype),
    Relu6Grad=lambda gradient, x: gradient * ((x > 0) & (x < 6)).astype(x.dtype),
    EluGrad=lambda gradient, y: core.select(y < 0, gradient * (y + 1), gradient),
    SeluGrad=lambda gradient, y: gradient * core.select(y >= 0, _SELU_SCALE, y + _SELU_FLOOR),
    SoftplusGrad=lambda gradient, x: gradient * core.logistic(x),
    SoftsignGrad=_softsign_grad,
    SigmoidGrad=lambda y, gradient: gradient * core.conj(y * (1 - y)),
    TanhGrad=lambda y, gradient: gradient * core.conj(1 - y * y),
)


@lowers("LeakyRelu")
def leaky_relu(b: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return core.leaky_relu(x, alpha)


@lowers("LeakyReluGrad")
def leaky_relu_grad(b: Builder, gradient: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return core.select(x > 0, gradient, gradient * alpha)


@lowers("Softmax")
def softmax(b: Builder, logits: Tensor) -> Tensor:
    expect(logits.rank > 0, "logits cannot be a scalar")
    return core.softmax(logits)


@lowers("LogSoftmax")
def log_softmax(b: Builder, logits: Tensor) -> Tensor:
    expect(logits.rank > 0, "logits cannot be a scalar")
    return core.log_softmax(logits)


@lowers("SoftmaxCrossEntropyWithLogits")
def cross_entropy(b: Builder, logits: Tensor, labels: Tensor) -> list[Tensor]:
    b.require_broadcastable(logits.shape, labels.shape)
    logits = ranked(core.broadcast_to(logits, core.broadcast_shapes(logits.shape, labels.shape)), 2, "logits")
    return [-core.reduce(labels * core.log_softmax(logits), "sum", [1]), core.softmax(logits) - labels]


@lowers("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(b: Builder, logits: Tensor, labels: Tensor) -> list[Tensor]:
    batch, classes = ranked(logits, 2, "logits").shape
    labels = core.conform(as_index(labels), [batch], "the labels")
    check_indices(labels, classes, "a label")
    hot = core.equal(labels[:, None], b.iota(classes, labels.dtype)).astype(logits.dtype)
    return [-core.gather(core.log_softmax(logits), labels, 1, batch_dims=1), core.softmax(logits) - hot]


@lowers("L2Loss")
def l2_loss(b: Builder, x: Tensor) -> Tensor:
    return core.reduce(x * x, "sum") * 0.5
