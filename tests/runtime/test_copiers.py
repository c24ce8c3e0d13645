import pytest

from farm.runtime.copiers import CopierCount


def counts_used(chooser, pace, calls=40):
    used = []
    for call in range(calls):
        used.append(chooser.count)
        chooser.record(pace(chooser.count) * (50 if call == 1 else 1))  # a thread's start is slow
    return used


@pytest.mark.parametrize(
    ("pace", "best"),
    [
        (lambda count: 1 / count, 16),
        (lambda count: 1 / count + count / 64, 8),
        (lambda count: 1 / min(count, 4) - count / 1000, 4),
        (lambda count: count, 1),
    ],
)
def test_the_fewest_threads_that_are_about_the_fastest_stay(pace, best):
    assert set(counts_used(CopierCount(10_000_000, 16), pace)[15:]) == {best}


@pytest.mark.parametrize(
    ("size", "cores", "counts"), [(10**7, 3, {1, 2, 3}), (10**7, 1, {1}), (10**6, 16, {1, 2}), (10, 16, {1})]
)
def test_the_cores_and_the_size_limit_the_threads(size, cores, counts):
    assert set(counts_used(CopierCount(size, cores), lambda count: 1 / count)) == counts
