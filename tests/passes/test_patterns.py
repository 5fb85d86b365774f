"""What a pattern matches, and what it captures."""

import numpy as np
from support.core_programs import traced

from tfkiln import core
from tfkiln.rewrite.patterns import constant, node, number, one_of, var
from tfkiln.rewrite.rules import Rules

X = np.ones((2, 3), np.float32)
x, y = var("x"), var("y")


def result_of(program):
    return traced(program, X, X, open_axes=False).results[0]


def test_only_a_commutative_op_matches_in_either_order():
    assert (x * number("scale")).match(result_of(lambda b, u, v: 2.5 * u))["scale"] == 2.5
    assert (x - number("offset")).match(result_of(lambda b, u, v: 2.5 - u)) is None


def test_a_name_captures_one_thing():
    swish = x * node("logistic", x)
    assert swish.match(result_of(lambda b, u, v: core.logistic(u) * u))
    assert swish.match(result_of(lambda b, u, v: core.logistic(v) * u)) is None


def test_a_choice_deep_in_the_pattern_is_taken_back_when_a_later_operand_disagrees():
    value = result_of(lambda b, u, v: (u + v) / v)
    assert ((x + y) / x).match(value)["x"] is value.op.operands[1]


def test_a_number_is_compared_as_the_constant_holds_it():
    assert (x * (1 / 6)).match(result_of(lambda b, u, v: u * (1 / 6)))
    assert (x * (1 / 6)).match(result_of(lambda b, u, v: u * 0.1666)) is None
    uneven = result_of(lambda b, u, v: u * np.float32([1, 2, 1]))
    assert (x * number("scale")).match(uneven) is None
    assert (x * constant("scale")).match(uneven)


def test_attributes_are_compared_or_captured():
    value = result_of(lambda b, u, v: core.clamp(u, 0, 6))
    assert node("clamp", x, low=0, high=var("high")).match(value)["high"] == 6
    assert node("clamp", x, low=1).match(value) is None


def test_alternatives_and_named_parts():
    value = result_of(lambda b, u, v: -core.exp(u))
    match = (-one_of(node("log"), node("exp")).named("inner")).match(value)
    assert match["inner"] is value.op.operands[0]
    assert [op.kind for op in match.ops] == ["neg", "exp"]


def test_an_exclusive_rule_leaves_what_is_shared():
    rules = Rules()
    rules.match(node("log", node("exp", x)), exclusive=True)(lambda b, op, x: x)
    assert rules.apply(traced(lambda b, u: core.log(core.exp(u)), X))
    assert not rules.apply(traced(lambda b, u: [core.log(core.exp(u)), core.exp(u)], X))
