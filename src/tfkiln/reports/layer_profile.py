"""Where a native model's time goes: each layer's seconds, with the arithmetic and the bytes that it accounts for."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from tfkiln import pipeline
from tfkiln.analysis.work import Sizes, Work, count_work
from tfkiln.api import Model
from tfkiln.backends.native.compiler import profile_function
from tfkiln.backends.native.target import Native
from tfkiln.backends.reference.interpreter import Interpreter
from tfkiln.ir import Array, Function, Location, Op, TensorType
from tfkiln.ir.cloning import clone_function
from tfkiln.reports.samples import Feed
from tfkiln.runtime.feeds import gather_feed


@dataclass
class Layer:
    seconds: float
    work: Work


def profile_layers(model: Model, feed: Feed, threads: int | None) -> dict[str, Layer]:
    """Empty unless the model is native code from end to end."""
    function, arrays = core_function(model, feed)
    if any(op.name == "core.random" for op in function.walk()) or Native().partition(function).on_host:
        return {}
    seconds: dict[str, float] = {}
    for step in profile_function(clone_function(function), arrays, threads):
        name = _layer_name(step.location)
        seconds[name] = seconds.get(name, 0) + step.seconds
    ran = executions(function, arrays)
    work = count_work(ran, _timed_layers(function, seconds).__getitem__)
    return {name: Layer(taken, work.get(name, Work())) for name, taken in seconds.items()}


def core_function(model: Model, feed: Feed) -> tuple[Function, list[Array]]:
    """Of the default signature, with its arguments."""
    run, prepared = model.compile("reference"), pipeline.prepare(model._module, None, Native().tf_passes())
    signature = next(entry for key, entry in prepared.signatures.items() if run.signatures[key] is run.default)
    arrays = [*gather_feed(feed, run.default.inputs, signature.defaults), *map(run.variables.read, signature.reads)]
    declared = [argument.type for argument in prepared.functions[signature.function].arguments]
    types = [TensorType.of(array) if type.dims is None else type for type, array in zip(declared, arrays, strict=True)]
    return pipeline.specialise(prepared, signature.function, types), arrays


def executions(function: Function, arrays: Sequence[Array]) -> list[tuple[Op, Sizes]]:
    """Modifies `function` and interprets it, to see which ops run, how often, and on what sizes."""
    ran: list[tuple[Op, Sizes]] = []
    Interpreter(function, observe=lambda op, sizes: ran.append((op, dict(sizes))))(*arrays)
    return ran


def _layer_name(location: Location) -> str:
    return location.layer.rpartition("/")[0] or str(location)


def _timed_layers(function: Function, timed: Container[str]) -> dict[Op, str]:
    """A layer that has no step of its own was fused into another, which is taken to be the one that feeds it."""
    layers: dict[Op, str] = {}
    for op in function.walk():
        feeding = (layers[x.op] for x in op.operands if x.op in layers and x.op and x.constant is None)
        own = _layer_name(op.location)
        layers[op] = own if own in timed else next((name for name in feeding if name in timed), own)
    return layers
