"""Attention layers."""

import math
from functools import reduce
from string import ascii_lowercase, ascii_uppercase
from typing import Literal

from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, Weight, defines
from tfkiln.importers.keras.graph import Operand, Tensor, op
from tfkiln.importers.keras.layers.core import masked_softmax
from tfkiln.ir.dtypes import BOOL


def _distances(query: Tensor, value: Tensor, axis: int = 1) -> Tensor:
    """How far each key lies behind each query."""
    return ops.expand_dims(ops.arange(query, query.size(axis)), 1) - ops.arange(value, value.size(axis))


def _all_of(masks: list[Tensor]) -> Tensor | None:
    return reduce(Tensor.__and__, [mask.astype(BOOL) for mask in masks]) if masks else None


@defines("AdditiveAttention", weights=[Weight("scale", "use_scale")])
@defines(
    "Attention",
    weights=[Weight("scale", "use_scale"), Weight("concat_score_weight", lambda o: o["score_mode"] == "concat")],
)
def attention(
    call: Call,
    inputs: list[Tensor],
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    *,
    use_scale: bool,
    score_mode: Literal["dot", "concat"] = "dot",
    causal: bool = False,
    dropout: float = 0.0,
) -> Tensor | list[Tensor]:
    call.refuse_training(dropout)
    query, value, key = inputs if len(inputs) == 3 else (*inputs, inputs[1])
    scale = call.optional_weight("scale")
    if call.layer.kind == "Attention" and score_mode == "dot":
        scores = ops.matmul(query, key, adj_y=True)
        scores = scores * scale if scale else scores
    else:
        sums = ops.expand_dims(query, -2) + ops.expand_dims(key, -3)
        if call.layer.kind == "AdditiveAttention":
            scores = ops.reduced("Sum", scale * op("Tanh", sums) if scale else op("Tanh", sums), -1)
        else:
            scores = call.weight("concat_score_weight") * ops.reduced(
                "Sum", op("Tanh", scale * sums if scale else sums), -1
            )
    masks = [ops.expand_dims(value.mask, -2)] if value.mask else []
    masks += [_distances(query, value, -2) >= 0] if causal or use_causal_mask else []
    weights = masked_softmax(scores, _all_of(masks), -1, zeroes_masked=call.is_keras_3)
    y = ops.matmul(weights, value)
    y = ops.where(ops.expand_dims(query.mask, -1), y, 0.0).with_mask(query.mask) if query.mask else y
    return [y, weights] if return_attention_scores else y


def _projection(name: str) -> list[Weight]:
    def is_there(options: dict[str, bool]) -> bool:
        return name != "gate" or options["use_gate"]

    return [Weight(f"{name}/kernel", is_there), Weight(f"{name}/bias", lambda o: is_there(o) and o["use_bias"])]


def _projected(call: Call, name: str, x: Tensor, shape: list[int | None] | None = None, summed: int = 1) -> Tensor:
    """Sums over the last axes of `x` and the first of the kernel."""
    kernel, bias = call.weight(f"{name}/kernel", shape and [x.shape[-1], *shape]), call.optional_weight(f"{name}/bias")
    free, inner = ascii_lowercase[: x.rank - summed], ascii_uppercase[: kernel.rank]
    y = ops.einsum(f"{free}{inner[:summed]},{inner}->{free}{inner[summed:]}", x, kernel)
    return y + bias if bias else y


@defines(
    "MultiHeadAttention",
    "GroupedQueryAttention",
    "GroupQueryAttention",
    weights=[weight for name in ("query", "key", "gate", "value", "attention_output") for weight in _projection(name)],
    ignores=["output_shape", "query_shape", "key_shape", "value_shape", "flash_attention", "softmax_robust_masking"],
)
def multi_head_attention(
    call: Call,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    query_mask: Tensor | None = None,
    value_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_mask: Operand | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    *,
    use_bias: bool,
    dropout: float,
    num_heads: int | None = None,
    key_dim: int | None = None,
    value_dim: int | None = None,
    num_query_heads: int | None = None,
    num_key_value_heads: int | None = None,
    head_dim: int | None = None,
    attention_axes: ops.Ints | None = None,
    use_gate: bool = False,
    sliding_window: int | None = None,
) -> Tensor | list[Tensor]:
    call.refuse_training(dropout)
    output_mask, masks = query.mask, [] if attention_mask is None else [call.graph.constant(attention_mask)]
    given = [(query_mask or query.mask, -1), (value_mask or value.mask, -2), (key_mask or (key and key.mask), -2)]
    masks += [ops.expand_dims(mask, axis) for mask, axis in given if mask]
    masks += [ops.expand_dims(_distances(query, value) >= 0, 0)] if use_causal_mask else []
    masks += [ops.expand_dims(op("Abs", _distances(query, value)) < sliding_window, 0)] if sliding_window else []
    key = key or value
    if call.version >= (3, 8) and call.layer.kind == "MultiHeadAttention":
        # Keras now strips the masks from the tensors themselves, so the layers that use them later see none.
        query.mask = value.mask = key.mask = None

    heads, shared_heads = num_heads or num_query_heads, num_heads or num_key_value_heads
    q = _projected(call, "query", query, [heads, key_dim or head_dim])
    k = _projected(call, "key", key, [shared_heads, key_dim or head_dim])
    v = _projected(call, "value", value, [shared_heads, value_dim or key_dim or head_dim])
    if heads and shared_heads and heads != shared_heads:
        k, v = (ops.repeat(x, heads // shared_heads, -2) for x in (k, v))
    axes = list(range(1, query.rank - 1)) if attention_axes is None else _attended_axes(q, attention_axes)
    # Keras 3 has two code paths, and only the slower gives no weight at all to a row that is wholly masked.
    zeroes_masked = call.is_keras_3 and (dropout > 0 or return_attention_scores or q.rank != 4)
    y, weights = _attend(q, k, v, _all_of(masks), axes, zeroes_masked)
    y = y * op("Sigmoid", _projected(call, "gate", query)) if use_gate else y
    y = _projected(call, "attention_output", y, summed=2).with_mask(output_mask)
    return [y, weights] if return_attention_scores else y


def _attended_axes(q: Tensor, axes: ops.Ints) -> list[int]:
    """They count the axes of the layer's input, which has no axis for the heads."""
    return [ops.normal_axis(axis, q.rank - 1) for axis in ([axes] if isinstance(axes, int) else axes)]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, axes: list[int], zeroes_masked: bool
) -> tuple[Tensor, Tensor]:
    """The scores have the axes that are not attended over, the heads among them, then the queries' and the keys'."""
    target = ascii_lowercase[: q.rank]
    source = "".join(letter.upper() if axis in axes else letter for axis, letter in enumerate(target))
    batch = "".join(letter for axis, letter in enumerate(target[:-1]) if axis not in axes)
    pairs = batch + "".join(target[axis] for axis in axes) + "".join(source[axis] for axis in axes)
    scores = ops.einsum(f"{target},{source}->{pairs}", q * (1 / math.sqrt(ops.fixed_size(q, -1))), k)
    mask = mask and ops.with_rank(mask, scores.rank, at=-2 * len(axes) - 1)
    weights = masked_softmax(scores, mask, list(range(-len(axes), 0)), zeroes_masked)
    return ops.einsum(f"{pairs},{source}->{target}", weights, v), weights
