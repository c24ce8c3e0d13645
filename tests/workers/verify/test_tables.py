"""A detector's boxes, scores, labels and masks are judged together, row by row."""

from itertools import count

import numpy as np
import pytest

from farm.records.spec import GraphOptions, VerifyOptions
from farm.workers.cases.making import Case
from farm.workers.graph.reference import Reference
from farm.workers.verify.arithmetic import Arithmetic
from farm.workers.verify.comparison import Comparison
from tests.support.engines import as_given, write_model
from tests.support.tasks import make_task

TOP = """(float[n] x, float[n, 4] all_boxes, int64[n] classes)
    => (float[m, 4] boxes, float[m] scores, int64[m] labels) <int64[1] k = {41}> {
    s = Sigmoid(x) scores, best = TopK(s, k)
    boxes = Gather(all_boxes, best) labels = Gather(classes, best) }"""
KEPT = """(float[n] x, float[n, 4] all_boxes, int64[n] classes)
    => (float[m, 4] boxes, float[m] scores, int64[m] labels) <float t = {0.5}> {
    s = Sigmoid(x) on = Greater(s, t) scores = Compress(s, on)
    boxes = Compress<axis=0>(all_boxes, on) labels = Compress(classes, on) }"""
BATCHED = """(float[2, n] x, float[n, 4] all_boxes, int64[n] classes)
    => (float[2, m, 4] boxes, float[2, m] scores, int64[2, m] labels) <int64[1] k = {41}> {
    s = Sigmoid(x) scores, best = TopK(s, k)
    boxes = Gather(all_boxes, best) labels = Gather(classes, best) }"""
# The offset makes a rounding error hundreds of times as large as one of the scores' own.
MAGNIFYING = """(float[n] x, float[n, 4] all_boxes, int64[n] classes)
    => (float[m, 4] boxes, float[m] scores, int64[m] labels) <int64[1] k = {41}, float offset = {1100}> {
    far = Add(x, offset) back = Sub(far, offset) s = Sigmoid(back) scores, best = TopK(s, k)
    boxes = Gather(all_boxes, best) labels = Gather(classes, best) }"""
VAGUE = MAGNIFYING.replace(
    "boxes = Gather(all_boxes,", "up = Add(all_boxes, offset) down = Sub(up, offset) boxes = Gather(down,"
)
# A mask is pasted at its box's whole pixel.
MASKED = """(float[n] x, float[n, 4] all_boxes, int64[n] classes, float[400, 256] patterns)
    => (float[m, 4] boxes, float[m] scores, int64[m] labels, float[m, 256] masks)
    <int64[1] k = {41}, int64 first = {0},
     float[4, 4] scale = {1.1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1}> {
    s = Sigmoid(x) scores, best = TopK(s, k) scaled = MatMul(all_boxes, scale) boxes = Gather(scaled, best)
    labels = Gather(classes, best) left = Gather<axis=1>(boxes, first) pixel = Cast<to=7>(left)
    masks = Gather(patterns, pixel) }"""

_RANDOM = np.random.default_rng(0)
APART = np.linspace(2, -1, 60, dtype=np.float32)
TIED = np.repeat(APART[::2], 2) - np.tile(np.float32([0, 1e-5]), 30)
OTHERS = {"all_boxes": _RANDOM.uniform(0, 300, (60, 4)).astype("f"), "classes": _RANDOM.integers(0, 90, 60)}
FAULTS = {
    "late labels": lambda own: own | {"labels": np.roll(own["labels"], 1, -1)},
    "one label": lambda own: own | {"labels": own["labels"] + (np.arange(own["labels"].shape[-1]) == 4)},
    "large boxes": lambda own: own | {"boxes": own["boxes"] * 1.02},
    "low scores": lambda own: own | {"scores": own["scores"] * 0.98},
    "a NaN": lambda own: (
        own | {"scores": np.where(own["scores"] == own["scores"].min(), np.nan, own["scores"])}
    ),
}


class Detector:
    def __init__(self, folder, graph, **given):
        model = write_model(folder / "model.onnx", graph)
        options = {"graph": GraphOptions(precision="fp16"), "verify": VerifyOptions(**given)}
        self._task, self._reference = make_task(folder, model, **options), Reference(model)

    def results(self, x, **feed):
        return self._reference.run({"x": x, **OTHERS, **feed})

    def judge(self, results, x, **feed):
        arithmetic = Arithmetic.of(self._task.spec, on_gpu=True)
        comparison = Comparison(self._task, as_given(self._task), "engine", arithmetic)
        case, expected = Case("a case", lambda: {"x": x, **OTHERS, **feed}), self.results(x, **feed)
        comparison.add(case, expected, {"": results}, comparison.draws(case, expected))
        return comparison.result()


