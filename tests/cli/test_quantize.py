import json

import onnx
import pytest

from farm.records.capabilities import Route
from tests.conftest import has_gpu
from tests.support.quantizing import perceptron, quantized, task_for, write_samples

MODEL = ("m.onnx", "--samples", "samples")


@pytest.fixture(autouse=True)
def files(tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    write_samples(tmp_path / "samples", count=40)


def test_a_job_for_each_precision_from_submit_to_fetch(farm, cli, tmp_path):
    ran = cli("submit", *MODEL, "--precision", "fp16,int8", "--budget", "error=0.03", "--name", "both")
    assert ran.status == 0, ran.out
    half, coded = (farm.job(f"both-{precision}").report for precision in ("fp16", "int8"))
    assert (half.quantization, half.accuracy.samples) == (None, 24)
    assert (coded.quantization.samples, coded.accuracy.samples) == (20, 20)
    assert half.accuracy.measurements[0].value < 0.002 < coded.accuracy.measurements[0].value < 0.03
    shown = cli("status", "both-int8").out
    assert "2 of 2 layers in int8" in shown and "(budget: at most 0.03)" in shown

    assert cli("fetch", "both-int8", "--onnx", "-o", "out").status == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["graph"]["precision"], manifest["accuracy"]) == ("int8", coded.accuracy.to_json())
    assert "QuantizeLinear" in [node.op_type for node in onnx.load("out/converted.onnx").graph.node]
    assert cli("compare", "m.onnx", "out", "--samples", "samples/0.npz").status == 0

    flags = ("--precision", "int8", "--budget", "error=3%", "--workspace", "1G", "--name", "again")
    assert cli("submit", *MODEL, *flags).status == 0
    assert farm.job("again").report.quantization == coded.quantization
    assert ["left in fp32" in cli("logs", name).out for name in ("both-int8", "again")] == [True, False]


@pytest.mark.parametrize(("gain", "status"), [(1, 0), (1.3, 1)])
def test_compare_allows_for_fp8s_rounding_and_no_more(gain, status, cli, tmp_path):
    model = perceptron()
    model.graph.node[-1].attribute[1].f *= gain
    graph = quantized(task_for(tmp_path / "fp8", model, "fp8"))[0].model
    found = cli("compare", "m.onnx", graph, "--samples", "samples/0.npz")
    assert (found.status, "fp8 rounding is allowed for" in found.out) == (status, True), found.out


def test_the_last_precision_wins_with_a_warning(farm, cli):
    ran = cli("check", *MODEL, "--precision", "fp16", "--precision=int8")
    assert (ran.status, "last one wins" in ran.err, "2 of 2 layers in int8" in ran.out) == (0, True, True)


def test_a_batch_file_takes_several_precisions_and_a_budget(farm, cli, tmp_path):
    entry = "model: m.onnx, samples: samples, precision: 'bf16, fp8', budget: {cosine: 0.9}"
    (tmp_path / "farm.yaml").write_text(f"models: [{{{entry}}}]")
    found = cli("submit", "--file", "farm.yaml", "--dry-run", "--json").json
    assert [row["name"] for row in found] == ["m-bf16", "m-fp8"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dim", "n=4", "--precision", "int8"], "at least 8 different samples with data, and has none"),
        (["--samples", "samples/0.npz", "--precision", "fp8"], "and has 1"),
        (["--dim", "n=4", "--precision", "fp16", "--budget", "top1=0.9"], "and there are none"),
        (["--samples", "samples", "--budget", "y:top1=0.9", "--budget", "z:top1=0.9"], "has no output z"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_it_is_queued(flags, message, farm, cli):
    ran = cli("submit", "m.onnx", *flags)
    assert (ran.status, message in ran.err) == (2, True), ran.err


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--samples", "samples"], "--precision auto needs a GPU that runs rtx engines"),
        (["--samples", "samples", "--verify", "off"], "--verify cannot be off"),
        (["--dim", "n=4"], "the budget of --precision auto is measured on samples"),
    ],
)
def test_auto_needs_a_gpu_and_samples(flags, message, farm, cli):
    ran = cli("submit", "m.onnx", "--precision", "auto", *flags)
    assert (ran.status, message in ran.err) == (2, True), ran.err


def test_auto_is_checked_in_fp32_and_waits_for_a_worker_with_a_gpu(cli, tmp_path):
    ran = cli("check", *MODEL, "--precision", "auto")
    assert (ran.status, "checked in fp32" in ran.out) == (0, True), ran.out
    assert str(Route.of(task_for(tmp_path / "task", perceptron(), "auto", count=1).spec)) == "rtx+gpu"
