"""A translation unit: what the functions of one model share."""

from collections.abc import Hashable

from tfkiln.backends.native.codegen.chains import PARAMETERS
from tfkiln.backends.native.codegen.maps import MAP_PARAMETERS, map_body
from tfkiln.backends.native.select.calls import Expression
from tfkiln.ir import Array, Location
from tfkiln.ir.attributes import attribute_key


class Unit:
    """With `is_timed`, the code adds the time that each of `steps` takes to the context's `seconds`."""

    def __init__(self, is_timed: bool = False) -> None:
        self.is_timed = is_timed
        self.steps: list[tuple[Location, str]] = []
        self.constants: list[Array] = []
        self.sources = {"context.c", "nests.c", "threads.c"}
        self.slot_count = 1
        self.functions: list[str] = []
        self._loops: dict[str, str] = {}
        self._maps: dict[Expression, str] = {}
        self._constant_numbers: dict[Hashable, int] = {}

    def loop(self, body: str) -> str:
        """The name of the function that has this body."""
        return self._loops.setdefault(body, f"kiln_loop_{len(self._loops)}")

    def map(self, expression: Expression) -> str:
        """The name of the function that computes it."""
        return self._maps.setdefault(expression, f"kiln_map_{len(self._maps)}")

    def constant(self, array: Array) -> int:
        """Its place in the context's `constants`."""
        number = self._constant_numbers.setdefault(attribute_key(array), len(self.constants))
        if number == len(self.constants):
            self.constants.append(array)
        return number

    def __str__(self) -> str:
        loops = (f"KILN_LOOP {name}{PARAMETERS} {{\n{body}}}\n" for body, name in self._loops.items())
        maps = (f"KILN_LOOP {name}{MAP_PARAMETERS} {{\n{map_body(work)}}}\n" for work, name in self._maps.items())
        return "\n".join([*loops, *maps, *self.functions])
