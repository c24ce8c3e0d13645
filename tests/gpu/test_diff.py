import onnx
import pytest

from tests.support import quantizing as models

pytestmark = pytest.mark.gpu


def test_the_gate_passes_an_engine_against_itself_and_fails_one_with_more_work(farm, cli, tmp_path):
    samples = models.write_samples(tmp_path / "samples", models.wide_rows, count=2)
    for name, layers in (("short", 24), ("long", 30)):
        onnx.save(models.wide_perceptron(layers), f"{name}.onnx")
        assert farm.submit(f"{name}.onnx", samples=samples).wait().state == "succeeded"
    gate = ("--fail-if-slower", "5%", "--seconds", "0.3", "--json")

    same = cli("diff", "short", "short", *gate, "--budget", "error=0.001")
    assert (same.status, same.json["agreement"]["level"]) == (0, "engine"), same.out
    slower = cli("diff", "short", "long", *gate)
    assert slower.status == 1 and slower.json["latency"][0]["after"]["activation_bytes"] > 0
