"""The kernels chosen so far. Their results take over only at the end, so every match sees the function as it came."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from tfkiln.analysis.loops import is_defined_outside
from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.select.calls import KERNEL, Field, KernelCall, Pointer, Slot, Struct
from tfkiln.core import Builder
from tfkiln.ir import Array, Block, Dim, Function, Op, Role, Symbolic, TensorType, Value
from tfkiln.ir.dims import ceil_div
from tfkiln.ir.dtypes import F32

_LINE_FLOATS = 16
_Made = TypeVar("_Made")


class Plan:
    """A plan that `is_compact` never makes quantised weights larger for the sake of speed."""

    def __init__(self, function: Function, is_compact: bool) -> None:
        self.function, self.is_compact = function, is_compact
        self.claimed: set[Op] = set()
        self._positions = {op: position for position, op in enumerate(function.body.walk())}
        self._replacements: dict[Value, Value] = {}
        self._constants: dict[Hashable, Value] = {}
        self._made: dict[Hashable, tuple[tuple[Array, ...], Any]] = {}

    def unclaimed(self, *names: str) -> Iterator[Op]:
        """The float32 ops with these names that no kernel has taken by the time that they come up."""
        ops = [op for op in self.function.body.walk() if op.name in names and op.result.type.dtype == F32]
        return (op for op in ops if op not in self.claimed)

    def next_op(self, value: Value) -> Op | None:
        """The only user of `value`, if it is free to be taken into the kernel that makes `value`."""
        user = value.sole_user
        return user if user and user.parent is value.block and user not in self.claimed else None

    def position(self, op: Op) -> int:
        """Ops that selection itself has added come first."""
        return self._positions.get(op, -1)

    def is_free(self, op: Op, block: Block) -> bool:
        return op.parent is block and op in self._positions and op not in self.claimed

    def builder(self, before: Op) -> Builder:
        return Builder(self.function, before)

    def place_for(self, value: Value, user: Op) -> Op:
        """Where to work on `value` for `user`: before the outermost loop around it that does not change `value`."""
        place = user
        while (holder := place.block.op) and holder.role is Role.LOOP and is_defined_outside(value, holder):
            place = holder
        return place

    def builder_for(self, value: Value, user: Op) -> Builder:
        b = self.builder(self.place_for(value, user))
        b.location = user.location
        return b

    def constant(self, array: Array) -> Value:
        """Placed first in the function, so that it serves a decoder both before its loop and inside it."""
        if _address(array) not in self._constants:
            op = Op("core.constant", (), [TensorType.of(array)], {"value": array})
            self._constants[_address(array)] = self.function.body.insert(op, self.function.body.first).result
        return self._constants[_address(array)]

    def once(self, make: Callable[..., _Made], *weights: Array) -> _Made:
        """`make(*weights)`, which is worked out once however many layers share those weights."""
        key = make, *map(_address, weights)
        if key not in self._made:
            self._made[key] = weights, make(*weights)  # While they are held, nothing else can take their addresses.
        made: _Made = self._made[key][1]
        return made

    def call(self, function: str, layer: Struct, result: Value, covered: Iterable[Op], scratch_floats: Dim = 0) -> None:
        """Have a kernel compute `result` in place of the `covered` ops, the first of which gives it its location.

        If `result` is that of a write, the kernel updates the write's tensor in place, which is its first operand.
        """
        write = result.producer(vocabulary.WRITE)
        operands: dict[Value, int] = {write.operands[0]: 0} if write else {}

        def slot(field: Field) -> Field:
            if not isinstance(field, Pointer):
                return field
            return Slot(
                None if field.value is result else operands.setdefault(field.value, len(operands)), field.offset
            )

        layer, covered = layer.map(slot), list(covered)
        leaves = (leaf.offset if isinstance(leaf, Slot) else leaf for leaf in layer.leaves())
        attrs = {
            "call": KernelCall(function, layer, ceil_div(scratch_floats, _LINE_FLOATS) * _LINE_FLOATS),
            # Passes that look for the symbols that an op needs cannot see inside the call.
            "sizes": tuple(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Symbolic))),
        }
        op = Op(
            KERNEL,
            operands,
            [result.type],
            attrs | ({vocabulary.IN_PLACE: True} if write else {}),
            location=covered[0].location,
        )
        self._replacements[result] = result.block.insert(op, result.op).result
        self.claimed.update(covered)

    def commit(self) -> None:
        for old, new in self._replacements.items():
            old.replace_uses(new)
        for op in reversed(list(self.function.body.walk())):
            if op.spec.pure and not (op.regions or op.binds or any(result.users for result in op.results)):
                op.erase()


def _address(array: Array) -> Hashable:
    return array.ctypes.data, array.shape, array.strides, array.dtype
