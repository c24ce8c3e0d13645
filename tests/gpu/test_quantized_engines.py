"""A quantized engine gives its own graph's results, and keeps its budget against the float model."""

import pytest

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
