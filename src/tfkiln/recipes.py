"""What is pickled in place of a model or of its code, so that a worker on any machine can make them again."""

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfkiln import cache
from tfkiln.backends.table import backend_named
from tfkiln.errors import Error
from tfkiln.extensions import extension_names
from tfkiln.locks import new_lock
from tfkiln.program import Gradient, Program
from tfkiln.rewrite.passes import collector_paused
from tfkiln.runtime.compiled import Compiled
from tfkiln.settings import Settings
from tfkiln.source import Source

_MODELS_KEPT = 4

_kept: dict[tuple[int, uuid.UUID], Compiled] = {}
_lock = new_lock()


@dataclass(frozen=True)
class ModelRecipe:
    source: Source
    gradients: Sequence[Gradient]
    extensions: frozenset[str] = field(default_factory=extension_names)

    def program(self) -> Program:
        if missing := self.extensions - extension_names():
            raise Error(
                f"this model comes from a process that had registered {', '.join(sorted(missing))}, and might give "
                "other answers without that. Import the module that does so before the model is unpickled."
            )
        if not self.gradients:
            return Program(self.source)
        from tfkiln import driver

        with collector_paused():
            return Program(self.source, self.gradients, driver.differentiate(self.source, self.gradients))


@dataclass(frozen=True)
class CodeRecipe:
    """The arguments of `Model.compile`. `backend` may be `auto`, which each worker decides for itself."""

    model: ModelRecipe
    backend: str
    options: Mapping[str, Any]
    settings: Settings
    allow_read: Sequence[str | Path]
    identity: uuid.UUID = field(default_factory=uuid.uuid4)

    def compiled(self, program: Program, **overrides: Any) -> Compiled:
        target = backend_named(self.backend, **{**self.options, **overrides})
        compiler = cache.compile(program, target, self.settings, self.allow_read)
        return Compiled(compiler, target.key, program.source.files, remake=self.remake)

    def remake(self) -> Compiled:
        """Engines unpickle a function for each task, so a model that has no state is compiled once in each process."""
        key = os.getpid(), self.identity
        with _lock:
            compiled = _kept.pop(key, None)
            if compiled is None:
                compiled = self.compiled(
                    self.model.program(), threads=self.options["threads"] or _threads_of_a_worker()
                )
            if not compiled.has_state:
                _kept[key] = compiled
            if len(_kept) > _MODELS_KEPT:
                del _kept[next(iter(_kept))]
        return compiled


def _threads_of_a_worker() -> int | None:
    """Ray and Spark put a task's cores in `OMP_NUM_THREADS`. A pool of processes has one for each core."""
    import multiprocessing

    granted = os.environ.get("OMP_NUM_THREADS", "")
    if granted.isdecimal() and int(granted) > 0:
        return int(granted)
    return 1 if multiprocessing.parent_process() else None
