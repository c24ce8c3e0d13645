"""Engines are built in each precision. With no GPU to run them, their graphs are timed in their place."""

import time

import pytest

from farm.errors import InputError, ModelError
from farm.records.shape_request import Observation
from farm.workers.cases.traffic import MOST_SHAPES, spread
from farm.workers.choosing import choose_precision, time_against_fp16
from farm.workers.job import finish, run_pipeline
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import BuildTask, Built, Conversion
from farm.workers.quantize import QUANTIZE
from farm.workers.stages import STAGES
from farm.workers.verify.candidates import ConvertedGraphs
from tests.conftest import has_gpu
from tests.support.quantizing import perceptron, task_for
from tests.support.repairs import unhealed


@pytest.fixture
def costing(monkeypatch):
    """Opens graphs whose calls take as many milliseconds as the test says, on a clock of its own."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def opener(**costs):
        class Graphs(ConvertedGraphs):
            def __init__(self, built):
                super().__init__(built[BuildTask], built[Conversion], built[Built], built.result)
                quantization, accuracy = built.result.quantization, built.result.accuracy
                self.level = accuracy.level if accuracy else self.level
                self.cost = costs[
                    quantization.precision if quantization else built[BuildTask].spec.graph.precision
                ]
                self.outputs = None

            def serve(self, feed):
                now[0] += self.cost / 1000
                self.outputs = self.outputs or super().serve(feed)
                return self.outputs

        return Graphs

    return opener


def started(tmp_path, precision, *budget, **options):
    task = unhealed(task_for(tmp_path, perceptron(), precision, *budget, **options))
    pipeline = Pipeline(STAGES, task, Host())
    pipeline.run(before=QUANTIZE)
    return pipeline


def test_the_fastest_within_the_budget_is_kept(costing, tmp_path):
    pipeline = started(tmp_path, "auto", "error=0.02", target="rtx:sm89")
    choose_precision(pipeline, finish, costing(fp32=8, fp16=4, bf16=5, fp8=1, int8=3))
    result, folder = pipeline.result, tmp_path / "build"
    rows = {own.precision: own for own in result.precisions.tried}

    assert (result.precisions.kept, result.quantization.precision) == ("int8", "int8")
    latencies = {name: round(own.latency_ms, 6) for name, own in rows.items() if own.latency_ms}
    assert latencies == {"fp32": 8, "fp16": 4, "bf16": 5, "int8": 3}
    assert "the budget cannot be kept" in rows["fp8"].reason
    errors = [rows[name].measurements[0] for name in latencies]
    assert sorted(errors, key=lambda own: own.value) == errors and len({own.rows for own in errors}) == 1
    assert result.accuracy.measurements == rows["int8"].measurements
    assert (folder / "model.plan").stat().st_size == rows["int8"].engine_bytes
    assert (folder / "quantized/model.onnx").exists() and not (folder / "choosing").exists()


def test_a_tie_goes_to_the_more_exact_and_a_miss_is_still_timed(costing, tmp_path):
    pipeline = started(tmp_path, "auto", "error=0.002", target="rtx:sm86", count=3)
    choose_precision(pipeline, finish, costing(fp32=4, fp16=3.96, bf16=2))
    table = pipeline.result.precisions

    assert (table.kept, pipeline.result.repairs) == ("fp32", ())
    assert table.tried[2].latency_ms == pytest.approx(2)
    assert [own.reason for own in table.tried[2:4]] == ["it misses the budget", "it needs sm89 or later"]
    assert "needs at least 8 different samples with data, and has 3" in table.tried[4].reason
    assert table.describe()[0].split()[:3] == ["fp32", "4.000", "ms"] and table.describe()[0].endswith("kept")


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_nothing_is_chosen_unless_engines_run(tmp_path):
    with pytest.raises(ModelError, match=r"fp16: it could not be timed: there is no GPU.*\nbf16: .* lack it"):
        run_pipeline(task_for(tmp_path, perceptron(), "auto", count=2))


def test_a_budget_that_suits_no_output_ends_it_at_once(tmp_path):
    with pytest.raises(InputError, match="has no output z"):
        run_pipeline(task_for(tmp_path, perceptron(), "auto", "z:error=0.1", count=2))


@pytest.mark.parametrize(("cost", "warnings"), [(6, 1), (2, 0)])
def test_int8_says_when_it_is_slower_than_fp16(cost, warnings, costing, tmp_path):
    pipeline = started(tmp_path, "int8", "error=0.05")
    task = pipeline[BuildTask]
    finish(pipeline)
    time_against_fp16(pipeline, task, Pipeline.run, costing(fp16=3, int8=cost))
    result = pipeline.result

    assert [round(own.latency_ms, 6) for own in result.precisions.tried] == [3, cost]
    assert (
        sum("slower than fp16" in text and "6.000 ms against 3.000" in text for text in result.warnings)
        == warnings
    )
    assert result.precisions.kept == "int8" and not (task.folder / "choosing").exists()


def test_a_few_shapes_stand_for_much_traffic():
    traffic = [Observation(shapes={"x": (n,)}, count=2000 if n == 7 else 10) for n in range(200, 0, -1)]
    picked = {seen.shapes["x"][0]: share for seen, share in spread(traffic)}
    mean = sum(seen.shapes["x"][0] * seen.count for seen in traffic) / sum(seen.count for seen in traffic)

    assert len(picked) <= MOST_SHAPES and picked[7] == pytest.approx(0.5)
    assert sum(size * share for size, share in picked.items()) == pytest.approx(mean, rel=0.05)
