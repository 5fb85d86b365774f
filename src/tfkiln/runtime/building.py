"""Turns the functions of a model into code for one back end."""

from collections.abc import Sequence
from typing import Any

from tfkiln import pipeline
from tfkiln.ir import Function, Module, TensorType
from tfkiln.passes.randomness import fresh_seed, seed_randomness
from tfkiln.rewrite.passes import Instruments, collector_paused
from tfkiln.runtime.executables import Options, build
from tfkiln.runtime.host import Host
from tfkiln.runtime.signatures import Build, CompiledSignature


class FreshBuilds:
    """With a `fingerprint`, native code that stands for a whole signature is kept on disk under it."""

    def __init__(
        self,
        module: Module,
        backend: str,
        options: Options,
        instruments: Instruments | None = None,
        fingerprint: str | None = None,
        optimise: bool = True,
        **host_options: Any,
    ) -> None:
        self.prepared = pipeline.prepare(module, instruments)
        self._backend, self._options, self._instruments, self._fingerprint = backend, options, instruments, fingerprint
        self._optimise = optimise
        self._host = Host(self.prepared, lambda name, types: self.build(name, types).call, **host_options)

    def reset(self, initializer: CompiledSignature | None) -> None:
        self._host.reset(initializer)

    def build(self, name: str, types: Sequence[TensorType]) -> Build:
        with collector_paused():
            function = pipeline.lower(self.prepared, name, types, self._instruments, optimise=self._optimise)
            taken = [argument.type for argument in function.arguments]
            is_random = seed_randomness(function)
            if not is_random and (kept := self._build_and_keep(function, types)):
                return kept
            runs_once = self.prepared.initializer and name == self.prepared.initializer.function
            executable = build(function, "reference" if runs_once else self._backend, self._host, self._options)
        if not is_random:
            return Build(executable.call, taken, executable.host_ops)
        return Build(lambda *arrays: executable.call(*arrays, fresh_seed()), taken, executable.host_ops)

    def _build_and_keep(self, function: Function, types: Sequence[TensorType]) -> Build | None:
        declared = [argument.type for argument in self.prepared.functions[function.name].arguments]
        is_signature = any(entry.function == function.name for entry in self.prepared.signatures.values())
        if not self._fingerprint or not is_signature or list(types) != declared:
            return None
        from tfkiln.backends.native.compiler import build_program
        from tfkiln.backends.native.executable import load
        from tfkiln.backends.native.stages import compiles_whole
        from tfkiln.runtime import snapshots

        if not snapshots.can_keep(self.prepared) or not compiles_whole(function):
            return None
        taken, program = [argument.type for argument in function.arguments], build_program(function)
        snapshots.keep(self._fingerprint, self.prepared, function.name, taken, program)
        return Build(load(program, self._options.threads), taken)
