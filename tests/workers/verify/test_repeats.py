import math

import ml_dtypes
import numpy as np
import pytest

from farm.workers.verify.repeats import distance


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], 0),
        ([1.0, np.nan, 5.0], [1.5, np.nan, 3.0], 2),
        ([1.0, 2.0], [1.0, np.nan], math.inf),
        ([np.nan, 2.0], [1.0, 2.0], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([True, False], [True, True], 1),
        ([2**62], [2**62 + 1], math.inf),
        (np.uint8([3]), np.uint8([5]), 2),
        (np.array([1], ml_dtypes.bfloat16), np.array([4], ml_dtypes.bfloat16), 3),
        (1.0, 3.0, 2),
        ([], [], 0),
    ],
)
def test_distance(first, second, expected):
    assert distance(np.asarray(first), np.asarray(second)) == expected
