"""The table of what each layer computes, and the checks that refuse whatever a definition does not understand."""

import importlib
import inspect
import pkgutil
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.importers.keras import layers
from tfkiln.importers.keras.architecture import Layer
from tfkiln.importers.keras.graph import Graph, Tensor
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BF16, DTYPES, F16, F32

_F = TypeVar("_F", bound=Callable[..., Any])

Activation: TypeAlias = Callable[[Tensor], Tensor]
"""A parameter of this type gets the function that the option names."""

# These say how to train or to build a layer, and leave what it computes alone.
_UNUSED_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
_UNUSED = ("seed", "rng_type", "batch_input_shape", "input_shape", "input_dim", "input_length")
_POLICIES = {dtype.name: (dtype, dtype) for dtype in DTYPES if dtype.kind != "opaque"}
_POLICIES |= {"mixed_float16": (F16, F32), "mixed_bfloat16": (BF16, F32)}


@dataclass(frozen=True)
class Weight:
    """`when` is the option that must be true for the layer to have it, or a test of all its options."""

    name: str
    when: str | Callable[[dict[str, Any]], Any] | None = None
    trainable: bool = True
    is_alias: bool = False
    """A sublayer's weight that a `.keras` file stores here too."""

    def is_present(self, options: dict[str, Any]) -> bool:
        return self.when is None or bool(options.get(self.when) if isinstance(self.when, str) else self.when(options))


KERNEL, BIAS = Weight("kernel"), Weight("bias", "use_bias")


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    weights: Sequence[Weight] | None
    ignores: Sequence[str]
    keeps_mask: Sequence[int]
    casts_inputs: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def hints(self) -> dict[str, Any]:
        return {name: parameter.annotation for name, parameter in list(self.signature.parameters.items())[1:]}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Of the options. Those that every version of Keras records have none."""
        return {name: p.default for name, p in self.signature.parameters.items() if p.kind is p.KEYWORD_ONLY}

    def used(self, options: dict[str, Any]) -> dict[str, Any]:
        """Those of a layer's options or arguments that the function takes, once all are seen to be understood."""
        for name, value in options.items():
            if name in self.hints:
                self.check(name, value)
            elif name not in self.ignores and name not in _UNUSED and not name.endswith(_UNUSED_SUFFIXES):
                raise UnsupportedError(f"tfkiln does not know its option {name}={_brief(value)}.")
        return {name: value for name, value in options.items() if name in self.hints}

    def check(self, name: str, value: Any) -> None:
        if self.hints[name] != Activation and not _fits(value, self.hints[name]):
            raise UnsupportedError(f"{name}={_brief(value)} is not supported.")


_DEFINITIONS: dict[str, Definition] = {}


def defines(
    *kinds: str,
    weights: Sequence[Weight] | None = (),
    ignores: Sequence[str] = (),
    keeps_mask: bool | Literal["in Keras 3"] = False,
    casts_inputs: bool = True,
) -> Callable[[_F], _F]:
    """Register what these layers, or functions on tensors, compute.

    The function takes a `Call`, then the arguments of Keras's `call`, then the layer's options as keyword-only
    parameters. Its annotations say which values it understands: any other value is refused, and so is any option that
    it neither takes nor `ignores`. `weights` lists the weights in the order in which Keras makes them; None takes
    whatever the file has. With `keeps_mask`, the first input's mask passes to the output.
    """

    def register(function: _F) -> _F:
        versions = (3,) if keeps_mask == "in Keras 3" else (2, 3) if keeps_mask else ()
        _DEFINITIONS.update(dict.fromkeys(kinds, Definition(function, weights, ignores, versions, casts_inputs)))
        return function

    return register


def in_each_rank(pattern: str, ranks: Sequence[int] = (1, 2, 3)) -> list[str]:
    return [pattern.format(f"{rank}D") for rank in ranks]


@cache
def all_definitions() -> dict[str, Definition]:
    for module in pkgutil.iter_modules(layers.__path__, f"{layers.__name__}."):
        importlib.import_module(module.name)
    return _DEFINITIONS


