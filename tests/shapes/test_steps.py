from functools import cache

import numpy as np
import pytest

from farm.records.shape_request import ShapeRequest
from farm.records.signature import TensorSpec
from farm.shapes.costs import Costs
from farm.shapes.planner import read_demand
from farm.shapes.steps import choose_steps
from tests.support.padding import natural_lengths, traffic_of

INPUTS = [TensorSpec(name="ids", dtype="int64", shape=("batch", "seq"))]
SMALL_MODEL, HUGE_MODEL = Costs(48, 2e7), Costs(48, 2e11)


def steps(shapes, dimensions, most, costs=SMALL_MODEL):
    demand = read_demand(INPUTS, ShapeRequest(observations=traffic_of(shapes, ["ids"])), frozenset(), None)
    return choose_steps(demand.space, demand.traffic, dimensions, most, costs)


def least_total(lengths, most):
    sizes = sorted(set(lengths))
    up_to = [0, *(int((lengths <= size).sum()) for size in sizes)]

    @cache
    def best(top, left):
        if not (top and left):
            return np.inf if top else 0
        return min(best(n, left - 1) + sizes[top - 1] * (up_to[top] - up_to[n]) for n in range(top))

    return best(len(sizes), most)


@pytest.mark.parametrize(("seed", "most"), [(0, 8), (1, 8), (2, 7), (3, 3)])
def test_the_sizes_cost_the_least_and_eight_waste_little(seed, most):
    lengths = natural_lengths(5000, seed)
    sizes = np.array([size for _, size in steps([(1, n) for n in lengths], [[1]], most)])
    total = sizes[sizes.searchsorted(lengths)].sum()
    assert total <= 1.005 * least_total(lengths, most)
    assert most < 7 or total < 1.3 * lengths.sum()


def test_a_rare_giant_is_left_to_the_range_where_padding_to_it_would_cost_more():
    shapes = [(1, n) for n in range(100, 200)] * 3 + [(1, 4000)]
    [(_, size)] = steps(shapes, [[1]], 1, HUGE_MODEL)
    assert (150 < size < 200, steps(shapes, [[1]], 1, Costs(48, 2e4))) == (True, [(1, 4000)])


def test_sizes_that_are_not_padded_keep_requests_apart():
    shapes = [(batch, length) for batch in range(1, 9) for length in (10, 20)]
    assert steps(shapes, [[0]], 2) == [(8, 10), (8, 20)]


def test_no_profile_is_spent_on_nothing():
    assert steps([(1, 16), (1, 64)] * 10, [[0], [1]], 8) == [(1, 16), (1, 64)]
