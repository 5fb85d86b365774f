"""Inputs, dense layers, embeddings, activations, and the layers that act only in training."""

from collections.abc import Sequence
from typing import Any, Literal

from tfkiln.importers.keras import activations, ops
from tfkiln.importers.keras.activations import linear
from tfkiln.importers.keras.definitions import BIAS, KERNEL, Activation, Call, Weight, defines, in_each_rank
from tfkiln.importers.keras.graph import Tensor, op
from tfkiln.ir.dtypes import BOOL, F16, F32, dtype_named

# A saved kernel already has its low-rank update added.
_LORA = ("lora_rank", "lora_alpha")


@defines("InputLayer", ignores=["optional"], keeps_mask=True, casts_inputs=False)
def input_layer(
    call: Call,
    x: Tensor,
    *,
    batch_shape: Sequence[int | None] | None = None,
    batch_input_shape: Sequence[int | None] | None = None,
    sparse: Literal[False] | None = False,
    ragged: Literal[False] | None = False,
) -> Tensor:
    """That of a nested model, which forgives a last axis of size 1."""
    shape = batch_shape or batch_input_shape or x.shape
    if x.rank == len(shape) + 1 and x.shape[-1] == 1:
        x = ops.squeeze(x, -1)
    elif x.rank == len(shape) - 1 and shape[-1] == 1:
        x = ops.expand_dims(x, -1)
    return x.astype(call.input_dtype)


def biased(call: Call, x: Tensor, size: int | None = None) -> Tensor:
    bias = call.optional_weight("bias", [x.shape[-1] if size is None else size])
    return op("BiasAdd", x, bias) if bias else x


@defines("Dense", weights=[KERNEL, BIAS], ignores=_LORA, keeps_mask=True)
def dense(
    call: Call, x: Tensor, *, units: int, activation: Activation, use_bias: bool, quantization_config: None = None
) -> Tensor:
    return activation(biased(call, ops.matmul(x.astype(call.dtype), call.weight("kernel", [x.shape[-1], units]))))


@defines("TernaryDense", weights=[KERNEL, BIAS], keeps_mask=True)
def ternary_dense(
    call: Call, x: Tensor, *, units: int, threshold: float | None, activation: Activation, use_bias: bool
) -> Tensor:
    kernel = call.weight("kernel", [x.shape[-1], units], F32)
    scale = ops.reduced("Mean", op("Abs", kernel), None)
    signs = ops.where(op("Abs", kernel) > (0.5 * scale if threshold is None else threshold), op("Sign", kernel), 0.0)
    y = ops.matmul(x, (kernel + op("StopGradient", signs - kernel)).astype(call.dtype))
    return activation(biased(call, y * scale.astype(call.dtype) if threshold is None else y))


@defines("EinsumDense", weights=[KERNEL, Weight("bias", "bias_axes")], ignores=["output_shape", *_LORA])
def einsum_dense(
    call: Call,
    x: Tensor,
    *,
    equation: str,
    activation: Activation = linear,
    bias_axes: str | None = None,
    quantization_config: None = None,
) -> Tensor:
    """The weights' own shapes say all that `output_shape` does."""
    y, bias = ops.einsum(equation, x, call.weight("kernel")), call.optional_weight("bias")
    return activation(y + bias if bias else y)


@defines("Embedding", weights=[Weight("embeddings")], ignores=_LORA, casts_inputs=False)
def embedding(
    call: Call,
    ids: Tensor,
    *,
    input_dim: int,
    output_dim: int,
    mask_zero: bool,
    sparse: Literal[False] = False,
    quantization_config: None = None,
) -> Tensor:
    table, indices = call.weight("embeddings", [input_dim, output_dim], call.variable_dtype), ops.as_indices(ids)
    rows = ops.take(table, indices, 0) if call.is_keras_3 else op("GatherV2", table, indices, 0)
    return rows.astype(call.dtype).with_mask(op("NotEqual", ids, 0) if mask_zero else None)


@defines(
    "ReversibleEmbedding",
    weights=[Weight("embeddings"), Weight("reverse_embeddings", lambda options: not options["tie_weights"])],
    casts_inputs=False,
)
def reversible_embedding(
    call: Call,
    x: Tensor,
    reverse: bool = False,
    *,
    input_dim: int,
    output_dim: int,
    mask_zero: bool,
    tie_weights: bool,
    reverse_dtype: str | None = None,
    logit_soft_cap: float | None = None,
    quantization_config: None = None,
) -> Tensor:
    if not reverse:
        return embedding(call, x, input_dim=input_dim, output_dim=output_dim, mask_zero=mask_zero)
    kernel = ops.transpose(call.weight("embeddings"), [1, 0]) if tie_weights else call.weight("reverse_embeddings")
    dtype = dtype_named(reverse_dtype) if reverse_dtype else call.dtype
    logits = ops.matmul(x.astype(dtype), kernel.astype(dtype))
    return logits if logit_soft_cap is None else op("Tanh", logits / logit_soft_cap) * logit_soft_cap


