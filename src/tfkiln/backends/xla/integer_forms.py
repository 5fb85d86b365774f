"""Quantised layers in a file: narrow weights stay narrow, and int8 layers become integer dots and convolutions."""

from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.definitions import DEFINITIONS, define
from tfkiln.ir import Function, Op, TensorType
from tfkiln.ir.dtypes import F32, I8, I32
from tfkiln.passes.legalise import legalise
from tfkiln.passes.quantize.units import integer_unit
from tfkiln.rewrite.rules import Rules

_layers, _weights = Rules(), Rules()


def _define_integer(kind: str) -> None:
    def infer(*types: TensorType, **attrs: Any) -> TensorType:
        inferred = DEFINITIONS[f"core.{kind}"].infer(*types, **attrs)
        assert isinstance(inferred, TensorType)
        return TensorType(I32, inferred.shape)

    define(f"integer_{kind}", infer)


_define_integer("matmul")
_define_integer("conv")


def use_integer_forms(function: Function) -> None:
    _layers.apply(function)
    _weights.apply(function)
    legalise(function, lambda op: op.kind != "widen_weights")


@_layers.on("matmul", "conv")
def multiply_integers(b: Builder, op: Op) -> Tensor | None:
    """The input's zero point comes out as one constant for each channel."""
    unit = integer_unit(op)
    if unit is None or unit.weights is None or not unit.weights.is_symmetric or unit.grids[0].dtype != I8:
        return None
    q, attrs = b.wrap(unit.operands[0]), op.attrs
    if op.kind == "conv":
        q = core.pad(q, [(0, 0), *attrs["padding"], (0, 0)], unit.grids[0].zero_point)
        attrs = attrs | {"padding": ((0, 0),) * len(attrs["padding"])}
    sums = b.emit(f"integer_{op.kind}", q, b.constant(unit.weights.values), **attrs)
    return (sums - unit.zero_point_sums()).astype(F32) * unit.product_scales


@_weights.on("widen_weights")
def hide_from_folding(b: Builder, op: Op) -> Tensor | None:
    values, *scales = b.operands(op)
    return None if values.constant is None else b.emit(op.kind, b.emit("barrier", values), *scales, **op.attrs)
