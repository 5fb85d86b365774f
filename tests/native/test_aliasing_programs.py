"""Fusion, updates in place and the sharing of memory never change a result."""

import numpy as np
import pytest
from support.aliasing_programs import random_program
from support.core_programs import same_as_reference
from support.core_semantics import normal


def arguments(shape, index):
    x, y = normal(2, *shape)
    return x, y, np.int32(index)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 300))])
def test_agrees_with_the_reference(seed):
    is_open = seed % 2 == 0
    shapes = [(1, 1), (5, 19), (1, 8), (3, 10)] if is_open else [(3, 10)] * 2
    also = [arguments(shape, index) for index, shape in enumerate(shapes)]
    program = random_program(seed)
    same_as_reference(program, *arguments((3, 10), 2), also=also, backend="native", open_axes=is_open, tolerance=1e-3)
