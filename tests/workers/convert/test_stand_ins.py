import numpy as np
import pytest

from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.convert import BlockedError, convert
from farm.workers.graph.reference import Reference
from tests.support.branch_cases import BRANCH_CASES
from tests.support.flow_cases import branches
from tests.support.repairs import assert_same, build, repair_names, text_task

_SQUEEZED = branches(
    "one = Slice(x, three, end)  r = Squeeze(one, first)  p = Add(x, r)",
    "q = Neg(x)",
    constants=", int64[1] end = {99}",
)


def _feed(size, flag):
    return {"x": np.random.default_rng(size).normal(size=(size, 4)).astype("f"), "flag": np.array(flag)}


@pytest.mark.parametrize("name", BRANCH_CASES)
def test_the_converted_graph_runs_at_every_size_that_the_original_runs(tmp_path, name):
    case = BRANCH_CASES[name]
    task = case.task(tmp_path)
    conversion, _ = build(task)
    assert case.repair in repair_names(conversion) and not conversion.warnings
    original, converted = Reference(task.model), Reference(conversion.model_path(task))
    for size in range(min(case.sizes), max(case.sizes) + 1):
        for feed in (_feed(size, False), _feed(size, True)):
            try:
                expected = original.run(feed)
            except OnnxRuntimeError:
                assert feed["flag"] or size < 3
            else:
                assert_same(converted.run(feed), expected, 1e-6)


def test_a_branch_under_a_flag_that_no_guard_helps_is_named(tmp_path):
    with pytest.raises(BlockedError, match=r"If node .* cannot both be computed") as raised:
        convert(text_task(tmp_path, _SQUEEZED, [_feed(4, True), _feed(6, False)]))
    assert "--freeze" in raised.value.hint


def test_shapes_between_the_samples_that_fail_are_warned_of(tmp_path):
    graph = branches(
        "r = Unsqueeze(x, outer)  s = SpaceToDepth<blocksize=2>(r)  p = Flatten(s)",
        "q = Neg(x)",
        constants=", int64[2] outer = {0, 1}",
    )
    [warning] = convert(text_task(tmp_path, graph, [_feed(4, True), _feed(8, False)])).warnings
    assert "fails at shapes that only one of them can run, such as x 5x4" in warning


def test_a_second_dimension_is_given_back_at_its_own_size(tmp_path):
    graph = """(float[b,n] x) => (float[?,?] y)
        <int64[1] two = {2}, int64[1] none = {0}, int64[3] pairs = {0,-1,2}> {
        size = Shape<start=1>(x)  rest = Mod(size, two)  fits = Equal(rest, none)
        y = If(fits) <then_branch = a () => (float[] p) {
                r = Reshape(x, pairs)  p = ReduceMax<keepdims=0>(r, two) },
            else_branch = b () => (float[] q) { q = Neg(x) }> }"""
    task = text_task(tmp_path, graph, [{"x": np.ones(shape, "f")} for shape in ((1, 2), (4, 8))])
    converted, feed = Reference(convert(task).model_path(task)), {"x": np.ones((3, 5), "f")}
    assert_same(converted.run(feed), {"y": -feed["x"]}, 0)