def definition_of(layer: Layer) -> Definition:
    """Raises `UnsupportedError` unless the layer is Keras's own, and all of its options are understood."""
    definition = None if layer.is_custom else all_definitions().get(layer.kind)
    if layer.class_name == "Lambda":
        raise UnsupportedError("it is a Lambda, whose Python code tfkiln does not run.")
    if definition is None and layer.kind != layer.class_name and "." in layer.kind:
        raise UnsupportedError(f"the function {layer.kind.replace('ops.', 'keras.ops.', 1)} is not supported.")
    if definition is None:
        raise UnsupportedError(
            f"{layer.class_name} is a custom layer or one that tfkiln lacks, and the file has no code."
        )
    for name, default in definition.defaults.items():
        if default is inspect.Parameter.empty and name not in layer.options and name not in layer.sublayers:
            raise UnsupportedError(f"it lacks the option {name}, so it is a custom layer and not Keras's {layer.kind}.")
    if layer.policy not in _POLICIES:
        raise UnsupportedError(f"its dtype policy, {layer.policy}, is not supported.", QUANTIZED_REMEDY)
    definition.used(layer.options)
    return definition


QUANTIZED_REMEDY = "Save the model before Keras quantises it, and use --quantize."


def weights_of(layer: Layer) -> list[Weight] | None:
    """Those of the layer itself, without its sublayers'. None if only the file can tell."""
    if layer.network or layer.kind.startswith(("tf.", "ops.")):
        return []
    try:
        definition = definition_of(layer)
    except UnsupportedError:
        return None
    weights = definition.weights
    options = definition.defaults | layer.options
    return None if weights is None else [weight for weight in weights if weight.is_present(options)]


@dataclass(frozen=True)
class Call:
    """One call of a layer. `scope` names its variables, and `apply` calls one of its sublayers."""

    graph: Graph
    layer: Layer
    scope: str
    version: tuple[int, int]
    training: bool
    sees_mask: bool
    """Keras 3 hands a layer its input's mask only if there is no other tensor argument, such as an initial state."""
    apply: Callable[..., Any]

    @property
    def is_keras_3(self) -> bool:
        return self.version[0] == 3

    @property
    def rank(self) -> int:
        """The N of a class such as ConvND."""
        return int(next(char for char in self.layer.class_name if char.isdigit()))

    @property
    def input_dtype(self) -> DType:
        """What the layer's policy computes in."""
        return _POLICIES.get(self.layer.policy, (F32, F32))[0]

    @property
    def dtype(self) -> DType:
        """The same, if that is a float. Early versions of Keras record the dtype of a layer's input in its place."""
        return self.input_dtype if self.input_dtype.is_float else F32

    @property
    def variable_dtype(self) -> DType:
        dtype = _POLICIES.get(self.layer.policy, (F32, F32))[1]
        return dtype if dtype.is_float else F32

    def weight(self, name: str, shape: Sequence[int | None] | None = None, dtype: DType | None = None) -> Tensor:
        """A variable's value, by default in the dtype that the layer computes in. None in `shape` matches any size."""
        stored = self.layer.weights[name]
        if shape is not None and (
            len(shape) != len(stored.shape) or any(a not in (None, b) for a, b in zip(shape, stored.shape, strict=True))
        ):
            raise InvalidError(f"its {name} has shape {list(stored.shape)} in the file, and should have {list(shape)}")
        numpy_dtype = self.variable_dtype.numpy
        handle = self.graph.variable(
            stored, f"{self.scope}/{name}", lambda: stored.read().astype(numpy_dtype, copy=False)
        )
        return self.graph.read(handle).astype(dtype or self.dtype)

    def optional_weight(
        self, name: str, shape: Sequence[int | None] | None = None, dtype: DType | None = None
    ) -> Tensor | None:
        return self.weight(name, shape, dtype) if name in self.layer.weights else None

    def refuse_training(self, is_random: Any = True) -> None:
        if self.training and is_random:
            raise UnsupportedError(
                "it is called with training=True, which makes it random.", "Save the model without that argument."
            )


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, choice) for choice in arguments)
    if origin is Literal:
        return isinstance(value, str | int | None) and value in arguments
    if origin in (Sequence, list):
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if hint is bool:
        return isinstance(value, int) and value in (0, 1)
    if hint is float:
        return isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.ndim == 0)
    if hint is int:
        return isinstance(value, int) and abs(value) < 1 << 63
    return hint is Any or isinstance(value, type(None) if hint is None else origin or hint)


def _brief(value: Any) -> str:
    text = "a tensor" if isinstance(value, Tensor) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
