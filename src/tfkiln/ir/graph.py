"""Values, ops, blocks and regions: SSA with use lists.

Ops run in the order of their block, which is what orders side effects. A region may use any value from before its op.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfkiln.ir.dtypes import Array
from tfkiln.ir.specs import OPAQUE, PURE, OpSpec, Role, spec_of
from tfkiln.ir.types import TensorType


@dataclass(frozen=True, slots=True)
class Location:
    """The node of the user's model that an op came from: its scoped name and its TensorFlow op type."""

    layer: str = ""
    kind: str = ""
    copy: int = 0
    """Distinguishes the ops that rematerialisation has repeated on purpose, so that they are not merged again."""

    def __str__(self) -> str:
        return self.layer or self.kind or "the model"


NOWHERE = Location()


class Value:
    """A result of an op, or an argument of a block. `users` counts the uses by each op."""

    __slots__ = ("owner", "type", "users")

    def __init__(self, type: TensorType, owner: Op | Block) -> None:
        self.type = type
        self.owner = owner
        self.users: dict[Op, int] = {}

    @property
    def op(self) -> Op | None:
        return self.owner if isinstance(self.owner, Op) else None

    @property
    def block(self) -> Block:
        return self.owner.block if isinstance(self.owner, Op) else self.owner

    @property
    def index(self) -> int:
        return (self.owner.results if isinstance(self.owner, Op) else self.owner.arguments).index(self)

    @property
    def constant(self) -> Array | None:
        owner = self.owner
        return owner.attrs["value"] if isinstance(owner, Op) and owner.role is Role.CONSTANT else None

    @property
    def sole_user(self) -> Op | None:
        return next(iter(self.users)) if len(self.users) == 1 else None

    def producer(self, *names: str) -> Op | None:
        """The op that defines this value, if it has one of these names."""
        return self.owner if isinstance(self.owner, Op) and self.owner.name in names else None

    def replace_uses(self, new: Value) -> None:
        if new is not self:
            for user in list(self.users):
                user.replace_operand(self, new)

    def __repr__(self) -> str:
        return f"<{self.type} from {self.owner.name if isinstance(self.owner, Op) else 'an argument'}>"


class Op:
    """`binds` names the symbols that this op gives a value to. Each is a bare dimension of one of its results."""

    __slots__ = ("attrs", "binds", "location", "name", "next", "operands", "parent", "previous", "regions", "results")

    def __init__(
        self,
        name: str,
        operands: Iterable[Value] = (),
        result_types: Iterable[TensorType] = (),
        attrs: dict[str, Any] | None = None,
        regions: Iterable[Region] = (),
        location: Location = NOWHERE,
        binds: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.operands: tuple[Value, ...] = ()
        self.results = [Value(type, self) for type in result_types]
        self.attrs = {} if attrs is None else attrs
        self.regions = tuple(regions)
        self.location = location
        self.binds = binds
        self.parent: Block | None = None
        self.previous: Op | None = None
        self.next: Op | None = None
        self.set_operands(operands)
        for region in self.regions:
            region.op = self

    @property
    def spec(self) -> OpSpec:
        spec = spec_of(self.name)
        return PURE if spec is OPAQUE and self.attrs.get("is_stateless") is True else spec

    @property
    def role(self) -> Role:
        return spec_of(self.name).role

    @property
    def kind(self) -> str:
        """The name without its vocabulary."""
        return self.name.partition(".")[2]

    @property
    def block(self) -> Block:
        assert self.parent is not None, f"{self.name} is in no block"
        return self.parent

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def blocks(self) -> list[Block]:
        return [block for region in self.regions for block in region.blocks]

    def set_operands(self, operands: Iterable[Value]) -> None:
        operands = tuple(operands)
        for old in self.operands:
            old.users.pop(self, None)
        for new in operands:
            new.users[self] = new.users.get(self, 0) + 1
        self.operands = operands

    def replace_operand(self, old: Value, new: Value) -> None:
        if self in old.users:
            new.users[self] = old.users.pop(self) + new.users.get(self, 0)
            self.operands = tuple(new if operand is old else operand for operand in self.operands)

    def add_result(self, type: TensorType) -> Value:
        self.results.append(Value(type, self))
        return self.results[-1]

    def is_inside(self, other: Op) -> bool:
        op = self.block.op
        while op is not None and op is not other:
            op = op.parent.op if op.parent else None
        return op is other

    def walk(self) -> Iterator[Op]:
        """This op, then all that are nested in it."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def detach(self) -> None:
        block = self.block
        if self.previous:
            self.previous.next = self.next
        else:
            block.first = self.next
        if self.next:
            self.next.previous = self.previous
        else:
            block.last = self.previous
        self.parent = self.previous = self.next = None

    def erase(self) -> None:
        assert not any(result.users for result in self.results), f"{self.name} is still used"
        self.detach()
        self.set_operands(())
        for block in self.blocks:
            block.discard()

    def replace(self, values: Sequence[Value]) -> None:
        for result, value in zip(self.results, values, strict=True):
            result.replace_uses(value)
        self.erase()

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"


class Block:
    """A doubly linked list of ops. It may be edited while it is iterated over: ops taken out are skipped."""

    __slots__ = ("arguments", "first", "last", "region")

    def __init__(self, argument_types: Iterable[TensorType] = ()) -> None:
        self.arguments = [Value(type, self) for type in argument_types]
        self.first: Op | None = None
        self.last: Op | None = None
        self.region: Region | None = None

    @property
    def op(self) -> Op | None:
        """The op that holds this block; None for a function's."""
        return self.region.op if self.region else None

    @property
    def terminator(self) -> Op:
        assert self.last is not None
        return self.last

    @property
    def yielded(self) -> tuple[Value, ...]:
        return self.terminator.operands

    def add_argument(self, type: TensorType) -> Value:
        self.arguments.append(Value(type, self))
        return self.arguments[-1]

    def insert(self, op: Op, before: Op | None = None) -> Op:
        """Put `op` before `before`, or at the end, moving it from wherever it was."""
        if op.parent:
            op.detach()
        op.parent, op.next, op.previous = self, before, before.previous if before else self.last
        if op.previous:
            op.previous.next = op
        else:
            self.first = op
        if before:
            before.previous = op
        else:
            self.last = op
        return op

    def discard(self) -> None:
        """Release every use of a value that this block's ops make. Call it before throwing the block away."""
        for op in self:
            op.set_operands(())
            op.parent = None
            for block in op.blocks:
                block.discard()
        self.first = self.last = None

    def ops(self) -> list[Op]:
        ops, op = [], self.first
        while op:
            ops.append(op)
            op = op.next
        return ops

    def __iter__(self) -> Iterator[Op]:
        return (op for op in self.ops() if op.parent is self)

    def __reversed__(self) -> Iterator[Op]:
        return (op for op in reversed(self.ops()) if op.parent is self)

    def walk(self) -> Iterator[Op]:
        """Every op in and under this block, each before those nested in it."""
        for op in self:
            yield op
            if op.regions:
                for block in op.blocks:
                    yield from block.walk()

    def walk_inner_first(self) -> Iterator[Op]:
        for op in self:
            for block in op.blocks:
                yield from block.walk_inner_first()
            yield op


class Region:
    """One block, except in MLIR text with `cf` branches."""

    __slots__ = ("blocks", "op")

    def __init__(self, *blocks: Block) -> None:
        self.blocks: list[Block] = []
        self.op: Op | None = None
        for block in blocks:
            self.add(block)

    @property
    def block(self) -> Block:
        return self.blocks[0]

    def add(self, block: Block) -> Block:
        block.region = self
        self.blocks.append(block)
        return block
