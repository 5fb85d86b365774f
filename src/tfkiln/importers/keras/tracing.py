"""Runs a model's steps on symbolic tensors, doing for each layer what Keras's `Layer.__call__` does."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tfkiln.errors import Blocker, InvalidError, UnsupportedError
from tfkiln.importers.keras import custom
from tfkiln.importers.keras.activations import activation_named
from tfkiln.importers.keras.architecture import Layer
from tfkiln.importers.keras.definitions import Activation, Call, Definition, definition_of
from tfkiln.importers.keras.graph import Graph, Tensor
from tfkiln.importers.keras.nests import leaves, mapped
from tfkiln.importers.keras.steps import Result, Step, Steps
from tfkiln.ir import Location

MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, StopIteration)
"""What Python raises where a damaged file's parts do not fit together."""

# Until this version, `predict` overrode the `training` that a call was saved with, and the default was saved too.
_TRAINING_IS_KEPT_SINCE = (3, 16)


class Tracer:
    """Goes on past a blocker, skipping what depends on it, so that all are found at once."""

    def __init__(self, graph: Graph, version: tuple[int, int]) -> None:
        self.graph, self.version = graph, version
        self.results: dict[Step, Any] = {}
        self.fed: dict[tuple[Step, int], Tensor] = {}
        self.blockers: list[Blocker] = []

    def knows(self, result: Result) -> bool:
        return result.step in self.results or (result.step, result.index or 0) in self.fed

    def value(self, result: Result) -> Any:
        if fed := self.fed.get((result.step, result.index or 0)):
            return fed
        given = self.results[result.step]
        return given if result.index is None else leaves(given)[result.index]

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            blockers = list(self._blockers(step.layer, step.name, len(step.sources)))
            self.blockers += blockers
            if blockers or not all(map(self.knows, step.sources)):
                continue
            self.graph.emit.location = Location(f"{step.name}/{step.layer.class_name}", step.layer.class_name)
            try:
                self._step(step)
            except UnsupportedError as error:
                remedy = error.remedy or custom.remedy_for(step.layer, len(step.sources))
                self.blockers.append(Blocker(step.name, error.cause, remedy))
            except InvalidError as error:
                raise InvalidError(f"{step.name}: {error}") from None
            except MISFITS as error:
                if any(map(custom.registered_for, step.layer.family())):
                    raise InvalidError(f"{step.name}: its lowering raised {error!r}") from error
                raise InvalidError(f"{step.name}: its options, weights and inputs do not fit together") from error

    def _step(self, step: Step) -> None:
        arguments, keywords = mapped(self.value, [step.arguments, step.keywords], Result)
        is_unfolded = step.layer.network and not custom.registered_for(step.layer)
        results = _sole(arguments[0]) if is_unfolded else self._call(step.layer, step.scope, *arguments, **keywords)
        self.results[step] = mapped(self.graph.simplified, results, Tensor)

    def _blockers(self, layer: Layer, name: str, inputs: int) -> Iterator[Blocker]:
        """Those that show without the layer's inputs. An unfolded model's layers are steps of their own."""
        pending = [] if layer.network else [(layer, name)]
        seen = set[Layer]()
        while pending:
            member, path = pending.pop()
            if member in seen or custom.registered_for(member):
                continue
            seen.add(member)
            try:
                if not member.network:
                    self._activations(definition_of(member), member)
                pending += [(child, f"{path}/{child.name}") for child in reversed(member.children)]
            except UnsupportedError as error:
                culprit = layer if layer.kind in ("RNN", "Bidirectional") else member
                yield Blocker(path, error.cause, error.remedy or custom.remedy_for(culprit, inputs))

    def _activations(self, definition: Definition, layer: Layer) -> dict[str, Activation]:
        names = [name for name, hint in definition.hints.items() if hint == Activation and name in layer.options]
        return {name: activation_named(layer.options[name], self.version) for name in names}

    def _call(self, layer: Layer, scope: str, /, *arguments: Any, **keywords: Any) -> Any:
        training = bool(keywords.pop("training", False)) and not (3, 0) <= self.version < _TRAINING_IS_KEPT_SINCE

        def apply(sublayer: Layer, /, *arguments: Any, **keywords: Any) -> Any:
            return self._call(sublayer, f"{scope}/{sublayer.name}", *arguments, **{"training": training} | keywords)

        others = leaves([list(arguments[1:]), keywords])
        sees_mask = self.version[0] == 2 or bool(keywords.get("mask")) or not any(isinstance(x, Tensor) for x in others)
        call, inputs = Call(self.graph, layer, scope, self.version, training, sees_mask, apply), list(arguments)
        is_function = layer.kind.startswith(("tf.", "ops."))
        if not is_function:
            inputs[:1] = [_masked(_sole(first), keywords.get("mask")) for first in inputs[:1]]
            keywords.pop("mask", None)
        if key := custom.registered_for(layer):
            return custom.apply_layer(key, call, *_cast([inputs, keywords], call))
        if layer.network:
            return self._nested(call, inputs[0])
        definition = definition_of(layer)
        if definition.casts_inputs and not is_function:
            inputs, keywords = _cast([inputs, keywords], call)
        if is_function:
            keywords.pop("name", None)
        options = definition.used(layer.options) | self._activations(definition, layer)
        options |= {name: partial(apply, layer.sublayer(name)) for name in layer.sublayers if "activation" in name}
        bound = definition.signature.bind(call, *inputs, **options, **definition.used(keywords))
        for name, value in zip(definition.hints, inputs, strict=False):
            definition.check(name, value)
        results = definition.function(*bound.args, **bound.kwargs)
        if self.version[0] in definition.keeps_mask:
            return results.with_mask(leaves(inputs)[0].mask)
        return results

    def _nested(self, call: Call, inputs: Any) -> Any:
        """A model inside a wrapper, which is not unfolded. Its ops keep the wrapper's location."""
        steps, inner = Steps(call.layer, f"{call.scope}/", inputs, call.training), Tracer(self.graph, self.version)
        for step in steps.all:
            inner._step(step)
        return _sole(mapped(inner.value, steps.outputs, Result))


def _sole(nest: Any) -> Any:
    """Keras 2 saves a single tensor as a list of one."""
    return nest[0] if isinstance(nest, list) and len(nest) == 1 and isinstance(nest[0], Tensor) else nest


def _masked(inputs: Any, masks: Any) -> Any:
    """The inputs with the masks that the call gives them, in place of their own."""
    if isinstance(inputs, list) and isinstance(masks, list):
        return [*map(_masked, inputs, masks), *inputs[len(masks) :]]
    mask = leaves(masks)[0]
    if isinstance(inputs, list):
        return [_masked(inputs[0], mask), *inputs[1:]]
    return inputs if mask is None else inputs.with_mask(inputs.graph.constant(mask))


def _cast(nest: Any, call: Call) -> Any:
    dtype = call.input_dtype
    return mapped(lambda x: x.astype(dtype) if x.dtype.is_float and dtype.is_float else x, nest, Tensor)
