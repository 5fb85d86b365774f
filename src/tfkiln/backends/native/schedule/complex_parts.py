"""Computes with the parts of complex numbers wherever their arithmetic is simple, so that a nest can use vectors."""

from dataclasses import replace

from tfkiln.backends.native.schedule.nests import Access, Nest, NestBuilder, Node, Position
from tfkiln.core.elementwise import real_dtype
from tfkiln.ir.dtypes import C64, U64


def with_real_arithmetic(nest: Nest) -> Nest:
    if not any(node.dtype.is_complex for node in nest.nodes):
        return nest
    if nest.only_moves and all(node.dtype == C64 for node in nest.nodes):
        return replace(nest, nodes=tuple(replace(node, dtype=U64) for node in nest.nodes))
    body = NestBuilder()
    parts: dict[int, tuple[int, ...]] = {}

    def place(_: int, node: Node) -> int:
        known = [parts[operand] for operand in node.operands if operand in parts]
        if known and node.kind in ("real", "imag"):
            real, imaginary = known[0]
            return real if node.kind == "real" else imaginary
        if known and node.kind == "abs":
            return body.add(Node("hypot", node.dtype, known[0]))
        number = body.add(node)
        if node.dtype.is_complex and (found := _parts_of(body, node, known)):
            parts[number] = found
        return number

    body.take(nest, place)
    whole_stores, body.stores = body.stores, []
    for store in whole_stores:
        if store.node in parts and not store.scatter:
            value, position = store.access
            for node, part in zip(parts[store.node], _part_positions(position), strict=True):
                body.stores.append(replace(store, access=Access(value, part), node=node))
        else:
            body.stores.append(store)
    return body.finish(nest).pruned()


def _part_positions(position: Position) -> list[Position]:
    """Counted in reals."""
    strides, rows = (tuple(2 * step for step in steps) for steps in (position.strides, position.rows))
    return [Position(2 * position.offset + part, strides, rows) for part in (0, 1)]


def _parts_of(body: NestBuilder, node: Node, operands: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    dtype = real_dtype(node.dtype)

    def apply(kind: str, *numbers: int) -> int:
        return body.add(Node(kind, dtype, numbers))

    if node.kind == "complex":
        return node.operands
    if node.kind == "load":
        return tuple(body.add(replace(node, dtype=dtype, position=at)) for at in _part_positions(node.access.position))
    if node.kind == "literal":
        middle = len(node.detail) // 2
        return tuple(
            body.add(Node("literal", dtype, detail=part)) for part in (node.detail[:middle], node.detail[middle:])
        )
    if len(operands) < len(node.operands):
        return None
    if node.kind in ("neg", "add", "sub"):
        return tuple(apply(node.kind, *same_parts) for same_parts in zip(*operands, strict=True))
    if node.kind == "mul":
        (a, b), (c, d) = operands
        return apply("sub", apply("mul", a, c), apply("mul", b, d)), apply(
            "add", apply("mul", a, d), apply("mul", b, c)
        )
    return None
