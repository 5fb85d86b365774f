"""A host op stays as it is, with the types that its shape rule gives, unless its results can be computed now."""

from collections.abc import Sequence
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import OPEN, Dim, Op, Shape, TensorType
from tfkiln.ir.dims import symbol_name
from tfkiln.tf.host_ops.registry import HostOp, ShapeVector, all_host_ops
from tfkiln.tf.lowering import keep, lowers


@lowers(*(kind for kind, host_op in all_host_ops().items() if host_op.shapes))
def for_the_host(b: Builder, *inputs: Any, op: Op) -> Sequence[Tensor]:
    operands = _tensors(op, [item for group in inputs for item in (group if isinstance(group, list) else [group])])
    host_op = all_host_ops()[op.kind]
    if folded := _fold(b, host_op, op, operands):
        return folded
    shapes = host_op.result_shapes(op, operands)
    symbols: dict[Dim, Dim] = {}

    def named(shape: Shape | ShapeVector | None) -> Shape | None:
        if isinstance(shape, ShapeVector):
            return (len(shape.sizes),)
        for dim in shape or ():
            if dim != OPEN and dim not in symbols and (symbol_name(dim) or "").startswith("?"):
                symbols[dim] = b.function.fresh_symbol()
        return shape and tuple(symbols.get(dim, dim) for dim in shape)

    types = [TensorType(result.type.dtype, named(shape)) for result, shape in zip(op.results, shapes, strict=True)]
    results = keep(b, op, operands, types)
    if results and (kept := results[0].value.op):
        kept.binds += tuple(map(str, symbols.values()))
    return list(map(_with_known_sizes, results, shapes))


def _tensors(op: Op, operands: Sequence[Lowered]) -> list[Tensor]:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if len(tensors) < len(operands):
        raise UnsupportedError(f"{op.kind} cannot take a list or an optional.", "Stack it into a tensor first.")
    return tensors


def _fold(b: Builder, host_op: HostOp, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    arrays = [array for operand in operands if (array := operand.constant) is not None]
    is_opaque = any(value.type.dtype.kind == "opaque" for value in (*op.operands, *op.results))
    if len(arrays) < len(operands) or is_opaque or host_op.needs_host or not op.spec.pure:
        return []
    return [b.constant(result) for result in host_op.kernel(op, None)(*arrays)]


def _with_known_sizes(result: Tensor, shape: Any) -> Tensor:
    if not isinstance(shape, ShapeVector):
        return result
    b, sizes = result.builder, enumerate(shape.sizes)
    return core.concat(
        [result[i : i + 1] if size == OPEN else b.from_dims([size], result.dtype) for i, size in sizes], 0
    )
