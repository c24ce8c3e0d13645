import numpy as np
import pytest

from benchmarks.model_trials import try_model
from farm.workers.convert import BlockedError, convert
from farm.workers.graph.reference import Reference
from tests.support.flow_cases import FLOW_CASES
from tests.support.generated import write_generated
from tests.support.repairs import assert_same, build, repair_names, text_task


@pytest.mark.parametrize("name", FLOW_CASES)
def test_converted_graph_gives_the_originals_results(tmp_path, name):
    task = FLOW_CASES[name].task(tmp_path)
    conversion = convert(task)
    assert FLOW_CASES[name].repair in repair_names(conversion)
    original, converted = Reference(task.model), Reference(conversion.model_path(task))
    for feed in map(dict, map(np.load, task.samples)):
        assert_same(converted.run(feed, timeout=30), original.run(feed), 1e-4)


@pytest.mark.parametrize("seed", [21, 33, 56, 139])
def test_generated_model_builds_and_matches(tmp_path, seed):
    trial = try_model(write_generated(seed, tmp_path), tmp_path)
    assert (trial.outcome, "passed" in trial.detail) == ("built", True), trial.detail


def test_a_seed_always_gives_one_model(tmp_path):
    one, two = (write_generated(3, tmp_path / name) / "model.onnx" for name in "ab")
    assert one.read_bytes() == two.read_bytes()


def test_branches_that_cannot_both_run_are_named(tmp_path):
    graph = """(float[n] x) => (float[?] y) <int64[1] four = {4}, int64[2] square = {2,2},
        int64[1] flat = {-1}> {
        size = Shape(x)  fits = Equal(size, four)
        [choose] y = If(fits) <then_branch = a () => (float[?] p) {
                m = Reshape(x, square)  s = Softmax(m)  w = MatMul(s, m)  p = Reshape(w, flat) },
            else_branch = b () => (float[?] q) { q = Neg(x) }> }"""
    with pytest.raises(BlockedError, match=r"If node choose: .* cannot both be computed"):
        build(text_task(tmp_path, graph, [{"x": np.ones(size, "f")} for size in (3, 4, 5)]))
