import numpy as np
import pytest

from farm.errors import ModelError
from farm.records.padding import Cut, Router
from farm.records.profile import is_exact
from farm.records.shape_request import ShapeRequest
from farm.runtime.padding import cut_outputs, pad_feed
from farm.workers.graph.reference import Reference
from farm.workers.pad import advise, pad, proof
from farm.workers.plan import plan_profiles
from tests.support.engines import as_given, between, write_model
from tests.support.padding import SIZE, natural_lengths, text_feed, traffic_of, write_encoder
from tests.support.tasks import make_task

TEXT = [(1, length) for length in natural_lengths(500, most=128)]
MIXED = [(1 + number % 5, length) for number, (_, length) in enumerate(TEXT)]
POOLED = "float[batch, 16] y"


def planned(model, shapes=TEXT, dimensions=("auto",), stage=pad, **options):
    task = make_task(model.parent, model)
    names = [tensor.name for tensor in task.spec.signature.inputs]
    request = ShapeRequest(observations=traffic_of(shapes, names), pad=dimensions, **options)
    task = make_task(model.parent, model, shapes=request)
    return stage(task, as_given(task), plan_profiles(task, as_given(task)))


def assert_same_when_padded(model, plan, feed):
    padded = Router(plan.profiles, plan.padding).route({n: array.shape for n, array in feed.items()}, {})
    assert is_exact(plan.profiles[padded.profile])
    reference = Reference(model)
    actual = cut_outputs(reference.run(pad_feed(feed, padded)), padded)
    np.testing.assert_allclose(actual["y"], reference.run(feed)["y"], atol=1e-5, strict=True)


def test_a_masked_model_is_padded_at_every_length_from_one(tmp_path):
    plan = planned(model := write_encoder(tmp_path / "m.onnx"))
    [(name, dimension)] = plan.padding.items()
    assert (name, len(dimension.sizes), dimension.sizes[-1]) == ("seq", 8, 128)
    assert (plan.profiles[-1]["ids"].min, plan.profiles[-1]["ids"].max) == ((1, 1), (1, 128))
    for length in range(1, 129):
        assert_same_when_padded(model, plan, text_feed(1, length))


def test_batch_and_sequence_are_padded_together(tmp_path):
    plan = planned(model := write_encoder(tmp_path / "m.onnx"), MIXED)
    assert list(plan.padding) == ["batch", "seq"]
    for shape in set(MIXED):
        assert_same_when_padded(model, plan, text_feed(*shape))


def at_some_sizes(condition):
    return f"{SIZE} {condition} c = Cast<to=1>(on) g = Add(c, one) y = Mul(h, g)"


