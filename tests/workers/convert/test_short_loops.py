from dataclasses import replace

import onnx
import pytest

from farm.workers.convert import convert
from farm.workers.job import run_pipeline
from farm.workers.pipeline.task import Cure
from tests.support.repairs import repair_names
from tests.support.short_loops import SHORT_LOOPS, repeated


def has_loop(task, conversion):
    return any(node.op_type == "Loop" for node in onnx.load(conversion.model_path(task)).graph.node)


@pytest.mark.parametrize("name", SHORT_LOOPS)
def test_a_short_loop_is_written_out(tmp_path, name):
    result = run_pipeline(SHORT_LOOPS[name].task(tmp_path))

    assert "loop-unrolled" in repair_names(result)
    assert result.verification.outcome == "passed", result.verification.reason


@pytest.mark.parametrize(
    "case",
    [
        repeated(300, "t = Tanh(s)"),
        repeated(0, "t = Tanh(s)"),
        repeated(3, "t = Tanh(s)", goes_on="sum = ReduceSum<keepdims=0>(t) on = Greater(sum, zero)"),
    ],
)
def test_a_long_loop_and_one_that_may_end_early_stay(tmp_path, case):
    task = case.task(tmp_path)

    assert has_loop(task, convert(task))


def test_a_loop_stays_if_its_weights_would_swell_the_engine(tmp_path, monkeypatch):
    task = repeated(3, "t = Conv(s, w)").task(tmp_path)
    monkeypatch.setattr("farm.workers.convert.repairs.control_flow.short_loops._MOST_COPIED_BYTES", 20)

    assert has_loop(task, convert(task))


def test_a_long_loop_is_written_out_as_a_cure(tmp_path):
    case = repeated(260, "t = Neg(s)")
    task = replace(case.task(tmp_path), cures=(Cure("unrolled", frozenset({"loop"})),))

    conversion = convert(task)

    assert "healed-unrolled" in repair_names(conversion) and not has_loop(task, conversion)
