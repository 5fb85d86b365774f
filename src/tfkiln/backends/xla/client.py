"""All that runs on JAX: compiling StableHLO text, devices and replicas, and the cache on disk."""

import contextlib
import hashlib
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from tfkiln.backends.processor import processor_identity
from tfkiln.cache_folders import CacheFolder
from tfkiln.errors import Error
from tfkiln.ir import Array, TensorType
from tfkiln.ir.attributes import attribute_key

_CACHE = CacheFolder("xla-1", capacity=1 << 30)
CPU_OPTIONS = {
    "xla_cpu_enable_fast_min_max": False,  # The fast forms would lose NaNs.
    "xla_cpu_experimental_ynn_fusion_type": "",  # Eigen is faster than YNNPACK on convolutional networks.
}
_RECURRENT_CPU_OPTIONS = CPU_OPTIONS | {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}

_module_call = Primitive("tfkiln_module")
_module_call.multiple_results = True


@dataclass(eq=False)
class _Module:
    """StableHLO text as a parameter of a JAX primitive.

    JAX's caches keep those, so it is emptied once it is lowered.
    """

    text: str
    results: Sequence[TensorType]
    callbacks: Sequence[Callable[..., Any]]


def _result_shapes(*_: Any, module: _Module) -> list[Any]:
    return [jax.core.ShapedArray(type.shape, type.dtype.numpy) for type in module.results]


def _merge_module(context: Any, *operands: Any, module: _Module) -> Any:
    outer, parsed = context.module_context, ir.Module.parse(module.text)
    for callback in module.callbacks:
        outer.add_host_callback(callback)
    module.text, module.results, module.callbacks = "", (), ()
    types = ir.SymbolTable(parsed.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "model", parsed, outer.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results


_module_call.def_abstract_eval(_result_shapes)
mlir.register_lowering(_module_call, _merge_module)


_has_started = _is_lost = False


def _note_fork() -> None:
    global _is_lost
    _is_lost = _has_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def was_lost_in_a_fork() -> bool:
    """XLA's threads do not come along into a forked child, where it would wait for them for ever."""
    if _is_lost:
        _say_once_that_it_is_lost()
    return _is_lost


@cache
def _say_once_that_it_is_lost() -> None:
    logging.getLogger("tfkiln").warning(
        "XLA does not work after a fork, so this process interprets the model. "
        "For speed, use the native back end, or start workers with the spawn method."
    )


def shared_with_host(array: Array) -> Any:
    """On a CPU, XLA reads an array that is aligned to 64 bytes where it lies."""
    return jax.device_put(array, may_alias=True)


class Devices:
    """JAX's default device, or the first `replicas` devices of all processes; and the weights that are on them."""

    def __init__(self, replicas: int = 1) -> None:
        global _has_started
        _has_started = True
        self._mesh = None if replicas == 1 else _mesh(replicas)
        self._placed: dict[Any, Any] = {}
        self.are_cpus = bool(jax.default_backend() == "cpu")
        self.can_call_host = self.are_cpus and self._mesh is None

    def place(self, array: Array) -> Any:
        """Put an array on the devices. Each is sent once, however many clusters and shapes use it."""
        key = attribute_key(array)
        if key not in self._placed:
            with jax.enable_x64(True):
                self._placed[key] = _spread(array, self._sharding()) if self._mesh else jax.device_put(array)
        return self._placed[key]

    def compile(
        self,
        text: str,
        arguments: Sequence[TensorType],
        results: Sequence[TensorType],
        weights: Sequence[Any],
        callbacks: Sequence[Callable[..., Any]] = (),
        is_recurrent: bool = False,
    ) -> Callable[..., list[Array]]:
        """Compile a module whose `main` takes `arguments`.

        The last of those are the `weights`, which come from `place`.
        """
        options = (_RECURRENT_CPU_OPTIONS if is_recurrent else CPU_OPTIONS) if self.are_cpus else {}
        fed = [self._sharding(type.shape) for type in arguments[: len(arguments) - len(weights)]]
        shardings = [*fed, *[self._sharding()] * len(weights)]

        def main(*operands: Any) -> Any:
            return _module_call.bind(*operands, module=_Module(text, results, callbacks))

        def build() -> Any:
            pairs = zip(arguments, shardings, strict=True)
            shapes = [jax.ShapeDtypeStruct(type.shape, type.dtype.numpy, sharding=where) for type, where in pairs]
            lowered = jax.jit(main, keep_unused=True, out_shardings=self._sharding()).lower(*shapes)
            return lowered.compile(options)

        with jax.enable_x64(True):
            compiled = build() if self._mesh or callbacks else _through_disk(text, options, build)

        def call(*arrays: Array) -> list[Array]:
            try:
                placed = map(_spread, arrays, fed) if self._mesh else arrays
                return [np.array(result) for result in compiled(*placed, *weights)]
            except jax.errors.JaxRuntimeError as error:
                raise Error(f"XLA could not finish the call. Is a replica gone, or memory short? {error}") from error

        def call_wide(*arrays: Array) -> list[Array]:
            with jax.enable_x64(True):  # Otherwise JAX would narrow the arguments to 32 bits.
                return call(*arrays)

        return call_wide if any(type.dtype.bits >= 64 for type in (*arguments, *results)) else call

    def _sharding(self, shape: Any = ()) -> Any:
        """Split the first axis if it divides evenly. XLA adds whatever exchanges keep the answer the same."""
        if self._mesh is None:
            return None
        divides = shape and 0 not in shape and shape[0] % self._mesh.size == 0
        return jax.NamedSharding(self._mesh, jax.P("replicas") if divides else jax.P())


def _mesh(replicas: int) -> Any:
    if not isinstance(replicas, int) or replicas < 1:
        raise Error(f"there cannot be {replicas!r} replicas. Give a positive integer.")
    if replicas > jax.device_count():
        raise Error(
            f"{replicas} replicas need as many devices, and JAX has {jax.device_count()}. "
            f"To split one CPU, start Python with JAX_NUM_CPU_DEVICES={replicas}."
        )
    if jax.process_count() > 1 and replicas != jax.device_count():
        raise Error(f"across processes every device takes part. Give replicas={jax.device_count()}.")
    return jax.sharding.Mesh(jax.devices()[:replicas], ("replicas",))


def _spread(array: Array, sharding: Any) -> Any:
    """Every process has the whole array, and gives its own devices their parts."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _through_disk(text: str, options: dict[str, Any], build: Callable[[], Any]) -> Any:
    """Load the executable from the cache, or build and store it. A failure of the cache never stops compiling."""
    device = jax.local_devices()[0]
    made_for = jaxlib.__version__, jax.__version__, device.device_kind, device.id, processor_identity(), options
    name = hashlib.sha256(f"{made_for}{text}".encode()).hexdigest()
    if path := _CACHE.find(name):
        with contextlib.suppress(Exception):  # A damaged entry may fail in any way.
            parts = pickle.loads(path.read_bytes())
            return serialize_executable.deserialize_and_load(*parts, execution_devices=[device])
    compiled = build()
    _CACHE.store(name, lambda path: path.write_bytes(pickle.dumps(serialize_executable.serialize(compiled))))
    return compiled