@pytest.fixture
def detector(tmp_path):
    numbers = count()
    return lambda graph, **given: Detector(tmp_path / str(next(numbers)), graph, **given)


def swapped(x):
    return x.reshape(*x.shape[:-1], -1, 2)[..., ::-1].reshape(x.shape)


@pytest.mark.parametrize("given", [{}, {"rtol": 0.002, "atol": 0.001}])
def test_rows_change_places_and_the_last_is_replaced_only_where_they_nearly_tie(detector, given):
    model = detector(TOP, **given)

    found = model.judge(model.results(swapped(TIED)), TIED)

    assert found.outcome == "passed" and "changed places" in found.outputs[2].detail
    assert model.judge(model.results(swapped(APART)), APART).outcome == "mismatch"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("graph", "x"), [(TOP, TIED), (BATCHED, np.stack([TIED, TIED[::-1]]))])
def test_ties_excuse_no_fault_in_a_column(detector, graph, x, fault):
    model = detector(graph)
    right = model.results(swapped(x))

    assert model.judge(right, x).outcome == "passed"
    assert model.judge(FAULTS[fault](right), x).outcome == "mismatch"


def test_rows_are_paired_in_a_model_that_magnifies_its_rounding(detector):
    model = detector(MAGNIFYING)
    right = model.results((APART + 1100).astype(np.float16).astype("f") - 1100)
    right = {name: own[np.lexsort((right["labels"], -right["scores"]))] for name, own in right.items()}

    assert model.judge(right, APART).outcome == "passed"
    assert model.judge(FAULTS["late labels"](right), APART).outcome == "mismatch"


@pytest.mark.parametrize(("graph", "outcome"), [(MAGNIFYING, "mismatch"), (VAGUE, "not-compared")])
def test_an_odd_row_is_no_verdict_where_rounding_hides_which_row_is_which(detector, graph, outcome):
    model, x, small = detector(graph), np.float32([9, *APART[1:] - 1]), OTHERS["all_boxes"] / 100
    results = model.results(x, all_boxes=small)
    results["scores"][0] -= 0.12

    assert model.judge(results, x, all_boxes=small).outcome == outcome


def test_a_column_may_not_change_its_order_alone(detector):
    model = detector(TOP)
    mixed = model.results(TIED) | {"labels": model.results(swapped(TIED))["labels"]}

    assert model.judge(mixed, TIED).reason.startswith("output labels")


def test_rows_stay_with_their_item_of_the_batch(detector):
    model, x = detector(BATCHED), np.stack([TIED, TIED[::-1]])

    assert model.judge(model.results(x[::-1].copy()), x).outcome == "mismatch"


@pytest.mark.parametrize(("score", "outcome"), [(1e-4, "passed"), (0.1, "mismatch")])
def test_a_row_is_lost_only_at_the_threshold(detector, score, outcome):
    model, x = detector(KEPT), APART + 0.02
    x[3] = score

    assert model.judge(model.results(np.where(x == x[3], -1, x)), x).outcome == outcome


@pytest.mark.parametrize("graph", [TOP, KEPT])
@pytest.mark.parametrize("rows", [slice(1, None), slice(20), slice(0), slice(None, None, -1)])
def test_lost_rows_and_another_order_fail(detector, graph, rows):
    model = detector(graph)
    wrong = {name: own[rows] for name, own in model.results(TIED + 0.02).items()}

    assert model.judge(wrong, TIED + 0.02).outcome == "mismatch"


def test_a_row_at_the_end_of_a_top_k_may_be_replaced_but_not_lost(detector):
    model = detector(TOP)

    assert (
        model.judge({name: own[:-1] for name, own in model.results(TIED).items()}, TIED).outcome == "mismatch"
    )


def test_a_mask_jumps_only_where_its_box_is_at_the_edge_of_a_pixel(detector):
    def with_left_edges(edges):
        boxes = np.column_stack([edges / 1.1, OTHERS["all_boxes"][:, 1:] / 30]).astype("f")
        return {"all_boxes": boxes, "patterns": np.random.default_rng(1).random((400, 256), np.float32)}

    model, edges = detector(MASKED), np.arange(60) % 8 + 1.5
    edges[[3, 17]] += 0.5001
    feed = with_left_edges(edges)
    right = model.results(swapped(TIED), **with_left_edges(edges - 0.0002))

    assert model.judge(right, TIED, **feed).outcome == "passed"
    for wrong in (np.roll(right["masks"], 1, axis=0), right["masks"] * 0.95):
        assert model.judge(right | {"masks": wrong}, TIED, **feed).reason.startswith("output masks")
    one_wrong = np.where(np.arange(41)[:, None] == 9, right["masks"][:, ::-1], right["masks"])
    assert model.judge(right | {"masks": one_wrong}, TIED, **feed).outcome == "mismatch"
