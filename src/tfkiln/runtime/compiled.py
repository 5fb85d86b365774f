"""The object that `Model.compile` gives: signatures to call, on one set of variables."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tfkiln.errors import Error
from tfkiln.ir import Array, Module, Signature, TensorType
from tfkiln.ir.dtypes import plain_dtype
from tfkiln.runtime.signatures import Build, CompiledSignature, RefusedSignature
from tfkiln.runtime.variables import Variables


class Builds(Protocol):
    """Where code comes from, and the resources that it holds."""

    def build(self, name: str, types: Sequence[TensorType]) -> Build: ...

    def reset(self, initializer: CompiledSignature | None) -> None: ...


class Compiled:
    """Call it with a dict or with keywords. It shares nothing mutable with another, and threads may call it."""

    def __init__(self, module: Module, builds: Builds) -> None:
        self._builds = builds
        self.variables = Variables(module.mutable_variables())
        self.signatures: dict[str, Any] = {key: RefusedSignature(error) for key, error in module.refused.items()}
        self.signatures |= {key: self._signature(module, entry) for key, entry in module.signatures.items()}
        self._initializer = self._signature(module, module.initializer) if module.initializer else None
        self.default = _default(self.signatures)
        self._call = self.default.call
        if len(self.signatures) == 1:
            self.default.prepare()
        self.reset()

    def __call__(self, feed: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        return self._call(named if feed is None else {**feed, **named} if named else feed)

    @property
    def host_ops(self) -> set[str]:
        """The TensorFlow op types that a plain call leaves to the host interpreter."""
        return self.default.host_ops

    def reset(self) -> None:
        """Put variables, tables and queues back as they were saved."""
        with self.variables.lock:
            self.variables.current.clear()
            self._builds.reset(self._initializer)

    def save(self, path: str | Path) -> None:
        """Write the mutable variables as a TensorFlow checkpoint with this prefix."""
        self.variables.save(path)

    def restore(self, path: str | Path) -> None:
        self.variables.restore(path)

    def _signature(self, module: Module, signature: Signature) -> CompiledSignature:
        declared = [argument.type for argument in module.functions[signature.function].arguments]
        types = [TensorType(plain_dtype(type.dtype), type.dims) for type in declared]
        return CompiledSignature(signature, types, self.variables, partial(self._builds.build, signature.function))


def _default(signatures: Mapping[str, Any]) -> CompiledSignature:
    key = next(iter(signatures)) if len(signatures) == 1 else "serving_default"
    choose = Error(f"this model has no default signature. Choose one of {list(signatures)}, or use run.signatures.")
    chosen: CompiledSignature = signatures.get(key, RefusedSignature(choose))
    return chosen
