"""A model's one signature: its inputs and outputs, or the layers at which the user cuts it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfkiln.errors import BlockedError, Error, InvalidError, UnsupportedError
from tfkiln.importers.keras.architecture import FED, Layer, Port
from tfkiln.importers.keras.definitions import definition_of
from tfkiln.importers.keras.graph import Graph, Tensor
from tfkiln.importers.keras.nests import leaves, named_leaves
from tfkiln.importers.keras.steps import Result, Steps
from tfkiln.importers.keras.tracing import Tracer
from tfkiln.ir import DType, Module, Shape
from tfkiln.ir.dtypes import BOOL, F32, dtype_named

KEY = "serving_default"
MOST_AXES = 64

_Type = tuple[DType, list[int | None]]


@dataclass
class SignatureBuilder:
    """`recorded` has the types that the file gives its tensors, and `shapes` those that the user gives the inputs."""

    model: Layer
    version: tuple[int, int]
    recorded: Mapping[Port, dict[str, Any]]
    shapes: Mapping[str, Shape]

    def __post_init__(self) -> None:
        network = self.model.network
        assert network is not None
        if network.inputs == FED:
            raise Error(
                "this Sequential model was saved before it had an input shape. Call it once, and save it again."
            )
        self.steps = Steps(self.model)
        # Where the model is cut at a tensor with a mask, that mask is an input too.
        self._mask_ranks: dict[str, int] = {}
        self._fed_masks: dict[str, Tensor] = {}

    def build(self, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> Module:
        own_inputs = {result.step.name: result for _, result in named_leaves(self.steps.inputs)}
        own_outputs = _output_names(self.steps.outputs)
        fed = {name: self.steps.named(name) for name in inputs or ()}
        wanted = {name: own_outputs.get(name) or self.steps.named(name) for name in outputs or ()} or own_outputs
        needed = self.steps.needed_for(wanted.values(), list(fed.values()))
        missing = {name: result for name, result in own_inputs.items() if result.step in needed}
        if fed and missing:
            raise Error(f"the outputs also need {', '.join(missing)}. Add each with --input, or cut the model later.")
        fed = fed or (missing if outputs else own_inputs)
        tracer = self._traced(fed, list(wanted.values()))
        if tracer.blockers:
            raise BlockedError("being read", tracer.blockers, "The page on Keras files shows how to write a lowering.")
        tensors: dict[str, Tensor] = {}
        for name, result in wanted.items():
            tensors |= _tensors(name, result, tracer)
        arguments = {name: tracer.value(result) for name, result in fed.items()}
        masks = {f"{name}_mask": mask for name, mask in self._fed_masks.items() if mask.value.users}
        return tracer.graph.finish(arguments | masks, tensors, KEY)

    def _traced(self, fed: dict[str, Result], wanted: list[Result]) -> Tracer:
        tracer = Tracer(Graph(), self.version)
        for name, result in fed.items():
            if tracer.knows(result):
                raise Error(f"the input {name!r} is named twice.")
            x = tracer.fed[result.step, result.index or 0] = tracer.graph.input(*self._type(name, result))
            if name in self._mask_ranks:
                x.mask = self._fed_masks[name] = tracer.graph.input(BOOL, x.shape[: self._mask_ranks[name]])
        tracer.run(self.steps.needed_for(wanted, list(fed.values())))
        return tracer

    def _type(self, name: str, result: Result) -> _Type:
        step, given = result.step, self.shapes.get(name)
        is_own_input = step.layer.kind == "InputLayer" and not step.arguments
        dtype, shape = self._declared(step.layer) if is_own_input else self._type_at_cut(name, result)
        if len(shape) > MOST_AXES or any(size is not None and not 0 <= size < 1 << 31 for size in shape):
            raise InvalidError(f"the input {name} cannot have the shape {shape}")
        if given is None or len(given) != len(shape):
            return dtype, shape
        # Keras takes any batch, whatever the model was built with, so the user may set that size afresh.
        asked = [size if isinstance(size, int) else None for size in given]
        return dtype, [
            *asked[:1],
            *(new if old is None else old for old, new in zip(shape[1:], asked[1:], strict=True)),
        ]

    def _declared(self, layer: Layer) -> _Type:
        try:
            definition_of(layer)
        except UnsupportedError as error:
            raise Error(f"the input {layer.name}: {error.cause} Export the model as a SavedModel.") from None
        shape = list(layer.options.get("batch_shape") or layer.options["batch_input_shape"])
        # A Sequential that is built by `fit` records the size of its first batch, which nobody chose.
        is_stateful = any(member.options.get("stateful") for member in self.model.family())
        if self.model.class_name == "Sequential" and shape[:1] != [1] and not is_stateful:
            shape[:1] = [None]
        return dtype_named(layer.policy), shape

    def _type_at_cut(self, name: str, result: Result) -> _Type:
        """From the layers before the cut, if they can be read; else from the file or the user."""
        own_inputs = {end.step.name: end for end in leaves(self.steps.inputs)}
        tracer = self._traced(own_inputs, [result])
        if tracer.knows(result):
            x = _tensors(name, result, tracer)[name]
            if x.mask:
                self._mask_ranks[name] = x.mask.rank
            return x.dtype, x.shape
        if record := self.recorded.get(Port(result.step.layer.name, 0, result.index or 0)):
            return dtype_named(record["dtype"]), list(record["shape"])
        if name not in self.shapes:
            raise Error(f"the file does not record the shape of {name}. Give it with --shape, as in {name}=?,28,28,1.")
        return F32, [None] * len(self.shapes[name])


def _output_names(outputs: Any) -> dict[str, Result]:
    """By their keys, where a dict holds them, or else by their layers. A name that repeats gets a number."""
    named: dict[str, Result] = {}
    counts = Counter[str]()
    for path, result in named_leaves(outputs):
        stem = name = "_".join(map(str, path)) if any(isinstance(key, str) for key in path) else result.step.scope
        while name in named:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        named[name] = result
    return named


def _tensors(name: str, result: Result, tracer: Tracer) -> dict[str, Tensor]:
    """A layer with several results gives "name", "name:1" and so on."""
    try:
        values = tracer.value(result)
    except IndexError:
        raise Error(f"{result.step.name} has no result {result.index}. Its results are numbered from 0.") from None
    tensors = leaves(values)
    return {f"{name}:{index}" if index else name: tracer.graph.constant(x) for index, x in enumerate(tensors)}
