import numpy as np
import onnx
import pytest

from farm.errors import InputError
from farm.models.onnx_file import signature_of
from farm.records.budget import Accuracy, Budget, Measurement
from farm.records.request import Request
from farm.workers.cases.making import Case
from farm.workers.quantize.measures import Meter, budgets_by_output, sums_of
from farm.workers.verify.budget import Measured
from tests.support.quantizing import chain
from tests.support.rewrites import written

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("expected", "actual", "visible", "figures"),
    [
        ([[3.0, 4], [1, 0]], [[4.0, 3], [1, 0]], None, (0.98, 0.5, (2 / 26) ** 0.5)),
        ([[3.0, 4], [1, 0]], [[6.0, 8], [NAN, 9]], [[True], [False]], (1, 1, 1)),
        ([[1.0, 0], [1, 0]], [[1.0, 0], [NAN, 0]], None, (0.5, 0.5, 0.5**0.5)),
        ([[1.0, -INF], [0, 0]], [[1.0, -1e4], [0, 0]], None, (1, 1, 0)),
        ([[[[3.0]], [[4]]]], [[[[4.0]], [[3]]]], None, (0.96, 0, 2**0.5 / 5)),
        ([[3.0], [4]], [[4.0], [3]], None, (0.96, 1, 2**0.5 / 5)),  # scores make one vector
        ([[1.0, 2]], [[1.0, 2], [1, 2]], None, (0, 0, 1)),
        ([[3.0, 4, -1e4]], [[4.0, 3, -1e4]], None, (0.96, 0, 2**0.5 / 5)),  # a mask's fill is left out
        ([7, 8, 9, 1], [7, 8, 9, 2], None, (0.75, 0.75, 0.5)),
    ],
)
def test_each_measure(expected, actual, visible, figures):
    sums = sums_of(np.array(expected), np.array(actual), visible and np.array(visible))
    assert [sums.value(measure) for measure in ("cosine", "top1", "error")] == pytest.approx(figures)


def metered(budget, pairs):
    meter = Meter([Budget.parse(budget)])
    for expected, actual in pairs:
        meter.add(Case("", dict), {"y": np.array(expected)}, {"y": np.array(actual)})
    return meter.measurements()[0]


def test_the_margin_is_two_standard_errors_of_a_mean_over_samples():
    found = metered("y:top1=0.5", [([1], [own]) for own in (1, 1, 1, 0)])
    assert (found.value, found.slack, found.margin) == pytest.approx((0.75, 0.25, 0.5))


def test_rows_that_only_just_agree_leave_a_margin():
    narrow, clear = (metered("y:top1=0.9", [([[gap, 0.0]], [[gap + 5, 5.6]])] * 2) for gap in (1.0, 9.0))
    assert [(found.value, found.margin) for found in (narrow, clear)] == [(1, 0.5), (1, 0)]


@pytest.mark.parametrize(("budget", "harm"), [("y:top1=0.9", 0), ("y:error=0.1", 1)])
def test_moving_all_classes_alike_harms_no_ranking(budget, harm):
    meter = Meter([Budget.parse(budget)])
    meter.add(Case("", dict), {"y": np.array([[1.0, -1]])}, {"y": np.array([[2.0, 0]])})
    assert meter.harm() == pytest.approx(harm)


def test_two_scores_that_keep_their_sign_by_luck_leave_a_margin():
    found = metered("y:cosine=0.99", [([[4.0, -4]], [[3.0, -3]])] * 4)
    assert (found.value, found.margin) == pytest.approx((1, 0.125))
    assert (
        "may be 0.12 worse"
        in Measured(Accuracy(level="graph", samples=4, measurements=(found,))).findings()["warnings"][0]
    )


def test_rows_run_along_the_axis_that_is_named():
    pair = [[[[2.0, 1]], [[1, 0]]]], [[[[2.0, 3]], [[1, 0]]]]
    assert [metered(budget, [pair]).value for budget in ("y:top1=0.9", "y:top1@1=0.9")] == [0.5, 1]
    with pytest.raises(InputError, match="axis 4 of an output with 4 axes"):
        metered("y:top1@4=0.9", [pair])


def test_a_figure_near_one_is_not_shown_as_perfect():
    assert (
        "is 0.99999 "
        in Measurement(output="y", measure="cosine", limit=0.9, value=0.99999, rows=1).describe()
    )


def test_an_empty_budget_is_refused():
    with pytest.raises(InputError, match="is not cosine"):
        Request.of({"model": "m.onnx", "budget": [""]})


def test_one_score_has_no_top_class():
    with pytest.raises(InputError, match="one number in each row"):
        metered("y:top1=0.5", [([[1.0]], [[2.0]])])


def test_a_near_miss_is_not_shown_as_the_limit():
    assert (
        "is 0.989999 "
        in Measurement(output="y", measure="cosine", limit=0.99, value=0.989999, rows=1).describe()
    )


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ([], ["y:cosine=0.99"]),
        (["label:top1=0.8", "top1=0.9"], ["y:top1=0.9", "label:top1=0.8"]),
        (["z:error=0.1"], "has no output z"),
        (["label:cosine=0.9"], "no values of a type that suits it"),
    ],
)
def test_which_outputs_a_budget_is_for(given, chosen, tmp_path):
    model = chain("y = MatMul(x, a) label = ArgMax<axis=1>(y)", "float[n, 32] y, int64[n, 1] label")
    onnx.save(model, tmp_path / "m.onnx")
    arguments = list(map(Budget.parse, given)), signature_of(model), tmp_path / "m.onnx"
    if isinstance(chosen, str):
        with pytest.raises(InputError, match=chosen):
            budgets_by_output(*arguments)
    else:
        assert list(map(str, budgets_by_output(*arguments))) == chosen


def test_a_kv_cache_has_no_budget_unless_it_is_named(tmp_path):
    text = """(float[1, n, 4] x, float[1, t, 4] past) => (float[1, m, 4] y, float[1, m, 4] present) {
        present = Concat<axis=1>(past, x) y = Relu(present) }"""
    onnx.save(written(text, {}).model, path := tmp_path / "m.onnx")
    signature = signature_of(onnx.load(path))
    given = [Budget.parse("top1=0.9"), Budget.parse("present:error=0.1")]
    assert [budget.output for budget in budgets_by_output(given, signature, path)] == ["y", "present"]


@pytest.mark.parametrize(
    "given",
    [
        ["Top-1 = 95%", "out:0:error=.02"],
        "top1=0.5, out:0:error=2e-2,top1=0.95",
        {"top1": 0.95, "out:0:error": 0.02},
    ],
)
def test_a_budget_has_one_spelling(given):
    assert Request.of({"model": "m", "budget": given}).budget == ("out:0:error=0.02", "top1=0.95")


@pytest.mark.parametrize(
    "given", ["cosine", "cosine=99", "cosine=nan", "error=-1", "l2=0.1", "top1=", 0.99, [None]]
)
def test_a_bad_budget_is_refused(given):
    with pytest.raises(InputError, match="budget: "):
        Request.of({"model": "m", "budget": given})
