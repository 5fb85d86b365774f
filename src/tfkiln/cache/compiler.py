"""`driver.compile`, with the cache around it.

One entry holds a model's outline, and one more holds the code of each signature that has been compiled whole. An entry
that is damaged or out of date counts as absent.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tfkiln.backends.target import Backend, Image
from tfkiln.cache.entries import has_entry, read_entry, write_entry
from tfkiln.cache.outlines import has_outline, outline_from, outline_of, spelling_of, type_spelt
from tfkiln.extensions import has_extensions
from tfkiln.ir import Module, TensorType
from tfkiln.program import Program
from tfkiln.runtime.compiled import Compiler
from tfkiln.runtime.signatures import Build, CompiledSignature
from tfkiln.settings import Settings


def knows(program: Program) -> bool:
    return not has_extensions() and has_entry(program.source.fingerprint)


def compile(program: Program, backend: Backend, settings: Settings, allow_read: Sequence[str | Path]) -> Compiler:
    is_keyed = not (program.gradients or settings.calibration or settings.memory_budget or has_extensions())
    if is_keyed and (version := backend.image_version()):
        return CachingCompiler(program, backend, settings, allow_read, version)
    return _compile(program, backend, settings, allow_read)


def _compile(program: Program, backend: Backend, settings: Settings, allow_read: Sequence[str | Path]) -> Compiler:
    backend.expect(program.module())  # Importing the compiler takes a while too.
    from tfkiln import driver

    return driver.compile(program, backend, settings, allow_read)


class CachingCompiler:
    """Gives the code that was stored, and starts the real compiler only for a signature or a feed that has none."""

    def __init__(
        self, program: Program, backend: Backend, settings: Settings, allow_read: Sequence[str | Path], version: str
    ) -> None:
        self._backend, self._settings, self._allow_read, self._version = backend, settings, allow_read, version
        self._key = program.source.fingerprint + (settings.quantize or "")
        self._recalled: dict[str, Build] = {}
        self._real: Compiler | None = None
        self._for_later: Program | None = None
        if outline := self._usable_outline(program):
            self.module = outline
        else:
            self._real = _compile(program, backend, settings, allow_read)
            self.module = self._real.module

    def build(self, name: str, types: Sequence[TensorType]) -> Build:
        is_signature = any(entry.function == name for entry in self.module.signatures.values())
        is_keyed = is_signature and list(types) == self._declared(name)
        if is_keyed and (recalled := self._recall(name)):
            return recalled
        if self._real is None:
            assert self._for_later is not None
            self._real = _compile(self._for_later, self._backend, self._settings, self._allow_read)
            self._for_later = None
        build = self._real.build(name, types)
        if is_keyed and build.image and has_outline(self._real.module) and not has_extensions():
            header = {"types": list(map(spelling_of, build.types)), "image": build.image.header}
            write_entry(self._code_key(name), Image(header, build.image.arrays))
            write_entry(self._key, outline_of(self._real.module))
        return build

    def reset(self, initializer: CompiledSignature | None) -> None:
        if self._real:
            self._real.reset(initializer)

    def _usable_outline(self, program: Program) -> Module | None:
        """If a later call may need the real compiler, this also puts the model's files out of harm's way for it."""
        stored = read_entry(self._key)
        if stored is None:
            return None
        self.module = outline_from(stored)
        first, *others = (entry.function for entry in self.module.signatures.values())
        if not others:
            build = self._recall(first)
            if build is None:
                return None
            if build.types == self._declared(first):  # It takes every feed.
                return self.module
        with suppress(OSError):
            self._for_later = Program(program.source.detached())
            return self.module
        return None

    def _recall(self, name: str) -> Build | None:
        if name not in self._recalled and not has_extensions() and (stored := read_entry(self._code_key(name))):
            call = self._backend.load(Image(stored.header["image"], stored.arrays))
            if call:
                self._recalled[name] = Build(call, list(map(type_spelt, stored.header["types"])))
        return self._recalled.get(name)

    def _declared(self, name: str) -> list[TensorType]:
        return [argument.type for argument in self.module.functions[name].arguments]

    def _code_key(self, name: str) -> str:
        return hashlib.sha256(ascii((self._key, name, self._backend.key, self._version)).encode()).hexdigest()[:32]
