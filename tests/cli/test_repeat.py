"""The lines that repeat a job, or mend its coverage, are tested by running them."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest

from farm.db import queries
from farm.records.profile import first_fit
from tests.support.embedded import write_model


def run_elsewhere(cli, monkeypatch, line):
    Path("elsewhere").mkdir(exist_ok=True)
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        [job] = cli(*shlex.split(line)[1:], "--json").json
    return job


def rows(*sizes):
    return [{"shapes": {"x": [size, 8]}, "count": 10} for size in sizes]


def test_a_jobs_line_is_a_cache_hit_from_any_folder_and_keeps_its_flags(farm, cli, monkeypatch):
    write_model(Path("models/m.onnx"))
    np.savez("a sample.npz", x=np.ones((3, 8), np.float32))
    options = {"samples": "a sample.npz", "strategy": "range", "workspace": "1G", "target": "rtx"}
    built = farm.submit("models/m.onnx", **options).wait()
    job = farm.submit("models/m.onnx", **options, verify="off", priority=2, timeout=90.5, name="-odd name")

    again = run_elsewhere(cli, monkeypatch, line := job.command())
    assert (again["attempts"], again["build"], again["name"], again["priority"]) == (
        0,
        built.report.build,
        "-odd name",
        2,
    )
    assert all(
        words in line for words in ("/models/m.onnx", "--verify off", "--timeout 90.5", "--strategy range")
    )
    assert farm.job(again["id"]).command() == line

    not_utf8 = Path("models/m.onnx").rename(os.fsdecode(b"caf\xe9.onnx"))
    assert run_elsewhere(cli, monkeypatch, farm.submit(not_utf8, **options).command())["name"] == "caf\\udce9"
    assert cli("submit", "--repeat", job.id, "-o", "out").status == 0
    assert Path("out/model.plan").exists()
    for flags in (["--precision", "fp16"], ["--target", "rtx"], ["other.onnx"]):
        assert "a repeat has the job's own" in cli("submit", "--repeat", job.id, *flags).err


def test_a_job_whose_flags_could_not_repeat_it_is_named_instead(farm, cli, monkeypatch, tmp_path):
    models = [write_model(Path("a.onnx")), write_model(Path("b.onnx"), batch="rows")]
    shared = cli("submit", *models, "--dim", "batch=2", "--dim", "rows=3", "--json").json[0]["id"]
    farm.shape_sets.add(tmp_path.name, [*rows(2) * 20, {"shapes": {"x": [5]}}])
    from_set = farm.submit("a.onnx", shape_set=tmp_path.name).wait().id
    farm.shape_sets.add(tmp_path.name, rows(7))
    in_memory = farm.submit("a.onnx", samples=[{"x": np.ones((2, 8), np.float32)}]).wait().id

    assert [seen.shapes for seen in queries.asked(farm.database, from_set).left_out] == [{"x": (5,)}]
    for job in map(farm.job, (shared, from_set, in_memory)):
        again = run_elsewhere(cli, monkeypatch, job.command())
        assert (again["cached"], again["attempts"], again["build"]) == (True, 0, job.report.build)


@pytest.mark.parametrize("old", [{"samples": "old.jsonl"}, {"dims": {"batch": (1, 4, 16)}}])
def test_the_line_that_mends_drift_keeps_the_old_traffic(farm, cli, monkeypatch, tmp_path, old):
    Path("old.jsonl").write_text("\n".join(map(json.dumps, rows(1, 2, 3, 16))))
    sets = {f"{tmp_path.name}-{size}": size for size in (40, 64)}
    for name, size in sets.items():
        farm.shape_sets.add(name, rows(size))
    flags = [word for name in sets for word in ("--shape-set", name)]
    job = farm.submit(write_model(Path("m.onnx")), **old, verify="off").wait()

    found = cli("shapes", "coverage", job.id, *flags, "--json").json
    assert (found["requests"], found["coverage"]) == (20, 0)
    mended = farm.job(run_elsewhere(cli, monkeypatch, found["command"])["id"]).report
    sizes = [*(range(1, 17) if "dims" in old else (1, 2, 3, 16)), 40, 64]
    assert [size for size in sizes if first_fit(mended.profiles, {"x": (size, 8)}, {}) is None] == []
    assert cli("shapes", "plan", "m.onnx", *flags, "--json").json["requests"] == 20
