"""What the driver knows about a back end.

A target is a frozen dataclass whose fields are its options. Its module imports the rest of its back end only inside
methods, so that the command line and a cached model start without loading any compiler.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

if TYPE_CHECKING:
    from tfkiln.ir import Array, Function, Module, Op
    from tfkiln.passes.partition import Partition
    from tfkiln.passes.quantize import Reach
    from tfkiln.rewrite.passes import Pass

_T = TypeVar("_T")

Call: TypeAlias = "Callable[..., Sequence[Array]]"
"""Takes C-contiguous arrays of a function's types, writes to none of them, and gives fresh arrays."""
HostKernels: TypeAlias = "Callable[[Op], Call]"
"""Gives the host's implementation of an op that is not compiled."""


def option(default: _T, help: str) -> _T:
    """A field of an exporter. `Model.convert` takes it as a keyword, and `tfkiln convert` as a flag."""
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """`bounds` are the largest values of open sizes. Memory budgets need them, and so do some formats."""

    key: ClassVar[str]
    """What users call it, as in `--to c`."""
    needs_ranks: ClassVar[bool] = False
    """Whether an input of unknown rank must be given one before lowering."""
    integer_reach: ClassVar[Reach] = "layer_inputs"
    """Which ops it has integer kernels for."""

    has_integer_io: ClassVar[bool] = False
    """Whether it can record the scale and the zero point of an input or an output."""

    bounds: Mapping[str, int] = field(default_factory=dict)

    @property
    def keeps_unknown_ops(self) -> bool:
        """Whether an op that has no lowering is handed on, instead of being refused."""
        return False

    def tf_passes(self) -> list[Pass]:
        """Passes of its own, which run on `tf.*` ops just before they are lowered."""
        return []

    def footprint(self, module: Module) -> int:
        """The bytes that optimised core works in. Without a memory plan, the peak of live tensors stands for it."""
        from tfkiln.passes.memory.budget import live_peak

        return live_peak(module, self.bounds)


@dataclass(frozen=True, kw_only=True)
class Exporter(Target):
    """A target that writes a file or a folder."""

    suffixes: ClassVar[tuple[str, ...]] = ()
    """An output whose name ends in one of these needs no `--to`."""

    @property
    def takes_core(self) -> bool:
        """If not, `write` gets the module as it was imported."""
        return True

    @abstractmethod
    def write(self, module: Module, path: Path) -> None:
        """Write inside `files.staged`, and raise `BlockedError` with every op that the format cannot hold."""

    def outputs(self, path: Path) -> list[Path]:
        """The files that must not be any of the model's own, since writing to `path` replaces them."""
        return [path]


@dataclass(frozen=True)
class Image:
    """Compiled code in a form that the cache can store. `header` must be JSON."""

    header: Any
    arrays: Sequence[Array]


@dataclass(frozen=True)
class Executable:
    """`host_ops` are the TensorFlow op types that are left to the host. Without an `image`, it is never cached."""

    call: Call
    host_ops: frozenset[str] = frozenset()
    image: Image | None = None
    takes_any_strings: bool = False
    """Whether `call` reads strings in every form of `formats.string_arrays`, as code loaded from an image must."""


@dataclass(frozen=True, kw_only=True)
class Backend(Target):
    """A target that runs in this process."""

    threads: int | None = None
    replicas: int = 1

    @classmethod
    def is_installed(cls) -> bool:
        return True

    @abstractmethod
    def partition(self, function: Function) -> Partition:
        """Cut `function` into the clusters that `compile` would compile, and the ops that it would not accept."""

    @abstractmethod
    def compile(self, function: Function, host: HostKernels) -> Executable:
        """`function` is optimised core. It may be modified, so the caller does not use it again."""

    def expect(self, module: Module) -> None:
        """Says that this imported module is on its way, so that work which does not depend on its passes can begin."""

    def image_version(self) -> str | None:
        """Names all that an image depends on besides its model. None if this back end makes no images."""
        return None

    def load(self, image: Image) -> Call | None:
        """None if the image can no longer be used."""
        return None
