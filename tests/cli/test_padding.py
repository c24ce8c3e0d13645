import json
import shlex

import numpy as np
import pytest

from tests.support.engines import write_model
from tests.support.padding import natural_lengths, text_feed, traffic_of, write_encoder
from tests.support.shapes import write_log

TRAFFIC = ("m.onnx", "--samples", "log.jsonl")


@pytest.fixture(autouse=True)
def files(tmp_path):
    write_encoder(tmp_path / "m.onnx")
    seen = traffic_of([(1, length) for length in natural_lengths(2000)] + [(1, 50)] * 400)
    write_log(tmp_path / "log.jsonl", [row.to_json() for row in seen])


def test_a_padded_job_from_its_batch_file_to_its_coverage(farm, cli, tmp_path):
    np.savez("sample.npz", **text_feed(1, 9))
    entry = "model: m.onnx, samples: [log.jsonl, sample.npz], pad: auto, max_profiles: 4, precision: fp16"
    (tmp_path / "farm.yaml").write_text(f"models: [{{{entry}, name: padded}}]")
    assert cli("submit", "--file", "farm.yaml").status == 0
    job = farm.job("padded")
    report = job.report.to_json()
    job.fetch("out")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["padding"]) == (1, report["padding"])
    assert (len(report["padding"]["seq"]["sizes"]), len(report["profiles"])) == (3, 4)
    assert (report["verification"]["outcome"], report["further_profile_bytes"] > 0) == ("passed", True)
    assert "padding    seq to " in cli("status", "padded").out
    found = cli("shapes", "coverage", "padded", "--samples", "log.jsonl", "--json").json
    assert (found["exact"], found["shares"][-1], 0.2 < found["waste"] < 1) == (1, 0, True)
    assert "padded, with " in cli("shapes", "coverage", "padded", "--samples", "log.jsonl").out
    assert cli(*shlex.split(job.command())[1:], "--dry-run", "--json").json[0]["action"] == "cached"


def test_plan_and_check_show_the_padding_or_advise_it(cli):
    plan = cli("shapes", "plan", *TRAFFIC, "--pad", "seq", "--json").json
    assert (len(plan["padding"]["seq"]["sizes"]), plan["exact"], plan["waste"] < 0.3) == (8, 1, True)
    assert cli("check", *TRAFFIC, "--pad", "AUTO", "--json").json[0]["padding"] == plan["padding"]
    plain = cli("shapes", "plan", *TRAFFIC, "--json").json
    assert (plain["padding"], "with --pad auto" in plain["warnings"][0]) == ({}, True)


def test_dim_gives_the_bounds_and_the_traffic_the_rest(cli):
    bounded = (*TRAFFIC, "--dim", "seq=1:290", "--json")
    exact, wide = (p["ids"] for p in cli("shapes", "plan", *bounded, "--strategy", "auto").json["profiles"])
    assert (exact["min"], wide["min"], wide["max"], wide["opt"][1] < 64) == ([1, 50], [1, 1], [1, 290], True)
    outright = cli("shapes", "plan", *bounded).json
    assert (len(outright["profiles"]), "with --strategy auto" in outright["warnings"][0]) == (1, True)
    assert cli("shapes", "plan", *bounded, "--pad", "auto").json["profiles"][-1]["ids"] == wide


def test_a_few_samples_do_not_pass_for_traffic(cli):
    np.savez("sample.npz", **text_feed(1, 9))
    flags = "--dim seq=1:40 --samples sample.npz --pad seq --max-profiles 3 --json"
    assert cli("shapes", "plan", "m.onnx", *flags.split()).json["padding"]["seq"]["sizes"][-1] == 40


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pad sequence", "no dynamic dimension of that name"),
        ("--pad auto --strategy range", "--pad has no effect with --strategy range"),
        ("--pad auto --max-profiles 1", "leaves no exact profile"),
        ("--io-precision fp8", "it should be 'fp16' or 'bf16'"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(cli, flags, cause):
    ran = cli("check", *TRAFFIC, *flags.split())
    assert (bool(ran.status), cause in ran.out + ran.err) == (True, True)


def test_a_bundle_is_not_padded(cli, tmp_path):
    graph = "(float[n, 4] x) => (string[n, 4] y) { a = Relu(x) b = Exp(a) c = Neg(b) y = Cast<to=8>(c) }"
    write_model(tmp_path / "u.onnx", graph)
    ran = cli("check", "u.onnx", "--dim", "n=1:8", "--fallback", "--min-segment", "1", "--pad", "n")
    assert (ran.status, "only a whole engine is padded" in ran.out) == (1, True)


@pytest.mark.parametrize(
    ("io", "dtype", "precision"), [("fp16", "float16", "fp16"), ("bf16", "bfloat16", "fp32")]
)
def test_io_precision_changes_the_float_ends_alone(farm, tmp_path, io, dtype, precision):
    graph = "(float[n, 8] x, int64[1] i) => (float[n, 8] y, float[1, 8] z, float[n, 8] x) {"
    graph += " h = MatMul(x, w) y = Tanh(h) z = Gather(y, i) }"
    model = write_model(tmp_path / "io.onnx", graph, w=np.eye(8, dtype=np.float32) / 3)
    sample = {"x": np.random.default_rng(0).standard_normal((3, 8), np.float32), "i": np.array([1])}
    report = farm.submit(model, samples=sample, io_precision=io, precision=precision).wait().report
    assert [tensor.dtype for tensor in (*report.inputs, *report.outputs)] == [dtype, "int64", *[dtype] * 3]
    assert {binding.engine_dtype for binding in report.bindings} <= {dtype}
    assert report.verification.outcome == "passed"


def test_io_precision_refuses_what_overflows(cli, tmp_path):
    write_model(tmp_path / "io.onnx", "(float[2] x) => (float[2] y) { y = Exp(x) }")
    np.savez("big.npz", x=np.array([1, 20], np.float32))
    ran = cli("check", "io.onnx", "--samples", "big.npz", "--io-precision", "fp16")
    assert (ran.status, "y reaches 4.85e+08" in ran.out) == (1, True)
