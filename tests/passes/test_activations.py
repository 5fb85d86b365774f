"""Each spelling of an activation becomes one composite, which keeps its values at the edges of floating point."""

import numpy as np
import pytest
from support.core_programs import traced

from tfkiln import core
from tfkiln.backends.reference.interpreter import Interpreter
from tfkiln.core import maximum, minimum, select
from tfkiln.ir import Module
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.text import parse_module, print_module
from tfkiln.ir.verifier import verify_function
from tfkiln.passes.legalise import legalise
from tfkiln.passes.optimise import OPTIMISATIONS

EDGES = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, -3, 3, 6, -0.7, 0.7, -40, 40])[:, None].repeat(
    3, 1
)
SLOPES, POSITIVE_SLOPES = np.float32([0.25, 0, -2]), np.float32([0.25, 0, 2])


def relu6(x):
    return minimum(maximum(x, 0), 6)


def shared_gate(x):
    gate = core.logistic(x)
    return [x * gate, gate]


SPELLINGS = {
    "relu": (lambda x: maximum(x, 0), "clamp"),
    "relu6": (relu6, "clamp"),
    "clip by value": (lambda x: maximum(minimum(x, 1), -1), "clamp"),
    "limits that cross": (lambda x: maximum(minimum(x, -1), 1), "clamp clamp"),
    "a limit of NaN": (lambda x: maximum(x, np.nan), "max"),
    "a limit for each channel": (lambda x: maximum(x, SLOPES), "max"),
    "a limit that raises the rank": (lambda x: maximum(x, np.ones((1, 1, 1), np.float32)), "max"),
    "leaky relu": (lambda x: select(x > 0, x, 0.2 * x), "leaky_relu"),
    "leaky relu with a negative slope": (lambda x: select(x <= 0, x * -0.5, x), "leaky_relu"),
    "leaky relu from below": (lambda x: select(x < 0, x * 0.2, x), "leaky_relu"),
    "leaky relu as a maximum": (lambda x: maximum(0.2 * x, x), "leaky_relu"),
    "a maximum with a steep slope": (lambda x: maximum(2 * x, x), "mul max"),
    "a negative slope from below": (lambda x: select(x < 0, x * -0.5, x), "prelu"),
    "elu": (lambda x: select(x < 0, core.expm1(x), x), "elu"),
    "elu from above": (lambda x: select(x > 0, x, core.expm1(x)), "elu"),
    "prelu": (lambda x: select(x >= 0, x, x * SLOPES), "prelu"),
    "prelu from above": (lambda x: select(x > 0, x, x * POSITIVE_SLOPES), "prelu"),
    "a slope that would flip a zero": (lambda x: select(x > 0, x, x * SLOPES), "less mul select"),
    "Keras's prelu": (lambda x: maximum(x, 0) + -SLOPES * maximum(-x, 0), "prelu"),
    "prelu as a difference": (lambda x: maximum(x, 0) - SLOPES * maximum(-x, 0), "prelu"),
    "prelu with a minimum": (lambda x: maximum(x, 0) + SLOPES * minimum(x, 0), "prelu"),
    "swish": (lambda x: core.logistic(x) * x, "swish"),
    "a gate that is used again": (shared_gate, "logistic mul"),
    "hard swish": (lambda x: x * (relu6(x + 3) * (1 / 6)), "hard_swish"),
    "hard swish divided last": (lambda x: x * relu6(3 + x) / 6, "hard_swish"),
    "hard swish that is rounded": (lambda x: core.floor(x * relu6(x + 3) / 6), "add clamp mul div floor"),
    "nearly hard swish": (lambda x: x * relu6(x + 3) / 5, "add clamp mul div"),
}


def optimised(function):
    function = clone_function(function)
    for optimise in OPTIMISATIONS:
        optimise(function)
    verify_function(function)
    return function


def kinds(function):
    return " ".join(op.kind for op in function.walk() if op.kind not in ("constant", "return"))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_keeps_its_values(name):
    program, left = SPELLINGS[name]
    spelt = traced(lambda b, x: program(x), EDGES, open_axes=False)
    recognised = optimised(spelt)
    assert kinds(recognised) == left
    expanded = clone_function(recognised)
    legalise(expanded, lambda op: False)
    want = Interpreter(spelt)(EDGES)[0]
    for function in (recognised, expanded):
        got = Interpreter(function)(EDGES)[0]
        np.testing.assert_allclose(got, want, rtol=2e-7 if left == "hard_swish" else 0, atol=1e-44, strict=True)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_limits_and_slopes_survive_as_text():
    x = EDGES.astype(np.float64)
    function = traced(lambda b, x: [core.relu(x), core.clamp(x, -np.inf, 0.1), core.leaky_relu(x, 1 / 3)], x)
    (read,) = parse_module(print_module(Module({function.name: function}))).functions.values()
    assert [op.attrs for op in read.walk()] == [op.attrs for op in function.walk()]
