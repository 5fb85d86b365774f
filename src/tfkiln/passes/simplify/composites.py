"""Finds GELU and layer normalisation, however they are spelt.

Libraries group the same arithmetic in many ways, so there is no pattern for each. An expression is multiplied out into
a polynomial over a few chosen values, and that is compared.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tfkiln import core
from tfkiln.analysis.regrouping import last_bit_shows
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op, Value
from tfkiln.ir.dtypes import F32
from tfkiln.passes.simplify.layout_rules import reshaped
from tfkiln.rewrite.patterns import constant, node, one_of, var
from tfkiln.rewrite.rules import Rules

Polynomial: TypeAlias = dict[str, Any]
"""From a sorted word of one-letter names, such as "xxy", to a number or an array."""

rules = Rules()

_ARITHMETIC = ("core.add", "core.sub", "core.mul", "core.div", "core.neg")
_DEPTH = 6
_CUBIC = {"x": math.sqrt(2 / math.pi), "xxx": 0.044715 * math.sqrt(2 / math.pi)}
# For each gate g: its argument, and GELU, in terms of x and g.
_GELU_FORMS = {
    "erf": ({"x": math.sqrt(0.5)}, {"x": 0.5, "gx": 0.5}),
    "erfc": ({"x": -math.sqrt(0.5)}, {"gx": 0.5}),
    "tanh": (_CUBIC, {"x": 0.5, "gx": 0.5}),
}


def _multiplied_out(value: Value, names: Mapping[Value, str], depth: int = _DEPTH) -> Polynomial | None:
    if value in names:
        return {names[value]: 1.0}
    if value.constant is not None:
        return {"": value.constant}
    op = value.producer(*_ARITHMETIC)
    if op is None or depth == 0:
        return None
    parts = [part for operand in op.operands if (part := _multiplied_out(operand, names, depth - 1))]
    if len(parts) < len(op.operands) or (op.kind == "div" and (list(parts[1]) != [""] or not np.all(parts[1][""]))):
        return None
    left, right = ({}, *parts) if op.kind == "neg" else parts
    if op.kind in ("mul", "div"):
        right = right if op.kind == "mul" else {"": 1 / right[""]}
        terms = [("".join(sorted(u + v)), a * b) for u, a in left.items() for v, b in right.items()]
    else:
        terms = [*left.items(), *((word, c if op.kind == "add" else -c) for word, c in right.items())]
    total: Polynomial = {}
    for word, coefficient in terms:
        total[word] = total.get(word, 0) + coefficient
    return total


def _equals(value: Value, names: Mapping[Value, str], wanted: Mapping[str, float]) -> bool:
    found = _multiplied_out(value, names)
    if found is None or found.keys() != wanted.keys():
        return False
    return all(np.size(found[word]) == 1 and np.allclose(found[word], c, 1e-6, 0) for word, c in wanted.items())


def _ingredients(value: Value, depth: int = _DEPTH) -> Iterator[Value]:
    """`value`, and the values that it is computed from by arithmetic alone."""
    yield value
    if depth and (op := value.producer(*_ARITHMETIC)):
        for operand in op.operands:
            yield from _ingredients(operand, depth - 1)


@rules.on("mul", "div")
def fuse_gelu(b: Builder, op: Op) -> Tensor | None:
    """0.5 * x * (1 + erf(x / sqrt(2))) -> gelu(x)"""
    if op.result.type.dtype != F32:
        return None
    for value in _ingredients(op.result, 4):
        if gate := value.producer("core.erf", "core.erfc", "core.tanh"):
            argument, whole = _GELU_FORMS[gate.kind]
            for x in _ingredients(gate.operands[0]):
                names = {x: "x", value: "g"}
                if (
                    x.type == op.result.type
                    and _equals(gate.operands[0], names, argument)
                    and _equals(op.result, names, whole)
                    and not last_bit_shows(op.result)
                ):
                    return core.gelu(b.wrap(x), approximate=gate.kind == "tanh")
    return None


_MEAN = node("reshape", node("mean", var("x"), axes=var("axes")))
_CORRECTION = var("variance") - var("mean") * var("mean")
_CORRECTED = one_of(node("max", _CORRECTION, 0), node("clamp", _CORRECTION, low=0, high=math.inf))
_DIFFERENCE = var("x") - var("mean")
_INVERSE_DEVIATION = node("rsqrt", var("variance") + constant("epsilon"))


def _averaged(value: Value) -> Value | None:
    """x, if `value` is the mean of x's last axis with that axis kept."""
    if (mean := _MEAN.match(value)) is None:
        return None
    x: Value = mean["x"]
    return x if mean["axes"] == (len(x.type.shape) - 1,) and value.type.shape == (*x.type.shape[:-1], 1) else None


def _is_centred(value: Value | None) -> bool:
    difference = _DIFFERENCE.match(value) if value else None
    return difference is not None and _averaged(difference["mean"]) is difference["x"]


def _uncorrected(variance: Value) -> Value:
    """mean(c * c), if `variance` is max(mean(c * c) - mean(c) ** 2, 0) and c is centred, so that mean(c) is 0."""
    corrected = _CORRECTED.match(variance)
    return corrected["variance"] if corrected and _is_centred(_averaged(corrected["mean"])) else variance


def _moments(inverse: Value) -> tuple[Value, Value, float] | None:
    """x, its mean and epsilon, if `inverse` is rsqrt(variance(x) + epsilon)."""
    match = _INVERSE_DEVIATION.match(inverse)
    if match is None or (epsilon := match["epsilon"].constant).size != 1:
        return None
    if (squares := _averaged(_uncorrected(match["variance"]))) is None:
        return None
    for mean in _ingredients(squares, 2):
        x = _averaged(mean)
        if x and _equals(squares, {x: "x", mean: "m"}, {"xx": 1, "mx": -2, "mm": 1}):
            return x, mean, epsilon.item()
    return None


@rules.on("add", "sub", "mul")
def fuse_normalize(b: Builder, op: Op) -> Tensor | None:
    """(x - mean) * rsqrt(variance + epsilon) * scale + offset -> normalize(x) * scale + offset"""
    if op.result.type.dtype != F32:
        return None
    for inverse in _ingredients(op.result, 4):
        if moments := _moments(inverse):
            x, mean, epsilon = moments
            found = _multiplied_out(op.result, {x: "x", mean: "m", inverse: "r"})
            if not found or found.keys() - {""} != {"rx", "mr"} or x.type != op.result.type:
                return None
            if not np.array_equal(found["rx"], -found["mr"]) or last_bit_shows(op.result):
                return None
            return reshaped(core.normalize(b.wrap(x), epsilon) * found["rx"] + found.get("", 0), x.type.shape)
    return None
