"""The native vocabulary, and what each of its ops does with memory."""

from tfkiln.ir import Op, OpSpec, Role, Value
from tfkiln.ir.dims import product
from tfkiln.ir.specs import register_spec


def _define(kind: str) -> str:
    register_spec(f"native.{kind}", OpSpec(pure=True))
    return f"native.{kind}"


EMPTY = _define("empty")
"""Memory whose every element will be written."""
WRITE = _define("write")
"""write(x, update) {starts, room}: `x` with a window replaced, unless `room` is negative."""
WINDOWS = _define("windows")
"""windows(x) {strides, dilations}: (batch, *spatial, channels) as (batch, *positions, *window, channels)."""
FITTED = _define("fitted")
"""fitted(x) {axis, size}: `x` itself if it is at least `size` long on `axis`, or else zeros that are."""
ORDER = _define("order")
"""order(x) {descending}: the positions of the first in order along the last axis, and the scratch for finding them."""
FOURIER = _define("fourier")
"""fourier(x, roots) {kind, scratch_floats}: one of the transforms of `support/fourier.h`, along the last axis."""
DOT = _define("dot")
"""dot(x, y) {space, axes}: `x` times `y`, both broadcast to `space`, summed over `axes` with no rounding between."""
QUICK_EXP = _define("quick_exp")
"""quick_exp(x): e^x for a float32 that is not positive. Results below 2^-126 may be 0."""
NEST = _define("nest")
"""A `chain` of loop nests. Its first operands are updated in place, and become the results that `updated` lists."""
VIEW = _define("view")
"""view(x) {offset}: a run of the elements of `x`, where they lie."""
COPY = _define("copy")
"""copy(x): the same elements, in a buffer that nothing else sees."""
SIDE_BY_SIDE = _define("side_by_side")
"""Regions that do not depend on one another. Its results are what they yield, one region after another."""

IN_PLACE = "in_place"
"""The attribute of a kernel call whose result is its first operand, updated."""


def is_scalar(value: Value) -> bool:
    """Whether it lives in a C variable and not in a buffer."""
    return product(value.type.shape) == 1 and not value.producer(COPY)


def viewed(value: Value) -> Value | None:
    """The value whose memory this one may be looking at."""
    op = value.op
    return op.operands[0] if op and (op.name in (VIEW, FITTED) or "unless_dense" in op.attrs) else None


def views_down(value: Value) -> list[Value]:
    """`value`, what it views, and so on. The last has memory of its own."""
    chain = [value]
    while under := viewed(chain[-1]):
        chain.append(under)
    return chain


def aliased_results(op: Op) -> list[Value]:
    """For each of the first operands of `op`, the value that carries on in its memory."""
    if op.name == NEST:
        return list(op.attrs["updated"])
    if op.name == "core.grow" or IN_PLACE in op.attrs:
        return op.results
    if op.role is Role.LOOP:
        return op.blocks[1].arguments
    holder = op.block.op if op.role is Role.TERMINATOR else None
    if holder is None:
        return []
    if holder.role is Role.LOOP:
        return op.block.arguments if op.block is holder.blocks[1] else []
    if holder.role is Role.BRANCH:
        return holder.results
    first = sum(len(block.yielded) for block in holder.blocks[: holder.blocks.index(op.block)])
    return holder.results[first : first + len(op.operands)]