@defines("Masking")
def masking(call: Call, x: Tensor, *, mask_value: float) -> Tensor:
    mask = ops.reduced("Any", op("NotEqual", x, mask_value), -1)
    return ops.where(ops.expand_dims(mask, -1), x, 0).with_mask(mask)


@defines("Identity", keeps_mask="in Keras 3")
def identity(call: Call, x: Tensor) -> Tensor:
    return x.with_mask(None)


@defines("ActivityRegularization", ignores=["l1", "l2"], keeps_mask=True)
def unchanged(call: Call, x: Tensor) -> Tensor:
    return x


@defines("Dropout", "AlphaDropout", "GaussianDropout", ignores=["noise_shape"], keeps_mask=True)
@defines(*in_each_rank("SpatialDropout{}"), ignores=["noise_shape", "data_format"], keeps_mask=True)
def dropout(call: Call, x: Tensor, *, rate: float) -> Tensor:
    call.refuse_training(rate)
    return x


@defines("GaussianNoise", keeps_mask=True)
def gaussian_noise(call: Call, x: Tensor, *, stddev: float) -> Tensor:
    call.refuse_training(stddev)
    return x


# Activations


@defines("Activation", keeps_mask=True)
def activation_layer(call: Call, x: Tensor, *, activation: Activation) -> Tensor:
    return activation(x)


@defines("ReLU", "ops.ReLU", keeps_mask=True)
def relu(
    call: Call, x: Tensor, *, max_value: float | None, negative_slope: float = 0.0, threshold: float = 0.0
) -> Tensor:
    return activations.relu(x, negative_slope, max_value, threshold)


@defines("LeakyReLU", keeps_mask=True)
def leaky_relu(call: Call, x: Tensor, *, alpha: float = 0.3, negative_slope: float | None = None) -> Tensor:
    return activations.leaky_relu(x, alpha if negative_slope is None else negative_slope)


@defines("PReLU", weights=[Weight("alpha")], ignores=["shared_axes"], keeps_mask=True)
def prelu(call: Call, x: Tensor) -> Tensor:
    return op("Relu", x) + -call.weight("alpha", [None] * (x.rank - 1)) * op("Relu", -x)


@defines("ELU", keeps_mask=True)
def elu(call: Call, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha)


@defines("ThresholdedReLU", keeps_mask=True)
def thresholded_relu(call: Call, x: Tensor, *, theta: float) -> Tensor:
    return ops.where(x > theta, x, 0.0)


def masked_softmax(x: Tensor, mask: Tensor | None, axis: ops.Ints, zeroes_masked: bool) -> Tensor:
    """A row that is wholly masked comes out uniform, unless `zeroes_masked`."""
    if mask is None:
        return activations.softmax(x, axis)
    mask = mask if mask.dtype == BOOL else mask.astype(F32) > 0.5
    weights = activations.softmax(ops.where(mask, x, -3e4 if x.dtype == F16 else -1e9), axis)
    return ops.where(mask, weights, 0.0) if zeroes_masked else weights


@defines("Softmax", keeps_mask=True)
def softmax(call: Call, x: Tensor, *, axis: ops.Ints, robust_masking: bool = False) -> Tensor:
    if x.mask and x.mask.dtype != BOOL and not call.is_keras_3 and not robust_masking:
        return activations.softmax(x + (1.0 - x.mask.astype(x.dtype)) * (-65504 if x.dtype == F16 else -1e9), axis)
    return masked_softmax(x, x.mask, axis, zeroes_masked=call.is_keras_3)


# The layers that `keras.applications` defines


@defines("LayerScale", weights=[Weight("gamma")])
def layer_scale(call: Call, x: Tensor, *, init_values: Any, projection_dim: int) -> Tensor:
    return x * call.weight("gamma", [projection_dim])


@defines("StochasticDepth")
def stochastic_depth(call: Call, x: Tensor, *, drop_path_rate: float) -> Tensor:
    call.refuse_training(drop_path_rate)
    return x


@defines("CustomScaleLayer")
def scaled_residual(call: Call, xs: list[Tensor], *, scale: float) -> Tensor:
    shortcut, residual = xs
    return shortcut + residual * scale