TRAPS = {
    "a mean over the axis": {"head": "y = ReduceMean<keepdims=0>(h, axis1)", "output": POOLED},
    "a sum that ignores the mask": {"head": "y = ReduceSum<keepdims=0>(h, axis1)", "output": POOLED},
    "an unmasked softmax": {"bias": "bias = Identity(zero)"},
    "the last position": {"head": "y = Gather<axis=1>(h, last)", "output": POOLED},
    "arithmetic on the size": {"head": f"{SIZE} y = Div(h, n)"},
    "only past a length": {"head": at_some_sizes("t = Constant<value_float=100.0>() on = Greater(n, t)")},
    "only at one length": {"head": at_some_sizes("t = Constant<value_int=77>() on = Equal(shape, t)")},
    "a table by length": {"head": f"{SIZE} g = Gather(gains, shape) y = Mul(h, g)"},
    "a label that seldom flips": {
        "head": "e = ReduceMean<keepdims=0>(h, axis1) t = Constant<value_float=50.0>() y = Greater(e, t)",
        "output": "bool[batch, 16] y",
    },
    "a label behind other nodes": {
        "head": "e = ReduceMean<keepdims=0>(h, axis1) t = Constant<value_float=50.0>() high = Greater(e, t) "
        "y = Where(high, one, zero)",
        "output": POOLED,
    },
    "the last position of rows that are padded on the left": {
        "head": "start = Gather<axis=1>(m, first) is_left = Sub(one, start) w = Unsqueeze(is_left, axis1) "
        "end = Gather<axis=1>(h, last) y = Mul(end, w)",
        "output": POOLED,
    },
    "a small column beside large ones": {
        "head": "e = ReduceMean<keepdims=0>(h, axis1) by = Constant<value_float=0.1>() small = Mul(e, by) "
        "part = Gather<axis=1>(small, axis1) far = Constant<value_floats=[600.0, 600.0, 600.0]>() "
        "none = Mul(part, zero) big = Add(none, far) y = Concat<axis=1>(big, part)",
        "output": "float[batch, 4] y",
    },
    "an added position that may be the best": {
        "head": "score = Gather<axis=2>(h, first) by = Constant<value_float=0.5>() off2 = Mul(off, by) "
        "lowered = Sub(score, off2) y = ArgMax<axis=1>(lowered)",
        "output": "int64[batch, 1] y",
    },
    "the size as an output": {"head": "y = Shape<start=1>(ids)", "output": "int64[1] y"},
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_depends_on_the_length_is_not_padded(tmp_path, trap):
    model = write_encoder(tmp_path / "m.onnx", **TRAPS[trap])
    plan = planned(model, MIXED)
    assert list(plan.padding) == ["batch"]
    assert [w for w in plan.warnings if w.startswith("seq is not padded: ") and "output y" in w]
    with pytest.raises(ModelError, match=r"seq cannot be padded: .* when it is padded from") as refusal:
        planned(model, MIXED, ("seq",))
    assert refusal.value.code == "unsafe-padding"


def test_the_graph_points_to_the_odd_length_of_a_model_too_costly_to_run_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(proof, "_SPARE_OPERATIONS", 0)
    with pytest.raises(ModelError, match="padded from 77 to"):
        planned(write_encoder(tmp_path / "m.onnx", **TRAPS["only at one length"]), TEXT, ("seq",))


def test_what_shows_only_at_one_dimensions_least_and_anothers_greatest_is_caught(tmp_path):
    head = at_some_sizes(
        "rows = Shape<end=1>(ids) alone = Equal(rows, axis1) t = Constant<value_float=100.0>() "
        "long = Greater(n, t) on = And(alone, long)"
    )
    shapes = [(1 + number % 5, length) for number, length in enumerate([*range(4, 129)] * 4)]
    plan = planned(write_encoder(tmp_path / "m.onnx", head), [(b, n) for b, n in shapes if b > 1 or n < 9])
    assert len(plan.padding) < 2


def test_an_output_that_the_model_truncates_is_not_cut_beyond_its_end(tmp_path):
    head = "most = Constant<value_ints=[40]>() start = Constant<value_ints=[0]>()"
    head += " y = Slice(h, start, most, axis1)"
    plan = planned(model := write_encoder(tmp_path / "m.onnx", head, "float[batch, ?, 16] y"))
    padded = Router(plan.profiles, plan.padding).route(dict.fromkeys(("ids", "mask"), (1, 101)), {})
    assert padded.steps and padded.kept("y", (1, 40, 16)) == (1, 40, 16)
    assert_same_when_padded(model, plan, text_feed(1, 101))


def test_a_floor_below_the_peak_is_tried_far_from_zero(tmp_path):
    graph = """(float[n, 8] x) => (float[n, 8] y) <float depth = {8}> {
        peak = ReduceMax(x) floor = Sub(peak, depth) y = Max(x, floor) }"""
    plan = planned(model := write_model(tmp_path / "m.onnx", graph), [(n, 8) for n in range(1, 40)])
    assert_same_when_padded(model, plan, {"x": np.full((2, 8), -20, np.float32)})


def test_a_random_model_is_called_so(tmp_path):
    model = write_encoder(tmp_path / "m.onnx", "r = RandomNormalLike(h) y = Add(h, r)")
    with pytest.raises(ModelError, match="output y is random") as refusal:
        planned(model, TEXT, ("seq",))
    assert "mask" not in refusal.value.hint


SAFE = {
    "a maximum over what the mask shows": (
        {
            "head": "deep = Unsqueeze(low, axis2) masked = Add(h, deep) "
            "y = ReduceMax<keepdims=0>(masked, axis1)",
            "output": POOLED,
        },
        {"ids": 0, "mask": 0},
    ),
    "a choice among flattened rows": (
        {
            "head": "wide = Constant<value_ints=[-1, 16]>() flat = Reshape(h, wide) "
            "best = ArgMax<axis=1>(flat) size = Shape(ids) y = Reshape(best, size)",
            "output": "int64[batch, seq] y",
        },
        {"ids": 0, "mask": 0},
    ),
    "the first position": ({"head": "y = Gather<axis=1>(h, first)", "output": POOLED}, {"ids": 0, "mask": 0}),
    "a masked mean": (
        {
            "head": "w = Unsqueeze(m, axis2) kept = Mul(h, w) total = ReduceSum<keepdims=0>(kept, axis1) "
            "count = ReduceSum<keepdims=0>(w, axis1) y = Div(total, count)",
            "output": POOLED,
        },
        {"ids": 0, "mask": 0},
    ),
    "a mask whose ones hide": (
        {"bias": "m = Cast<to=1>(mask) low = Mul(m, shut) bias = Unsqueeze(low, axis1)"},
        {"ids": 0, "mask": 1},
    ),
    "a padding token": (
        {
            "bias": "t = Constant<value_int=7>() pads = Equal(ids, t) low = Where(pads, shut, zero) "
            "bias = Unsqueeze(low, axis1)"
        },
        {"ids": 7},
    ),
}


@pytest.mark.parametrize("case", SAFE)
def test_each_input_gets_the_fill_that_hides_it(tmp_path, case):
    parts, fills = SAFE[case]
    plan = planned(write_encoder(tmp_path / "m.onnx", **parts), MIXED)
    assert {name: fill.value for name, fill in plan.padding["seq"].inputs.items()} == fills


def test_a_maximum_is_padded_with_a_repeated_row_since_a_zero_could_win(tmp_path):
    graph = "(float[n, 64] x) => (float y) { y = ReduceMax<keepdims=0>(x) }"
    plan = planned(model := write_model(tmp_path / "m.onnx", graph), [(n, 64) for n in range(1, 40)])
    assert plan.padding["n"].inputs["x"].value is None
    assert_same_when_padded(model, plan, {"x": -np.ones((2, 64), np.float32)})


def test_rows_that_are_mixed_are_not_padded(tmp_path):
    graph = "(float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis=0>(x) }"
    plan = planned(write_model(tmp_path / "m.onnx", graph), [(n, 4) for n in range(1, 40)])
    assert (plan.padding, plan.warnings[0].startswith("n is not padded")) == ({}, True)


def test_an_output_with_a_stride_is_cut_by_that_stride(tmp_path):
    graph = "(float[1, 2, t] x) => (float[1, 2, u] y) { y = Conv<strides=[4], pads=[2, 2]>(x, w) }"
    model = write_model(tmp_path / "m.onnx", graph, w=np.ones((2, 2, 5), np.float32))
    plan = planned(model, [(1, 2, length) for _, length in TEXT])
    assert plan.padding["t"].outputs == {"y": (Cut(axis=2, plus=3, over=4),)}
    for length in range(1, 60):
        assert_same_when_padded(model, plan, {"x": np.ones((1, 2, length), np.float32)})


def test_axes_without_a_name_are_padded_as_one_where_the_model_ties_them(tmp_path):
    graph = "(float[?, 4] a, float[?, 4] b) => (float[?, 4] y) { y = Add(a, b) }"
    plan = planned(write_model(tmp_path / "m.onnx", graph), [(n, 4) for n in range(1, 40)], ("b.0",))
    assert {name: list(dimension.inputs) for name, dimension in plan.padding.items()} == {"a.0": ["a", "b"]}


def test_bounds_without_traffic_get_a_ladder_and_given_sizes_are_kept(tmp_path):
    model = write_encoder(tmp_path / "m.onnx")

    def sizes(*spans):
        profiles = [dict.fromkeys(("ids", "mask"), between((1, low), (1, high))) for low, high in spans]
        plan = planned(model, (), ("seq",), profiles=profiles, are_bounds=True)
        return plan.padding["seq"].sizes, plan.profiles[-1]["ids"].min[1]

    (ladder, least) = sizes((8, 128))
    assert (len(ladder), ladder[-1], least) == (8, 128, 8)
    assert sizes((64, 64), (16, 16)) == ((16, 64), 1)


def test_only_a_job_that_would_gain_is_told_so(tmp_path):
    safe = write_encoder(tmp_path / "safe.onnx")
    [advice] = planned(safe, TEXT, (), advise).warnings
    assert "times as fast with --pad auto, which pads seq" in advice
    assert not planned(safe, [(1, 16)] * 300 + [(1, 32)] * 100, (), advise).warnings
    unsafe = write_encoder(tmp_path / "unsafe.onnx", **TRAPS["a mean over the axis"])
    assert not planned(unsafe, TEXT, (), advise).warnings
