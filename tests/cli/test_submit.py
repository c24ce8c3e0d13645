import hashlib
import json
import os
import resource
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from farm import Farm
from tests.support.embedded import write_model, write_unbuildable

DIM = ("--dim", "batch=1:2:4")


def test_submit_writes_an_engine_and_a_manifest_of_all_that_made_it(farm, cli, tmp_path):
    model = write_model(tmp_path / "net.onnx")
    ran = cli(
        "submit", model, *DIM, "--target", "rtx:sm89", "--no-tf32", "--workspace", "1G", "-o", "out", "--json"
    )
    [job] = ran.json
    assert (ran.status, job["name"], job["state"], job["cached"], job["attempts"], job["error"]) == (
        0, "net", "succeeded", False, 1, None
    )  # fmt: skip
    assert job["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 8]}]
    assert job["profiles"] == [{"x": {"kind": "shape", "min": [1, 8], "opt": [2, 8], "max": [4, 8]}}]
    assert job["verification"]["level"] == "graph"
    assert f"{job['id']} net rtx:sm89: succeeded" in ran.err
    assert "\x1b" not in ran.err

    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    plan = (tmp_path / "out/model.plan").read_bytes()
    assert (
        job["artifacts"][0]["sha256"]
        == manifest["artifacts"][0]["sha256"]
        == hashlib.sha256(plan).hexdigest()
    )
    assert manifest["model_sha256"] == hashlib.sha256(model.read_bytes()).hexdigest()
    assert (manifest["format_version"], manifest["target"]) == (1, "rtx:sm89")
    assert (manifest["builder"]["tf32"], manifest["builder"]["workspace_bytes"]) == (False, 1 << 30)
    assert (manifest["profiles"], manifest["worker"]) == (job["profiles"], job["history"][0]["worker"])
    assert manifest["toolchain"]["version"].startswith("1.")

    assert cli("status", job["id"][:8], "--json").json == cli("status", "net", "--json").json == job
    assert "built, not run" in cli("status", "net").out
    assert "] build\n" in cli("logs", "net", "-f").out
    assert cli(*shlex.split(farm.job("net").command())[1:], "--json").json[0]["cached"]


def test_every_spelling_of_a_profile_is_one_request(farm, cli, tmp_path):
    model = write_model(tmp_path / "m.onnx")
    np.savez("small.npz", x=np.zeros((1, 8), np.float32))
    np.savez("large.npz", x=np.zeros((4, 8), np.float32))
    spellings = [
        ["--dim", "x.0=1:4:4"],
        ["--minShapes=x:1x8", "--optShapes=x:4x8", "--maxShapes=x:4x8"],
        ["--min-shapes", "x:[1,8]", "--max-shapes", "x:[4,8]"],
        ["--samples", "small.npz", "--samples", "large.npz", "--strategy", "range"],
    ]
    jobs = [cli("submit", model, *flags, "--json").json[0] for flags in spellings]
    assert [job["cached"] for job in jobs] == [False, True, True, True]


def test_fetch_with_onnx_gives_a_model_that_opens(farm, cli, tmp_path):
    cli("submit", write_model(tmp_path / "ext.onnx", external=True), *DIM)
    assert cli("fetch", "ext", "-o", "out", "--onnx").status == 0
    assert (
        onnx.load("out/converted.onnx").graph.initializer[0].raw_data
        == (tmp_path / "weights.bin").read_bytes()
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--dim batch="),
        (["--dim", "bach=1:2:4"], "did you mean batch"),
        (["--dim", "batch=4:2:1"], "min"),
        (["--shapes", "x:1x8x8"], "has rank 2"),
        ([*DIM, "--target", "trt:sm12"], "machine cannot build trt:sm12"),
        ([*DIM, "--target", "rtx@0.1"], "machine cannot build rtx@0.1"),
        ([*DIM, "--version-compatible"], "cannot honour --version-compatible"),
        ([*DIM, "--hardware-compatibility", "ampere-plus"], "cannot honour --hardware-compatibility"),
        ([*DIM, "--verify", "require"], "needs a GPU"),
        ([*DIM, "--verify", "off", "--rtol", "1"], "no effect"),
        ([*DIM, "--detach", "-o", "out"], "no effect"),
        ([*DIM, "--freeze", "xx=1"], "did you mean x"),
        ([*DIM, "-o", "m.onnx/out"], "not a folder"),
        ([*DIM, "missing.onnx"], "missing.onnx does not exist"),
        ([*DIM, "--priority", "11"], "priority cannot be 11"),
    ],
)
def test_bad_input_is_refused_before_anything_is_queued(farm, cli, tmp_path, monkeypatch, flags, cause):
    latest = farm.jobs(limit=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ran = cli("submit", write_model(tmp_path / "m.onnx"), *flags)
    assert (ran.status, ran.out) == (2, "")
    assert cause in ran.err
    assert ran.err.startswith("error: ")
    assert "\nhint:  " in ran.err
    assert farm.jobs(limit=1) == latest


def test_a_fault_of_the_model_fails_at_once_and_can_be_retried(farm, cli, tmp_path):
    ran = cli("submit", write_unbuildable(tmp_path / "odd.onnx"), "--json")
    [job] = ran.json
    assert (ran.status, job["state"], job["attempts"]) == (1, "failed", 1)
    assert "Mystery" in job["error"]["message"]
    assert cli("fetch", job["id"], "-o", "out").status == cli("wait", job["id"]).status == 1
    [again] = cli("retry", job["id"], "--json").json
    assert (again["id"], again["state"], again["attempts"]) == (job["id"], "failed", 2)
    assert cli("logs", job["id"]).out.count("] convert") == 2


def test_names_stay_text_in_the_terminal_and_in_paths(farm, cli, tmp_path):
    name = "../[red]<b>\x1b[2J'\"$(x)"
    targets = ("--target", "rtx", "--target", "rtx:sm86")
    ran = cli("submit", write_model(tmp_path / "m.onnx"), *DIM, *targets, "--name", name, "-o", "deep/out")
    assert sorted(os.listdir("deep/out")) == ["red-b-2J-x-rtx", "red-b-2J-x-rtx-sm86"]  # noqa: PTH208
    for text in (ran.out, ran.err, cli("jobs").out, cli("status", name).out):
        assert "../[red]<b>\\x1b[2J" in text
        assert "\x1b" not in text
    assert shlex.split(farm.job(name).command())[-1] == name


def test_a_store_that_cannot_take_the_model_queues_nothing(tmp_path):
    model = write_model(tmp_path / "m.onnx", width=1024)
    farm = Farm()
    assert farm.jobs() == []
    ran = subprocess.run(
        [sys.executable, "-m", "farm", "submit", model, *DIM],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
    )
    assert (ran.returncode, farm.jobs()) == (3, [])
    assert "File too large" in ran.stderr
    assert "farm gc" in ran.stderr
    assert list((farm.settings.home / "store").glob("*/*")) == []


def test_status_and_a_cached_submit_load_no_heavy_library(farm, cli, tmp_path):
    model = write_model(tmp_path / "light.onnx")
    for _ in range(2):
        cli("submit", model, *DIM)
    for arguments in (["status", "light"], ["submit", model, *DIM]):
        command = [sys.executable, "-X", "importtime", "-m", "farm", *arguments]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        loaded = {line.rpartition("|")[2].strip() for line in lines}
        assert ("sqlalchemy" in loaded, "urllib3" in loaded) == (
            not farm.settings.url,
            bool(farm.settings.url),
        )
        assert not loaded & {"numpy", "onnx", "tensorrt_rtx", "alembic", "celery", "rich"}


@pytest.mark.parametrize("command", ["submit", "check"])
def test_trtexecs_flags_are_answered_with_the_farms(cli, command):
    ran = cli(command, "--onnx=m.onnx", "--fp16", "--saveEngine", "m.plan")
    said = " ".join(ran.err.split())
    assert ran.status == 2
    assert all(text in said for text in ("without a flag", "for --fp16, use --precision fp16", "use -o DIR"))


@pytest.mark.parametrize(("command", "advice"), [("submit", "use"), ("check", "drop it here")])
def test_advice_on_a_foreign_flag_suits_the_command(cli, command, advice):
    said = " ".join(cli(command, "m.onnx", "--noTF32", "--saveEngine=m.plan").err.split())
    assert f"for --noTF32, {advice}" in said
    assert f"for --saveEngine, {advice}" in said


def test_a_workspace_that_is_too_small_is_named_as_the_cause(farm, cli, tmp_path):
    model = write_model(tmp_path / "m.onnx", width=32)
    [job] = cli("submit", model, *DIM, "--workspace", "1024", "--fallback", "--json").json
    assert job["error"]["message"] == "the model cannot be built within --workspace, which is 1,024 bytes"


def test_the_command_of_a_job_with_samples_in_memory_gives_its_engine_again(farm, cli, tmp_path):
    samples = [{"x": np.ones((rows, 8), np.float32)} for rows in (1, 3)]
    job = farm.submit(write_model(tmp_path / "m.onnx"), samples=samples, strategy="range").wait()
    [again] = cli(*shlex.split(job.command())[1:], "--json").json
    assert again["cached"]
    assert again["id"] == cli("jobs", "--state", "cached", "--json").json[0]["id"]
