"""Loops and branches, built by tracing Python functions. Where two paths give different sizes, the op binds a symbol.

A loop's `binds` name the sizes that change as it runs. The same symbol appears in both regions' arguments and in the
results, and takes its value from whatever is passed there. A branch's symbols appear only in its results.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tfkiln.core.builder import Builder
from tfkiln.core.compound import Compound, Lowered, layouts_of, leaves_of, widen_all, with_leaves
from tfkiln.core.tensor import Operand, Tensor
from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.ir import Block, Dim, OpSpec, Role, TensorType
from tfkiln.ir.dtypes import I32
from tfkiln.ir.specs import register_spec

register_spec("core.while", OpSpec(pure=True, role=Role.LOOP))
register_spec("core.if", OpSpec(pure=True, role=Role.BRANCH))
register_spec("core.yield", OpSpec(pure=False, role=Role.TERMINATOR))

_MOST_WIDENINGS = 16


def while_loop(
    b: Builder, proceed: Callable[..., Tensor], step: Callable[..., Sequence[Lowered]], initial: Sequence[Lowered]
) -> list[Any]:
    """Run `step` on the loop-carried values for as long as `proceed` gives true, and give their final values.

    `step` is traced again until the types that it gives are those that it was given, so it must have no other effect.
    """
    values = list(initial)
    for _ in range(_MOST_WIDENINGS):
        loop = _Loop(b, values)
        try:
            body, results = loop.settle(step)
        except InvalidError as error:  # No iteration can succeed, which is an error only if one starts.
            b.check(~proceed(*initial), str(error))
            return list(initial)
        if layouts_of(results) == layouts_of(values):
            return loop.finish(proceed, body, results)
        values = widen_all(b, values, results, {*loop.binds, *_bound_in(body)})
        body.discard()
    raise UnsupportedError("this loop nests its lists deeper in each iteration.", "Keep the elements in one flat list.")


def for_loop(
    b: Builder, count: Operand, step: Callable[..., Sequence[Lowered]], initial: Sequence[Lowered]
) -> list[Any]:
    """Run `step` `count` times.

    It takes the int32 index and then the loop-carried values, and gives their next values.
    """
    start = b.constant(0, I32)
    return while_loop(b, lambda i, *_: i < count, lambda i, *rest: [i + 1, *step(i, *rest)], [start, *initial])[1:]


class _Loop:
    """The types of the loop-carried values as far as they are known. They only ever become more general."""

    def __init__(self, b: Builder, initial: list[Lowered]) -> None:
        self.b = b
        self.initial = initial
        self.leaves = leaves_of(initial)
        self.binds: list[str] = []
        # The length of a list is taken to be fixed until it is seen to change, so that it stays a known size.
        inner = {leaf for value in initial if isinstance(value, Compound) for leaf in value.leaves()}
        self.types = {
            index: leaf.type
            for index, leaf in enumerate(self.leaves)
            if not (leaf in inner and leaf.dtype.is_integer and leaf.type.dims == ())
        }

    def settle(self, step: Callable[..., Sequence[Lowered]]) -> tuple[Block, list[Lowered]]:
        """Trace the body until its types reach a fixed point, or until a list needs another layout."""
        while True:
            body = Block(self.types.values())
            try:
                with self.b.inside(body) as arguments:
                    before = self._assemble(arguments)
                    results = widen_all(self.b, step(*before), before, set())
            except Exception:
                body.discard()
                raise
            if layouts_of(results) != layouts_of(before) or not self._generalise(leaves_of(results)):
                return body, results
            body.discard()

    def finish(self, proceed: Callable[..., Tensor], body: Block, results: list[Lowered]) -> list[Lowered]:
        b, condition = self.b, Block(self.types.values())
        with b.inside(body):
            b.insert("core.yield", self._carried(leaves_of(results)))
        with b.inside(condition) as arguments:
            b.insert("core.yield", [proceed(*self._assemble(arguments))])
        operands, binds = self._carried(self.leaves), tuple(self.binds)
        return self._assemble(b.insert("core.while", operands, self.types.values(), None, [condition, body], binds))

    def _carried(self, leaves: list[Tensor]) -> list[Tensor]:
        return [leaves[index] for index in self.types]

    def _assemble(self, carried: list[Tensor]) -> list[Lowered]:
        given = dict(zip(self.types, carried, strict=True))
        return with_leaves(self.initial, [given.get(index, leaf) for index, leaf in enumerate(self.leaves)])

    def _generalise(self, results: list[Tensor]) -> bool:
        """Widen the types so that they cover `results`, and say whether that changed anything."""
        join = _Join(self.b, reusable=self.binds)
        types = {
            index: join(self.types.get(index, leaf.type), result.type)
            for index, (leaf, result) in enumerate(zip(self.leaves, results, strict=True))
            if index in self.types or result.value is not leaf.value
        }
        changed, self.types, self.binds = types != self.types, types, join.binds
        return changed


def branch(
    condition: Tensor, then: Callable[[], Sequence[Lowered]], otherwise: Callable[[], Sequence[Lowered]]
) -> list[Any]:
    b = condition.builder
    if condition.constant is not None:
        return list(then() if condition.constant else otherwise())
    blocks, arms = [Block(), Block()], []
    for block, trace, opposite, taken in zip(blocks, (then, otherwise), (otherwise, then), (True, False), strict=True):
        try:
            with b.inside(block):
                arms.append(list(trace()))
        except Exception as error:
            for traced in blocks:
                traced.discard()
            if not isinstance(error, InvalidError):
                raise
            b.check(~condition if taken else condition, str(error))  # This arm always fails, if it is taken.
            return list(opposite())
    for side in (0, 1, 0):
        with b.inside(blocks[side]):
            arms[side] = widen_all(b, arms[side], arms[1 - side], _bound_in(blocks[1 - side]))
    assert layouts_of(arms[0]) == layouts_of(arms[1])
    first, second = map(leaves_of, arms)
    differing = [index for index, leaf in enumerate(first) if leaf.value is not second[index].value]
    for block, leaves in zip(blocks, (first, second), strict=True):
        with b.inside(block):
            b.insert("core.yield", [leaves[index] for index in differing])
    join = _Join(b)
    types = [join(first[index].type, second[index].type) for index in differing]
    joined = b.insert("core.if", [condition], types, None, blocks, tuple(join.binds))
    results = dict(zip(differing, joined, strict=True))
    return with_leaves(arms[0], [results.get(index, leaf) for index, leaf in enumerate(first)])


class _Join:
    """Finds types that cover two others. Sizes that differ in the same way share a symbol."""

    def __init__(self, b: Builder, reusable: Sequence[str] = ()) -> None:
        self.b = b
        self.reusable = reusable
        self.symbols: dict[Hashable, Dim] = {}

    @property
    def binds(self) -> list[str]:
        return [str(dim) for dim in self.symbols.values()]

    def __call__(self, ours: TensorType, theirs: TensorType) -> TensorType:
        if ours.dtype != theirs.dtype:
            raise InvalidError(f"a value is {ours.dtype} on one path and {theirs.dtype} on another")
        if ours.dims is None or theirs.dims is None or len(ours.dims) != len(theirs.dims):
            return TensorType(ours.dtype)
        return TensorType(ours.dtype, tuple(map(self._dim, ours.dims, theirs.dims)))

    def _dim(self, ours: Dim, theirs: Dim) -> Dim:
        varies = str(ours) in self.reusable
        if ours == theirs and not varies:
            return ours
        if (ours, theirs) not in self.symbols:
            free = varies and ours not in self.symbols.values()
            self.symbols[ours, theirs] = ours if free else self.b.function.fresh_symbol()
        return self.symbols[ours, theirs]


def _bound_in(block: Block) -> set[str]:
    return {name for op in block.walk() for name in op.binds}
