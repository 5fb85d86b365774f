"""One version of a model, compiled and ready for requests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from tfkiln import driver, pipeline
from tfkiln.analysis.batches import batched_arguments
from tfkiln.backends.table import backend_named
from tfkiln.backends.tensorflow.nodes import shape_proto
from tfkiln.errors import Error
from tfkiln.formats.protos import message_class, parse_binary
from tfkiln.ir import Array, Module, Stage, TensorType
from tfkiln.ir.dims import symbol
from tfkiln.program import Program
from tfkiln.runtime.compiled import Compiled
from tfkiln.runtime.feeds import fits
from tfkiln.runtime.jit import Jit
from tfkiln.runtime.library import Library, is_library
from tfkiln.runtime.signatures import CompiledSignature
from tfkiln.serving.config import Loading
from tfkiln.settings import Settings
from tfkiln.source import Selection, Source

Arrays: TypeAlias = Mapping[str, Array]

DEFAULT_SIGNATURE = "serving_default"


@dataclass(eq=False)
class Endpoint:
    """A signature. `batched` names the inputs that begin with a batch whose rows are proved to be independent."""

    inputs: Mapping[str, TensorType]
    call: Callable[[Arrays], Arrays]
    optional: frozenset[str] = frozenset()
    """The inputs that have defaults."""
    is_repeatable: bool = False
    """Whether a call can be abandoned and made again, since it changes nothing."""
    batched: frozenset[str] = frozenset()
    seconds: float = field(default=1.0, init=False)
    """How long its recent calls took."""


@dataclass(eq=False)
class Servable:
    """A signature that could not be compiled has its error in `endpoints`."""

    name: str
    version: int
    endpoints: Mapping[str, Endpoint | Error]
    signature_defs: Mapping[str, Any]

    def endpoint(self, key: str) -> Endpoint:
        found = self.endpoints.get(key or DEFAULT_SIGNATURE)
        if found is None and not key and len(self.endpoints) == 1:
            (found,) = self.endpoints.values()
        if found is None:
            raise Error(
                f'Serving signature name: "{key or DEFAULT_SIGNATURE}" not found in signature def. '
                f"The model has {', '.join(self.endpoints)}."
            )
        if isinstance(found, Error):
            raise Error(str(found))
        return found


def load_servable(name: str, version: int, path: Path, how: Loading) -> Servable:
    if not is_library(path):
        return Servable(name, version, *_compiled(path, how))
    if not how.allow_libraries:
        raise Error(f"{path} is a C library, which is native code. If you trust that folder, add --allow_libraries.")
    library = Library(path)
    endpoints = {key: Endpoint(library.types(key, "inputs"), call) for key, call in library.signatures.items()}
    described = {key: _signature_def(each.inputs, library.types(key, "outputs")) for key, each in endpoints.items()}
    return Servable(name, version, endpoints, described)


def _compiled(path: Path, how: Loading) -> tuple[dict[str, Endpoint | Error], dict[str, Any]]:
    source = Source.open(path, Selection(tags=how.tags))
    backend = backend_named(how.backend, threads=how.threads)
    jit = driver.compile(Program(source), backend, Settings())
    compiled, stored = Compiled(jit, backend.key), _stored_signature_defs(source)
    endpoints: dict[str, Endpoint | Error] = {}
    for key, signature in compiled.signatures.items():
        try:
            signature.prepare()
            call = _forgiving_unit_axes(jit, compiled, key) if stored else signature.call
            entry = jit.module.signatures[key]
            is_native = compiled.backend == "native" and _has_ranks(signature.inputs) and not signature.host_ops
            is_repeatable = is_native and not entry.reads and not entry.writes
            batched = _batched_inputs(jit.module, key) if how.batching else frozenset()
            endpoints[key] = Endpoint(signature.inputs, call, frozenset(entry.defaults), is_repeatable, batched)
        except Error as error:
            if key == DEFAULT_SIGNATURE:
                raise
            endpoints[key] = error
    working = {key: each for key, each in endpoints.items() if isinstance(each, Endpoint)}
    if not working:
        raise Error(str(next(iter(endpoints.values()))))
    return endpoints, stored or {
        key: _signature_def(each.inputs, _output_types(jit.module, key)) for key, each in working.items()
    }


def _has_ranks(types: Mapping[str, TensorType]) -> bool:
    return all(type.dims is not None for type in types.values())


def _forgiving_unit_axes(jit: Jit, compiled: Compiled, key: str) -> Callable[[Arrays], Arrays]:
    """TensorFlow Serving does not hold a feed to its signature's shape, so clients send [3] for [-1, 1] and the like.

    Such a feed gets the graph compiled for the shape that it has, as TensorFlow would run it.
    """
    strict, entry = compiled.signatures[key], jit.module.signatures[key]
    declared = [argument.type for argument in jit.module.functions[entry.function].arguments]
    types = [*(TensorType(type.dtype) for type in strict.inputs.values()), *declared[len(entry.inputs) :]]
    loose = CompiledSignature(entry, types, compiled.variables, partial(jit.build, entry.function))

    def call(feed: Arrays) -> Arrays:
        try:
            results: Arrays = strict.call(feed)
        except Error:
            misfits = [
                (type, feed[name])
                for name, type in strict.inputs.items()
                if name in feed and not fits(type, feed[name])
            ]
            if (
                not misfits
                or jit.module.stage is not Stage.PREPARED
                or not all(_off_by_a_unit_axis(*each) for each in misfits)
            ):
                raise
            return loose.call(feed)
        return results

    return call


def _off_by_a_unit_axis(type: TensorType, array: Array) -> bool:
    return fits(type, array[..., None]) or (array.shape[-1:] == (1,) and fits(type, array[..., 0]))


def _batched_inputs(module: Module, key: str) -> frozenset[str]:
    entry = module.signatures[key]
    declared = [argument.type for argument in module.functions[entry.function].arguments]
    if entry.reads or entry.writes or module.stage is not Stage.PREPARED or any(x.dims is None for x in declared):
        return frozenset()
    batch = symbol("requests")
    types = [
        TensorType(x.dtype, (batch, *x.shape[1:])) if x.shape and not isinstance(x.shape[0], int) else x
        for x in declared
    ]
    flags = batched_arguments(pipeline.specialise(module, entry.function, types)) or ()
    return frozenset(name for name, is_batched in zip(entry.inputs, flags, strict=False) if is_batched)


def _stored_signature_defs(source: Source) -> dict[str, Any]:
    """A SavedModel's own, which clients may read tensor names and methods from."""
    is_saved_model = source.main_file.name == "saved_model.pb"
    saved = parse_binary("SavedModel", source.contents[source.main_file][:]) if is_saved_model else None
    graphs, tags = saved.meta_graphs if saved else [], set(source.selection.tags or ["serve"])
    for graph in graphs:
        if set(graph.meta_info_def.tags) == tags or len(graphs) == 1:
            kind = message_class("SignatureDef")  # A copy, or it would keep the whole graph in memory.
            return {key: kind.FromString(each.SerializeToString()) for key, each in graph.signature_def.items()}
    return {}


def _output_types(module: Module, key: str) -> dict[str, TensorType]:
    entry = module.signatures[key]
    results = pipeline.specialise(module, entry.function).results
    return {name: result.type for name, result in zip(entry.outputs, results, strict=False)}


def _signature_def(inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType]) -> Any:
    def infos(types: Mapping[str, TensorType]) -> dict[str, Any]:
        info = message_class("TensorInfo")
        return {
            name: info(name=name, dtype=x.dtype.tf_number, tensor_shape=shape_proto(x.dims))
            for name, x in types.items()
        }

    return message_class("SignatureDef")(
        inputs=infos(inputs), outputs=infos(outputs), method_name="tensorflow/serving/predict"
    )
