"""The mutable variables of one compiled model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.errors import Error, InvalidError, did_you_mean
from tfkiln.ir import OPEN, Array, Variable
from tfkiln.ir.module import RANDOM_STATE
from tfkiln.locks import new_lock
from tfkiln.runtime.feeds import as_array


class Variables(Mapping[str, Array]):
    """Reads give copies, and assignments take them. `lock` is held for the whole of a call that uses state."""

    def __init__(self, declared: Mapping[str, Variable]) -> None:
        self.lock = new_lock(delays_forks=False)  # A call commits its results in one step.
        self._current: dict[str, Array] = {}
        self._declared = declared
        self._last_written: tuple[tuple[str, ...], Sequence[Array]] = (), ()

    @property
    def current(self) -> dict[str, Array]:
        """Those that have a value. Use it only while holding `lock`."""
        self._current.update(zip(*self._last_written, strict=True))
        self._last_written = (), ()
        return self._current

    def read_all(self, names: tuple[str, ...]) -> Sequence[Array]:
        """A streaming model reads just what it last wrote, and has microseconds to do so."""
        written, arrays = self._last_written
        return arrays if names is written else list(map(self.read, names))

    def write_all(self, names: tuple[str, ...], arrays: Sequence[Array]) -> None:
        if names is not self._last_written[0]:
            self._current.update(zip(*self._last_written, strict=True))
        self._last_written = names, arrays

    def read(self, name: str) -> Array:
        """The array itself, which must not be written to."""
        if name not in self.current:
            load = self._declaration(name).load
            if load is None:
                raise InvalidError(f"the variable {name!r} has no value. Set one with run.variables[{name!r}] = ...")
            self.current[name] = np.require(load(), requirements=["C", "A"])
        return self.current[name]

    def __getitem__(self, name: str) -> Array:
        with self.lock:
            return self.read(name).copy()

    def __setitem__(self, name: str, value: Any) -> None:
        with self.lock:
            self.current[name] = self._checked(name, value)

    def __contains__(self, name: object) -> bool:
        return name in self._declared

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def save(self, prefix: str | Path) -> None:
        from tfkiln.formats.checkpoint import write_checkpoint
        from tfkiln.formats.object_graph import object_graph_entry

        with self.lock:
            present = [name for name, variable in self._declared.items() if variable.load or name in self.current]
            tensors = {self._key(name): self.read(name) for name in present}
            write_checkpoint(prefix, tensors | object_graph_entry(tensors))

    def restore(self, prefix: str | Path) -> None:
        from tfkiln.formats.checkpoint import Checkpoint

        checkpoint = Checkpoint(Path(prefix))
        found = [name for name in self if self._key(name) in checkpoint]
        needed = [name for name in self if self._declared[name].load and not name.startswith(RANDOM_STATE)]
        if missing := [name for name in needed if name not in found]:
            raise Error(f"{prefix} has no value for {', '.join(missing)}. Give a checkpoint of this model.")
        restored = {name: self._checked(name, checkpoint[self._key(name)]) for name in found}
        with self.lock:
            self.current.update(restored)

    def _key(self, name: str) -> str:
        return self._declared[name].checkpoint_key or name

    def _declaration(self, name: str) -> Variable:
        if name not in self._declared:
            hint = did_you_mean(name, self) or " Variables that no signature writes are compiled in as constants."
            raise Error(f"there is no mutable variable {name!r}.{hint}")
        return self._declared[name]

    def _checked(self, name: str, value: Any) -> Array:
        type = self._declaration(name).type
        array = as_array(name, value, type.dtype).copy()
        dims = (OPEN,) * array.ndim if type.dims is None else type.dims
        if len(dims) != array.ndim or any(
            isinstance(a, int) and a != b for a, b in zip(dims, array.shape, strict=True)
        ):
            raise Error(f"the variable {name!r} is {type}, but was given shape {list(array.shape)}.")
        return array
