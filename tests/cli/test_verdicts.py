"""What a user sees of a mismatch, a cure and a check that was not met, and what the cache makes of them."""

import json
import shlex
from pathlib import Path

import pytest
from sqlalchemy import update

from farm import JobFailedError, Manifest
from farm.cli.job_views import show_result
from farm.client.direct import DirectBackend
from farm.db.tables import builds
from farm.records.request import Request
from farm.records.results import RULES, Failure, OutputError, Verification
from farm.submit.batch_file import read_batch_file
from farm.submit.preparation import Preparer
from tests.support.comparing import write_overflowing
from tests.support.embedded import write_model


@pytest.fixture
def overflowing(tmp_path):
    return write_overflowing(tmp_path / "overflowing.onnx")


def set_result(farm, report, **changes):
    result = json.loads(report.model_dump_json()) | changes
    farm.database.write(update(builds).where(builds.c.id == report.build).values(result=result))


def test_a_mismatch_names_its_culprit_and_gives_a_reproducer(cli, farm, overflowing, monkeypatch):
    ran = cli("submit", overflowing, "--precision", "fp16", "--no-heal")
    job = farm.job("overflowing")

    assert ran.status == 1 and "y: mismatch" in ran.out and "\n  culprit " in ran.out
    assert f"farm fetch {job.id} --reproducer" in ran.out
    assert "--no-heal" in job.command()
    assert "reproducer" not in {path.name for path in job.fetch("wrong", allow_mismatch=True).iterdir()}
    assert cli("fetch", job.id, "--reproducer", "-o", "out").status == 0
    assert [path.name for path in Path("out").iterdir()] == ["reproducer"]
    monkeypatch.chdir("out/reproducer")
    again = cli(*shlex.split(Path("README.txt").read_text().splitlines()[-1])[1:])
    assert again.status == 1 and "does not match" in again.out


def test_a_healed_job_shows_its_cure_and_replaces_the_wrong_engine(cli, farm, overflowing):
    unchecked = farm.submit(overflowing, precision="fp16", verify="off").wait()
    first = (unchecked.fetch("first", onnx=True) / "converted.onnx").read_bytes()

    job = farm.submit(overflowing, precision="fp16").wait()

    shown = cli("status", job.id).out
    for words in (
        "\n  cure ",
        "nodes run in fp32",
        "y: passed, error ",
        ", tolerance ",
        " locate ",
        " heal ",
    ):
        assert words in shown
    folder = job.fetch("healed", onnx=True)
    assert (folder / "converted.onnx").read_bytes() != first and not (folder / "healed").exists()
    assert cli("compare", overflowing, folder / "converted.onnx", "--precision", "fp16").status == 0
    assert cli("compare", overflowing, folder).status == 0
    with pytest.raises(JobFailedError, match="has no reproducer: it was healed"):
        job.fetch("none", reproducer=True)

    assert farm.submit(overflowing, precision="fp16", verify="off").report.build == job.report.build
    other = farm.submit(overflowing, precision="fp16", heal=False).wait()
    assert other.error.code == "mismatch" and "using the engine of an earlier build" not in other.logs()


def test_no_heal_in_a_batch_file_and_with_no_verification(cli, overflowing, tmp_path):
    (tmp_path / "farm.yaml").write_text("models:\n  - {model: overflowing.onnx, heal: false}\n")

    [entry] = read_batch_file(tmp_path / "farm.yaml")
    ran = cli("submit", overflowing, "--no-heal", "--verify", "off")

    assert Request.of(entry.options).verify_options().heal is False
    assert ran.status == 2 and "--no-heal has no effect" in ran.err


def test_only_a_pass_on_a_gpu_under_todays_rules_answers_require(farm, tmp_path):
    model = write_model(tmp_path / "m.onnx", batch=2)
    report = farm.submit(model, target="rtx").wait().report
    request = Request.of({"model": model, "target": "rtx", "verify": "require"})
    prepared = Preparer(farm.settings, tmp_path, lambda name: ()).prepare(request)

    def is_hit(**fields):
        set_result(
            farm, report, verification={"level": "engine", "outcome": "passed", "rules": RULES} | fields
        )
        return DirectBackend(farm.settings).new_lookup().cached_build(prepared.spec) is not None

    assert is_hit()
    assert not any((is_hit(outcome="not-compared"), is_hit(rules=1), is_hit(level="graph")))
    assert farm.submit(model, target="rtx", heal=False).report.build == report.build


def test_a_job_that_fails_require_shows_its_record_and_old_records_show_too(farm, tmp_path, capsys):
    report = farm.submit(write_model(tmp_path / "m.onnx", batch=2)).wait().report
    failed = {"state": "failed", "artifacts": (), "error": Failure(code="not-compared", message="unmet")}

    def shown(outcome, output, **changes):
        check = Verification(level="engine", outcome=outcome, reason="chaos", outputs=(output,))
        show_result(report.model_copy(update={"verification": check, **changes}), None)
        return capsys.readouterr().out

    open_ = OutputError(name="y", passed=False, outcome="not-compared", error=0.5, noise=0.4, tolerance=1)
    assert "y: not compared, error 0.5, noise 0.4, tolerance 1" in shown("not-compared", open_, **failed)
    assert "y: passed, largest difference 0.01" in shown("passed", OutputError(name="y", max_abs_error=0.01))
    assert "y: mismatch" in shown("mismatch", OutputError(name="y", passed=False))
    assert "y: not compared" in shown("not-compared", OutputError(name="y", passed=True))


def test_an_unspecialized_engine_has_format_2_and_is_served_only_through_engine(cli, farm, tmp_path):
    job = farm.submit(write_model(tmp_path / "m.onnx"), dims={"batch": (1, 2, 4)}).wait()
    path = job.fetch("out") / "manifest.json"
    plain = Manifest.read(path)

    Manifest(**dict(plain) | {"specialize": False}).write(path)
    set_result(farm, job.report, specialize=False)

    assert (plain.format_version, json.loads(path.read_text())["format_version"]) == (1, 2)
    assert Manifest.read(path).specialize is False
    ran = cli("export", "triton", job.id, "-o", "repository", "--backend", "tensorrt")
    assert ran.status == 2 and "without specialized kernels" in ran.err
    [model] = cli("export", "triton", job.id, "-o", "repository", "--json").json
    assert model["backend"] == "python" and "without specialized kernels" in model["backend_reason"]
