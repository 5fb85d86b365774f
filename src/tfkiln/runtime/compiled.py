"""The object that `Model.compile` gives: signatures to call, on one set of variables."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tfkiln.errors import Error
from tfkiln.files import refuse_overwriting
from tfkiln.ir import Array, Module, Signature, TensorType
from tfkiln.ir.dtypes import plain_dtype
from tfkiln.locks import forks_held_off
from tfkiln.runtime.feeds import whole_feed
from tfkiln.runtime.signatures import Build, CompiledSignature, RefusedSignature
from tfkiln.runtime.variables import Variables


class Compiler(Protocol):
    """Where a compiled model's code comes from. It also holds the model's tables and other resources."""

    @property
    def module(self) -> Module:
        """Its signatures, their argument types and its mutable variables are all that need be there."""

    def build(self, name: str, types: Sequence[TensorType]) -> Build: ...

    def reset(self, initializer: CompiledSignature | None) -> None: ...


class Compiled:
    """Call it with a dict, with keywords or with its sole input. Threads may share it; models share nothing."""

    def __init__(
        self,
        compiler: Compiler,
        backend: str,
        model_files: Sequence[Path] = (),
        remake: Callable[[], "Compiled"] | None = None,
    ) -> None:
        """`remake` is pickled in place of the code."""
        self._remake = remake
        module, self._compiler, self._model_files = compiler.module, compiler, model_files
        self.backend = backend
        self.variables = Variables(module.mutable_variables())
        self.signatures: dict[str, Any] = {key: RefusedSignature(error) for key, error in module.refused.items()}
        self.signatures |= {key: self._signature(module, entry) for key, entry in module.signatures.items()}
        self._initializer = self._signature(module, module.initializer) if module.initializer else None
        self.default = _default(self.signatures)
        self._call = self.default.call
        if len(self.signatures) == 1:
            self.default.prepare()
        self.reset()

    def __call__(self, feed: Any = None, /, **named: Any) -> dict[str, Array]:
        if type(feed) is not dict or named:
            feed = named if feed is None else whole_feed(feed, named, self.default.inputs)
        return self._call(feed)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the variables as they are now."""
        with self.variables.lock:
            return self._remake, (), {"variables": dict(self.variables.current)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        for name, value in state["variables"].items():
            self.variables[name] = value

    @property
    def has_state(self) -> bool:
        """Whether a call can change a variable, a table, a queue or an iterator."""
        kinds = {op.kind for op in self._compiler.module.walk()}
        return bool(self.variables) or any(word in kind for kind in kinds for word in ("Mutable", "Queue", "Iterator"))

    @property
    def host_ops(self) -> set[str]:
        """The TensorFlow op types that a plain call leaves to the host interpreter."""
        return self.default.host_ops

    def reset(self) -> None:
        """Put variables, tables and queues back as they were saved."""
        with self.variables.lock, forks_held_off():
            self.variables.current.clear()
            self._compiler.reset(self._initializer)

    def save(self, path: str | Path) -> None:
        """Write the mutable variables as a TensorFlow checkpoint with this prefix."""
        refuse_overwriting(Path(f"{path}.index"), self._model_files)
        self.variables.save(path)

    def restore(self, path: str | Path) -> None:
        self.variables.restore(path)

    def _signature(self, module: Module, signature: Signature) -> CompiledSignature:
        declared = [argument.type for argument in module.functions[signature.function].arguments]
        types = [TensorType(plain_dtype(type.dtype), type.dims) for type in declared]
        return CompiledSignature(signature, types, self.variables, partial(self._compiler.build, signature.function))


def _default(signatures: Mapping[str, Any]) -> CompiledSignature:
    key = next(iter(signatures)) if len(signatures) == 1 else "serving_default"
    choose = Error(f"this model has no default signature. Choose one of {list(signatures)}, or use run.signatures.")
    chosen: CompiledSignature = signatures.get(key, RefusedSignature(choose))
    return chosen
