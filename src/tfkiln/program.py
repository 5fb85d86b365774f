"""What the driver is given to compile."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfkiln.ir import Module
from tfkiln.rewrite.passes import Instruments, collector_paused
from tfkiln.source import Source


@dataclass(frozen=True)
class Gradient:
    """The arguments of `Model.gradient`, with their defaults filled in."""

    signature: str
    of: Sequence[str]
    wrt: Sequence[str]
    output_gradients: bool


class Program:
    """A model's source, and the gradients that were asked of it, each of the one before."""

    def __init__(self, source: Source, gradients: Sequence[Gradient] = (), module: Module | None = None) -> None:
        self.source, self.gradients, self.instruments = source, gradients, Instruments()
        self._module = module

    def module(self) -> Module:
        """As it was imported, or as core if there are gradients. It is made once, and must not be changed."""
        if self._module is None or self._has_lost_its_assets(self._module):
            with collector_paused():
                self._module = self.source.read()
        return self._module

    def _has_lost_its_assets(self, module: Module) -> bool:
        """A module names its assets by their paths, so it is imported again, from copies, if the files have changed."""
        names_originals = any(asset.is_relative_to(self.source.main_file.parent) for asset in module.assets)
        return names_originals and not self.gradients and not self.source.is_in_place()
