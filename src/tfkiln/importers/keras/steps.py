"""A model's calls of layers as one flat list, with nested models unfolded, and the names by which it can be cut."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tfkiln.errors import Error, did_you_mean
from tfkiln.importers.keras.architecture import FED, Layer, Network, Node, Port
from tfkiln.importers.keras.custom import registered_for
from tfkiln.importers.keras.nests import leaves, mapped

MOST_STEPS = 50_000


@dataclass(frozen=True, eq=False)
class Step:
    """`name` is the layer's path through nested models, as in "base/conv". Later calls add "@1", "@2" and so on."""

    name: str
    scope: str
    layer: Layer
    arguments: list[Any]
    keywords: dict[str, Any]

    @property
    def sources(self) -> list["Result"]:
        return [leaf for leaf in leaves([self.arguments, self.keywords]) if isinstance(leaf, Result)]


@dataclass(frozen=True)
class Result:
    """One of a step's tensors. With no `index`, it is all that the step gives."""

    step: Step
    index: int | None


class Steps:
    """`inputs` and `outputs` are nests of results. An unfolded model is a step too, which passes on its outputs."""

    def __init__(self, model: Layer, scope: str = "", fed: Any = None, training: Any = None) -> None:
        self.all: list[Step] = []
        self._calls = Counter[str]()
        self.inputs, self.outputs = self._unfold(model, scope, fed, {} if training is None else {"training": training})

    def _add(self, scope: str, layer: Layer, arguments: list[Any], keywords: dict[str, Any]) -> Step:
        if len(self.all) == MOST_STEPS:
            raise Error(f"this model calls layers more than {MOST_STEPS} times, the limit. Export it as a SavedModel.")
        name = f"{scope}@{self._calls[scope]}" if self._calls[scope] else scope
        self._calls[scope] += 1
        self.all.append(Step(name, scope, layer, arguments, keywords))
        return self.all[-1]

    def _unfold(self, model: Layer, prefix: str, fed: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
        network = model.network
        assert network is not None
        steps: dict[tuple[str, int], Step] = {}
        given = {} if fed is None or network.inputs == FED else _matched(network, fed)
        masks = dict(zip(given, leaves(keywords.get("mask")), strict=False))
        inherited = {"training": keywords["training"]} if keywords.get("training") is not None else {}

        def resolved(nest: Any) -> Any:
            return mapped(lambda p: fed if p == FED else Result(steps[p.layer, p.call], p.index), nest, Port)

        for node in _in_order(network.nodes):
            layer, name = node.layer, node.port.layer
            arguments = resolved(node.arguments)
            options = inherited | {key: value for key, value in resolved(node.keywords).items() if value is not None}
            if name in given:
                arguments, options = [given[name]], {"mask": masks.get(name)}
            if layer.network and not registered_for(layer):
                inputs = arguments[0] if arguments else options.pop("inputs")
                arguments, options = [self._unfold(layer, f"{prefix}{name}/", inputs, options)[1]], {}
            steps[name, node.port.call] = self._add(f"{prefix}{name}", layer, arguments, options)
        return resolved(network.inputs), resolved(network.outputs)

    def named(self, name: str) -> Result:
        """A layer's name, or its path, with ":1" and so on for its later results."""
        steps = {step.name: step for step in self.all}
        steps = {f"{step.name}/{step.layer.class_name}": step for step in self.all} | steps  # As messages have it.
        stem, _, number = name.rpartition(":")
        stem, index = (stem, int(number)) if name not in steps and stem and number.isdecimal() else (name, None)
        matches = [stem] if stem in steps else [step.name for step in self.all if step.name.endswith(f"/{stem}")]
        if len(matches) > 1:
            raise Error(f"several layers are named {stem!r}. Choose one of {', '.join(matches[:10])}.")
        if not matches:
            raise Error(f"there is no layer {name!r}.{did_you_mean(name, steps)} `tfkiln inspect` lists the layers.")
        return Result(steps[matches[0]], index)

    def needed_for(self, outputs: Iterable[Result], fed: Sequence[Result]) -> list[Step]:
        given = {(result.step, result.index or 0) for result in fed}
        needed, pending = set[Step](), list(outputs)
        while pending:
            result = pending.pop()
            if (result.step, result.index or 0) not in given and result.step not in needed:
                needed.add(result.step)
                pending += result.step.sources
        return [step for step in self.all if step in needed]


def _matched(network: Network, fed: Any) -> dict[str, Any]:
    """What a nested model's input layers are given, by their names."""
    names = [port.layer for port in leaves(network.inputs)]
    if isinstance(fed, Result) and fed.index is None and len(names) > 1:
        fed = [Result(fed.step, index) for index in range(len(names))]
    if isinstance(fed, dict) and isinstance(network.inputs, dict):
        fed = {key: fed[key] for key in network.inputs}
    elif isinstance(fed, dict) and fed.keys() >= set(names):
        fed = [fed[name] for name in names]
    return dict(zip(names, leaves(fed), strict=True))


def _in_order(nodes: list[Node]) -> list[Node]:
    """Each after those that it uses, and otherwise as the file has them, which is the order in which Keras runs."""
    positions = {(node.port.layer, node.port.call): position for position, node in enumerate(nodes)}
    users: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for port in leaves([node.arguments, node.keywords]):
            if isinstance(port, Port) and port != FED:
                users[positions[port.layer, port.call]].append(position)
                waiting[position] += 1
    ready, order = [position for position, count in enumerate(waiting) if not count], []
    while ready:
        position = heapq.heappop(ready)
        order.append(nodes[position])
        for user in users[position]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        raise ValueError("the layers form a cycle")
    return order
