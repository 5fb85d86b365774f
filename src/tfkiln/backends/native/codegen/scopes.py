"""One C function in the making, and where each value is while it runs."""

from itertools import count

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.bufferize.memory import MemoryPlan, stored_shape
from tfkiln.backends.native.codegen.elements import c_type, literal, width_of
from tfkiln.backends.native.codegen.sizes import Sizes
from tfkiln.backends.native.codegen.text import Lines
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.ir import Dim, Value


class Scope:
    """The C has a `context`, its `slots` and `constants`, and a `thread` at hand, and returns a status."""

    def __init__(self, unit: Unit, memory: MemoryPlan) -> None:
        self.unit, self.memory = unit, memory
        self.lines = Lines()
        self.sizes = Sizes(self.lines)
        self._scalars: dict[Value, str] = {}
        self._pointers: dict[Value, str] = {}
        self._numbers = count()

    def size(self, dim: Dim) -> str:
        return self.sizes(dim)

    def bytes(self, value: Value) -> str:
        return self.sizes.bytes(value.type.shape, width_of(value.type.dtype))

    def address(self, value: Value, offset: Dim = 0) -> str:
        type = c_type(value.type.dtype)
        if value in self._scalars:
            start = f"(&{self._scalars[value]})"
        elif value in self._pointers:
            start = self._pointers[value]
        elif (constant := value.constant) is not None:
            start = f"((const {type} *)constants[{self.unit.constant(constant)}])"
        else:
            start = f"(({type} *){self.memory_of(value)})"
        return start if offset == 0 else f"({start} + {self.size(offset)})"

    def element(self, value: Value) -> str:
        """The only element of `value`."""
        if (constant := value.constant) is not None:
            return literal(constant.tobytes(), value.type.dtype)
        return self._scalars.get(value) or f"{self.address(value)}[0]"

    def memory_of(self, value: Value) -> str:
        buffer = self.memory.buffers[value]
        if buffer.result is not None:
            return f"result{buffer.result}"
        start = f"slots[{buffer.slot}].data"
        return f"(void *)((char *){start} + {buffer.offset})" if buffer.offset else start

    def variable(self, type: str, initial: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.add(f"{type}{'' if type.endswith('*') else ' '}{name} = {initial};")
        return name

    def declare_scalar(self, value: Value, initial: str = "0", *aliases: Value) -> None:
        self._scalars.update(dict.fromkeys((value, *aliases), self.variable(c_type(value.type.dtype), initial)))

    def point(self, value: Value, address: str) -> str:
        """Say that `value` lies at `address`, and give the variable that holds it."""
        self._pointers[value] = self.variable(f"{c_type(value.type.dtype)} *", f"(void *){address}")
        return self._pointers[value]

    def make_room(self, value: Value, kept: str = "0") -> None:
        if vocabulary.is_scalar(value):
            self.declare_scalar(value)
        else:
            self.reserve(value, kept)

    def reserve(self, value: Value, kept: str = "0") -> None:
        """A packed buffer has had its room since the call began."""
        if (buffer := self.memory.buffers[value]).offset is None:
            size = self.sizes.bytes(stored_shape(value), width_of(value.type.dtype))
            if buffer.result is None:
                self.lines.add(f"KILN_TRY(kiln_reserve(context, {buffer.slot}, {size}, {kept}));")
            else:
                place = f"{buffer.result}, &{self.memory_of(value)}"
                self.lines.add(f"KILN_TRY(kiln_reserve_result(context, {buffer.slot}, {size}, {place}));")
