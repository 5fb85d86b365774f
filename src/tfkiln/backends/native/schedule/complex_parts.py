"""Computes with the parts of complex numbers where a nest stores only real ones, so that it can use vectors."""

from dataclasses import replace

from tfkiln.backends.native.schedule.nests import Nest, NestBuilder, Node, Position
from tfkiln.core.elementwise import real_dtype


def with_real_arithmetic(nest: Nest) -> Nest:
    if not any(node.dtype.is_complex for node in nest.nodes):
        return nest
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
    return body.finish(nest).pruned()


def _parts_of(body: NestBuilder, node: Node, operands: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    dtype = real_dtype(node.dtype)

    def apply(kind: str, *numbers: int) -> int:
        return body.add(Node(kind, dtype, numbers))

    if node.kind == "complex":
        return node.operands
    if node.kind == "load" and (at := node.position):
        strides, rows = (tuple(2 * step for step in steps) for steps in (at.strides, at.rows))
        positions = (Position(2 * at.offset + part, strides, rows) for part in (0, 1))
        return tuple(body.add(replace(node, dtype=dtype, position=position)) for position in positions)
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
