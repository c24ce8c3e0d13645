"""Which requests share a call. The model is NumPy's, so that each call's shape can be seen."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.errors import InputError
from farm.export.joining import Joiner
from farm.records.padding import Cut, Fill, PaddedDimension
from farm.records.profile import first_fit
from tests.support.engines import between

SEQ = PaddedDimension(sizes=(8, 16), inputs={"x": Fill(axes=(1,), value=1)}, outputs={"y": (Cut(axis=1),)})
BATCH = PaddedDimension(
    sizes=(1, 4), inputs={"x": Fill(axes=(0,))}, outputs={"y": (Cut(axis=0),), "product": (Cut(axis=0),)}
)
RANGE = {"x": between((1, 1), (6, 20))}


def exact(*shapes):
    return [{"x": between(shape)} for shape in shapes]


PLANS = {
    "range": ([RANGE], {}),
    "gaps": (exact((1, 8), (2, 8), (4, 8)), {}),
    "both": ([*exact((1, 8), (1, 16), (4, 8), (4, 16)), RANGE], {"batch": BATCH, "seq": SEQ}),
    "singles": ([*exact((1, 8), (1, 16)), RANGE], {"seq": SEQ}),
    "stairs": ([*exact((1, 8), (4, 16)), RANGE], {"batch": BATCH, "seq": SEQ}),
}


def serve(plan, shapes, bad=None):
    """The shapes of the calls that were made. Every answer is checked."""
    profiles, padding = PLANS[plan]
    calls = []

    def model(feed):
        x = feed["x"]
        calls.append(x.shape)
        if (x < 0).any() or first_fit(profiles, {"x": x.shape}, {}) is None:
            raise InputError("refused")
        return {"y": -x, "product": x.prod(1)}

    feeds = [{"x": np.random.default_rng(n).integers(1, 4, shape)} for n, shape in enumerate(shapes)]
    if bad is not None:
        feeds[bad]["x"] *= -1
    for number, (feed, result) in enumerate(
        zip(feeds, Joiner(profiles, padding).run(model, feeds), strict=True)
    ):
        if number == bad or first_fit(profiles, {"x": feed["x"].shape}, {}) is None:
            assert isinstance(result, InputError)
        else:
            np.testing.assert_array_equal(result["y"], -feed["x"], strict=True)
            np.testing.assert_array_equal(result["product"], feed["x"].prod(1), strict=True)
    return calls


@pytest.mark.parametrize(
    ("plan", "shapes", "calls"),
    [
        ("range", [(1, 5), (2, 7), (3, 5), (1, 7)], [(4, 5), (3, 7)]),
        ("range", [(4, 5), (3, 5), (2, 5)], [(6, 5), (3, 5)]),
        ("gaps", [(1, 8)] * 7, [(4, 8), (2, 8), (1, 8)]),
        ("both", [(1, 3), (1, 12), (2, 8), (1, 9), (1, 5)], [(4, 8), (2, 16)]),
        ("both", [(1, 3)] * 6, [(4, 8), (2, 8)]),  # and not 6 in the range
        ("both", [(1, 18), (1, 19), (1, 18)], [(2, 18), (1, 19)]),
        ("singles", [(1, 3), (1, 3)], [(1, 3), (1, 3)]),
        ("stairs", [(1, 3), (1, 12)], [(2, 16)]),
    ],
)
def test_requests_share_the_fewest_calls_that_keep_their_speed(plan, shapes, calls):
    assert serve(plan, shapes) == calls


def test_a_bad_request_fails_alone():
    assert serve("both", [(1, 3), (1, 4), (1, 5)], bad=1) == [(3, 8), (1, 3), (1, 4), (1, 5)]


def test_an_output_that_has_not_a_row_for_each_row_is_not_split():
    feeds = [{"x": np.full((rows, 2), rows)} for rows in (1, 2)]
    results = Joiner([RANGE], {}).run(lambda feed: {"y": feed["x"].ravel()}, feeds)
    assert [result["y"].tolist() for result in results] == [[1, 1], [2, 2, 2, 2]]


@given(
    st.sampled_from(["range", "both", "singles", "stairs"]),
    st.lists(st.tuples(st.integers(1, 7), st.sampled_from([1, 5, 8, 9, 16, 17, 21])), max_size=12),
)
def test_each_request_gets_its_own_answer_and_is_run_once(plan, shapes):
    assert sum(rows for rows, _ in serve(plan, shapes)) == sum(rows for rows, _ in shapes)
