"""A quantized engine gives its own graph's results, and keeps its budget against the float model."""

import statistics
import timeit
from functools import partial

import onnx
import pytest

from farm import Engine, Manifest
from farm.host import tensorrt_api
from farm.workers.job import run_pipeline
from tests.support import quantizing as models
from tests.support.repairs import unhealed

pytestmark = pytest.mark.gpu


def assert_keeps_its_budget(task):
    result = run_pipeline(unhealed(task))
    found = result.verification
    assert (found.level, found.outcome) == ("engine", "passed"), found.reason
    assert (result.accuracy.level, result.accuracy.missed) == ("engine", [])
    return result


@pytest.mark.parametrize("precision", ["int8", "fp8", "fp16"])
def test_attention(precision, tmp_path):
    model = models.encoder(tmp_path)
    assert_keeps_its_budget(models.task_for(tmp_path, model, precision, "cosine=0.98", feed=models.texts))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_perceptron(precision, tmp_path):
    result = assert_keeps_its_budget(models.task_for(tmp_path, models.perceptron(), precision, "error=0.06"))
    assert result.accuracy.measurements[0].value > 0.003  # a float engine would be closer


def test_shifted_and_smoothed_channels(tmp_path):
    assert_keeps_its_budget(models.task_for(tmp_path, models.with_outliers(), "int8", "error=0.04"))


def test_convolutions(tmp_path):
    if tensorrt_api.load("rtx").release < (1, 7):
        pytest.skip("needs TensorRT-RTX 1.7")
    assert_keeps_its_budget(models.task_for(tmp_path, models.convolutions(), feed=models.images))


def test_auto_keeps_what_a_plain_timing_finds_fastest(farm, tmp_path):
    onnx.save(models.wide_perceptron(), "m.onnx")
    models.write_samples(tmp_path / "samples", models.wide_rows)
    request = {"model": "m.onnx", "samples": "samples", "budget": "cosine=0.99"}
    report = farm.submit(**request, precision="auto").wait().report
    assert report.state == "succeeded", report.error

    def median_of(precision):
        job = farm.submit(**request, precision=precision).wait()
        assert bool(job.report.precisions) == (precision in ("int8", "fp8")), job.report.warnings
        with Engine.load(job.fetch(precision)) as engine:
            return statistics.median(
                timeit.repeat(partial(engine.run, models.wide_rows(0)), number=1, repeat=300)
            )

    times = {own.precision: median_of(own.precision) for own in report.precisions.tried if not own.reason}
    assert len(times) > 2 and times[report.precisions.kept] < 1.05 * min(times.values()), times
    manifest = Manifest.read(farm.job(report.id).fetch("kept", onnx=True) / "manifest.json")
    assert manifest.graph.precision == report.precisions.kept
