"""The op `native.nest`, which holds a chain of loop nests in a function."""

from collections.abc import Iterator, Mapping, Sequence

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule.nests import Chain, Nest
from tfkiln.ir import Dim, Op, Symbolic, Value


def chain_of(op: Op) -> Chain:
    chain: Chain = op.attrs["chain"]
    return chain


def sole_nest(op: Op) -> Nest | None:
    """The nest of an op that has just one, and that is sure to run."""
    if op.name != vocabulary.NEST or "unless_dense" in op.attrs or len(chain_of(op).stages) > 1:
        return None
    return chain_of(op).stages[0]


def updates_of(ops: Sequence[Op]) -> dict[Value, Value]:
    """For each result that is made by updating an operand in place, that operand."""
    return {result: x for op in ops for x, result in zip(op.operands, op.attrs.get("updated", ()), strict=False)}


def insert_chain(chain: Chain, before: Op, updates: Mapping[Value, Value] | None = None) -> Op:
    """Its results are the very values that the chain stores, which it takes from any op that had them."""
    updates = updates or {}
    # Passes that look for the symbols that an op needs cannot see inside the chain.
    sizes = tuple(dict.fromkeys(size for nest in chain.stages for size in _sizes(nest) if isinstance(size, Symbolic)))
    attrs = {"chain": chain, "updated": tuple(updates), "sizes": sizes}
    op = Op(vocabulary.NEST, [*updates.values(), *chain.loaded], (), attrs, location=before.location)
    op.results = chain.stored
    for result in op.results:
        result.owner = op
    return before.block.insert(op, before)


def replace_with_chain(old: Sequence[Op], chain: Chain, updates: Mapping[Value, Value] | None = None) -> Op:
    """A new op in place of the last of `old`. By default it updates in place what they did."""
    new = insert_chain(chain, old[-1], updates or updates_of(old))
    _erase(old)
    return new


def replace_with(old: Sequence[Op], name: str, operands: Sequence[Value], **attrs: object) -> None:
    """The new op keeps their very results, since nests refer to those."""
    new = old[-1].block.insert(Op(name, operands, (), attrs, location=old[-1].location), old[-1])
    new.results = [result for op in old for result in op.results]
    for result in new.results:
        result.owner = new
    _erase(old)


def _erase(ops: Sequence[Op]) -> None:
    for op in ops:
        op.results = []
        op.erase()


def _sizes(nest: Nest) -> Iterator[Dim]:
    yield from nest.extents
    positions = [node.position for node in nest.nodes if node.position] + [s.access.position for s in nest.stores]
    for position in positions:
        yield from (position.offset, *position.strides, *position.rows)
    yield from (node.detail for node in nest.nodes if node.kind == "row")
    yield from (store.room for store in nest.stores)
