import numpy as np

from tfkiln.ir.attributes import attribute_key


def test_a_large_array_is_not_taken_for_one_that_came_before_it_at_the_same_address():
    keys = {attribute_key(np.full(1000, number, np.float32)) for number in range(8)}
    assert len(keys) == 8


def test_views_of_the_same_elements_have_one_key():
    weights = np.zeros((40, 40), np.float32)
    assert attribute_key(weights[:]) == attribute_key(weights) != attribute_key(weights.T)
