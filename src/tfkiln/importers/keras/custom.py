"""Layers and activations that the user has registered with `tfkiln.lowers`."""

import inspect
import re
from typing import Any

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras.architecture import Layer
from tfkiln.importers.keras.definitions import Call
from tfkiln.importers.keras.graph import Tensor
from tfkiln.importers.keras.nests import leaves
from tfkiln.ir.dtypes import BOOL
from tfkiln.tf import vocabulary
from tfkiln.tf.lowering import all_lowerings


def key_for(name: str) -> str:
    """A lowering under the name of one of TensorFlow's ops would replace that op, so such names take a prefix."""
    return name if vocabulary.op_def(name) is None else f"Keras{name}"


def registered(*names: str) -> str | None:
    """The key of the first of these names for which the user has a lowering."""
    lowerings = all_lowerings()
    return next((key for key in map(key_for, names) if key in lowerings and not lowerings[key].is_built_in), None)


def registered_for(layer: Layer) -> str | None:
    return registered(layer.name, _class_of(layer))


def _class_of(layer: Layer) -> str:
    return layer.kind if layer.kind.startswith("tf.") else layer.class_name.rpartition(">")[2]


def remedy_for(layer: Layer, inputs: int) -> str:
    """Spells out the start of the function to write."""
    name = layer.name if layer.class_name == "Lambda" else _class_of(layer)
    weights = [name for member in layer.family() for name in member.weights]
    names = [re.sub(r"\W|^(?=\d)", "_", weight).replace("_", "weight_", weight[0].isdigit()) for weight in weights]
    parameters = ", ".join(["b", *(["x"] if inputs == 1 else [f"x{index}" for index in range(inputs)]), *names])
    return f"Before loading, register what it computes: @tfkiln.lowers({key_for(name)!r}) def layer({parameters}): ..."


def apply_function(key: str, x: Tensor) -> Tensor:
    (result,) = x.graph.lowered(f"tf.{key}", [x], None, {"is_stateless": True})
    return result


def apply_layer(key: str, call: Call, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """The lowering takes the tensors, the weights and perhaps a mask; then, by name, options and other arguments."""
    lowering = all_lowerings()[key]
    inputs = [leaf for leaf in leaves([arguments, list(keywords.values())]) if isinstance(leaf, Tensor)]
    operands = [*inputs, *_weights(call)]
    parameters = inspect.signature(lowering.function).parameters
    mask = next((x.mask for x in inputs if x.mask), None)
    if mask and "mask" in parameters:
        operands.append(mask)
    elif mask and (call.layer.class_name != "Lambda" or call.layer.options.get("mask")):
        raise UnsupportedError(
            "its input has a mask, and only the layer's code knows what becomes of that.",
            "Give the lowering a parameter `mask` after the weights. To pass a mask on, return it after the outputs.",
        )
    options = call.layer.options | (call.layer.options.get("arguments") or {}) | keywords
    attrs = {name: _attribute(options[name]) for name in lowering.keywords if options.get(name) is not None}
    try:
        inspect.signature(lowering.function).bind(None, *operands, **dict.fromkeys({*attrs, "op"} & {*parameters}))
    except TypeError as error:
        raise UnsupportedError(f"its lowering does not fit it: {error}.", remedy_for(call.layer, len(inputs))) from None
    results = call.graph.lowered(f"tf.{key}", operands, None, attrs | {"is_stateless": True})
    if len(results) > 1 and results[-1].dtype == BOOL:
        results[0].mask = results.pop()
    return results[0] if len(results) == 1 else results


def _weights(call: Call) -> list[Tensor]:
    graph, values = call.graph, []
    for name, stored in (item for member in call.layer.family() for item in member.weights.items()):
        value = graph.read(graph.variable(stored, f"{call.scope}/{name}", stored.read))
        values.append(value.astype(call.dtype) if value.dtype.is_float else value)
    return values


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_attribute, value))
    return value
