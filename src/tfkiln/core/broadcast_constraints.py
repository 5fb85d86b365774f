"""Notices when the constraints that sizes broadcast against each other have made a model's shapes unwieldy.

A transformer's tokens and mask each have a batch and a length of their own. Either batch might be 1, so every later
size becomes a formula over both, and grows with each layer. The remedy is to lower again with those sizes equal.
"""

from collections.abc import Iterator

from tfkiln.ir import Dim
from tfkiln.ir.dims import symbol_name, terms_of

_MOST_TOLERATED = 8


class TooManyConstraintsError(Exception):
    """Each of `groups` names sizes that broadcast against each other, and that should be taken as equal."""

    def __init__(self, groups: set[tuple[str, ...]]) -> None:
        self.groups = sorted(groups)


class BroadcastConstraints:
    """Counts the requirements that mention a broadcast of named sizes, and raises once there are too many."""

    def __init__(self) -> None:
        self._count = 0
        self._groups: set[tuple[str, ...]] = set()

    def note(self, *dims: Dim) -> None:
        if groups := {group for dim in dims for group in _broadcast_groups(dim)}:
            self._groups |= groups
            self._count += 1
            if self._count > _MOST_TOLERATED:
                raise TooManyConstraintsError(self._groups)


def _broadcast_groups(dim: Dim) -> Iterator[tuple[str, ...]]:
    for atom in {atom for atoms in terms_of(dim) for atom in atoms}:
        names = tuple(name for arg in atom.args if (name := symbol_name(arg)) and not name.startswith("_"))
        if atom.kind == "broadcast" and len(names) > 1:
            yield names
        for arg in atom.args:
            yield from _broadcast_groups(arg)
