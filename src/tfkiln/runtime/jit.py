"""Compiles the functions of one model for one back end, each when it is first needed."""

from collections.abc import Sequence
from pathlib import Path

from tfkiln import pipeline
from tfkiln.backends.reference.target import Reference
from tfkiln.backends.target import Backend
from tfkiln.ir import Module, TensorType
from tfkiln.passes.randomness import fresh_seed, seed_randomness
from tfkiln.rewrite.passes import Instruments, collector_paused
from tfkiln.runtime.decoding_ahead import decode_ahead
from tfkiln.runtime.feeds import taking_any_strings
from tfkiln.runtime.host import Host
from tfkiln.runtime.signatures import Build, CompiledSignature


class Jit:
    """`module` is prepared, or further along."""

    def __init__(
        self,
        module: Module,
        backend: Backend,
        instruments: Instruments | None = None,
        allow_read: Sequence[str | Path] = (),
    ) -> None:
        self.module, self._backend, self._instruments = module, backend, instruments
        self._host = Host(module, lambda name, types: self.build(name, types).call, allow_read)

    def build(self, name: str, types: Sequence[TensorType]) -> Build:
        runs_once = self.module.initializer and name == self.module.initializer.function
        backend = Reference() if runs_once else self._backend
        with collector_paused():
            function = pipeline.specialise(self.module, name, types, self._instruments)
            taken = [argument.type for argument in function.arguments]
            is_random = seed_randomness(function)
            decode_ahead(function, backend.threads)
            code = backend.compile(function, self._host.kernel)
        call = (lambda *arrays: code.call(*arrays, fresh_seed())) if is_random else code.call
        call = call if code.takes_any_strings else taking_any_strings(call, taken)
        return Build(call, taken, code.host_ops, None if is_random else code.image)

    def reset(self, initializer: CompiledSignature | None) -> None:
        self._host.reset(initializer)
