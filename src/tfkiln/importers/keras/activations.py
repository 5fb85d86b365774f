"""The activation functions, by the names that files give them."""

import math
from functools import partial
from typing import Any

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras import custom, ops
from tfkiln.importers.keras.architecture import is_keras_own
from tfkiln.importers.keras.definitions import Activation
from tfkiln.importers.keras.graph import Tensor, op, op_results


def linear(x: Tensor) -> Tensor:
    return x


def relu(x: Tensor, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Tensor:
    if negative_slope and max_value is None and not threshold:
        return leaky_relu(x, negative_slope)
    y = ops.where(x > threshold, x, 0.0) if threshold else op("Relu6" if max_value == 6 else "Relu", x)
    if max_value is not None and (threshold or max_value != 6):
        y = ops.clip(y, 0.0, max_value)
    return y - negative_slope * op("Relu", threshold - x) if negative_slope else y


def leaky_relu(x: Tensor, negative_slope: float = 0.2) -> Tensor:
    return op("LeakyRelu", x, alpha=float(negative_slope))


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    y = op("Elu", x)
    return y if alpha == 1 else ops.where(x > 0.0, y, alpha * y)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return op("Maximum", x, 0.0) + alpha * op("Expm1", op("Minimum", x, 0.0) / alpha)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if approximate:
        return 0.5 * x * (1.0 + op("Tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * op("Pow", x, 3.0))))
    return 0.5 * x * op("Erfc", -x * math.sqrt(0.5))


def silu(x: Tensor) -> Tensor:
    return x * op("Sigmoid", x)


def hard_sigmoid(x: Tensor) -> Tensor:
    return op("Relu6", x + 3.0) / 6.0


def softmax(x: Tensor, axis: ops.Ints | None = -1, kind: str = "Softmax") -> Tensor:
    axes = ops.axes_of(x, axis)
    if len(axes) > 1:
        logarithm = x - ops.logsumexp(x, axes, keepdims=True)
        return op("Exp", logarithm) if kind == "Softmax" else logarithm
    if axes == [x.rank - 1]:
        return op(kind, x)
    return ops.move_axis(op(kind, ops.move_axis(x, axes[0], -1)), -1, axes[0])


def sparsemax(x: Tensor) -> Tensor:
    descending = op_results("TopKV2", x, x.size(-1))[0]
    ranks = (ops.arange(x, x.size(-1)) + 1).astype(x.dtype)
    is_kept = descending - (op("Cumsum", descending, -1) - 1.0) / ranks > 0.0
    total, count = (
        ops.reduced("Sum", ops.where(is_kept, y, 0.0), -1, keepdims=True) for y in (descending, ranks / ranks)
    )
    return op("Relu", x - (total - 1.0) / count)


def glu(x: Tensor) -> Tensor:
    value, gate = ops.split(x, 2)
    return value * op("Sigmoid", gate)


ACTIVATIONS: dict[str, Activation] = {
    **{name.lower(): partial(op, name) for name in ("Relu6", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    **{function.__name__: function for function in (elu, gelu, leaky_relu, linear, relu, silu, softmax)},
    "exponential": partial(op, "Exp"),
    "log_softmax": partial(softmax, kind="LogSoftmax"),
    "log_sigmoid": lambda x: -op("Softplus", -x),
    "mish": lambda x: x * op("Tanh", op("Softplus", x)),
    "swish": silu,
    "softmax_v2": softmax,
    "log_softmax_v2": partial(softmax, kind="LogSoftmax"),
}
KERAS_2_ACTIVATIONS = ACTIVATIONS | {"hard_sigmoid": lambda x: ops.clip(x * 0.2 + 0.5, 0.0, 1.0)}
KERAS_3_ACTIVATIONS = ACTIVATIONS | {
    **{function.__name__: function for function in (celu, glu, hard_sigmoid, sparsemax)},
    **dict.fromkeys(("hard_silu", "hard_swish"), lambda x: x * hard_sigmoid(x)),
    "hard_shrink": lambda x: ops.where(op("Abs", x) > 0.5, x, 0.0),
    "hard_tanh": lambda x: ops.clip(x, -1.0, 1.0),
    "soft_shrink": lambda x: x - ops.clip(x, -0.5, 0.5),
    "sparse_plus": lambda x: ops.where(x < 1.0, 0.25 * op("Square", op("Relu", x + 1.0)), x),
    "sparse_sigmoid": lambda x: ops.clip(0.5 * (x + 1.0), 0.0, 1.0),
    "squareplus": lambda x: (x + op("Sqrt", op("Square", x) + 4.0)) / 2.0,
    "tanh_shrink": lambda x: x - op("Tanh", x),
}


def activation_named(entry: Any, version: tuple[int, int]) -> Activation:
    """`entry` is a name, or a function's name with its module."""
    if entry is None:
        return linear
    name = str(entry.get("config") if isinstance(entry, dict) else entry)
    name = name if name == "<lambda>" else name.rpartition(">")[2]  # A registered function is "package>name".
    if key := custom.registered(name):
        return partial(custom.apply_function, key)
    known = KERAS_3_ACTIVATIONS if version[0] == 3 else KERAS_2_ACTIVATIONS
    # Keras had no GELU before 2.4, and people wrote their own in two forms.
    is_own = (is_keras_own(entry) if isinstance(entry, dict) else ">" not in entry) and (
        name != "gelu" or version >= (2, 4)
    )
    if not is_own or name not in known:
        raise UnsupportedError(
            f"its activation, {name}, is a custom function, and the file has no code.",
            f"Before loading, register what it computes: @tfkiln.lowers({custom.key_for(name)!r}) def f(b, x): ...",
        )
    return known[name]
