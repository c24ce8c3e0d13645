import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sqlalchemy import update

from farm import FarmError
from farm.db import blobs
from farm.db.tables import builds
from farm.store import open_store
from tests.support.embedded import write_model
from tests.support.tasks import CORPUS

DIMS = {"batch": (1, 2, 4)}


def built(farm, model, **options):
    report = farm.submit(model, **{"dims": DIMS} | options).wait().report
    assert report.state == "succeeded", report.error
    return report


def engine_of(farm, report):
    return open_store(farm.settings).path(next(a for a in report.artifacts if a.kind == "engine"))


def stages(report):
    return [stage.name for attempt in report.history for stage in attempt.stages]


def test_the_same_request_is_answered_from_the_store_under_any_file_name(farm, tmp_path):
    first = built(farm, write_model(tmp_path / "a.onnx"))
    again = farm.submit(shutil.copy(tmp_path / "a.onnx", tmp_path / "b.onnx"), dims=["batch=1:2:4"]).report
    assert (first.cached, first.attempts) == (False, 1)
    assert (again.state, again.cached, again.attempts, again.artifacts) == (
        "succeeded",
        True,
        0,
        first.artifacts,
    )


def test_each_option_that_decides_the_engine_builds_anew(farm, tmp_path):
    model = write_model(tmp_path / "m.onnx")
    changes = [
        {},
        {"dims": {"batch": (1, 2, 5)}},
        {"target": "rtx:sm89"},
        {"tf32": False},
        {"workspace": "1G"},
    ]
    changes += [{"optimization_level": 1}, {"precision": "fp16"}]
    assert [built(farm, model, **change).cached for change in changes] == [False] * len(changes)
    assert built(farm, model, name="other", priority=0, timeout=99, verify="off").cached
    forced = built(farm, model, force=True)
    assert (forced.cached, built(farm, model).build) == (False, forced.build)


@pytest.mark.parametrize("external", [False, True])
def test_one_changed_weight_builds_anew(farm, tmp_path, external):
    model = write_model(tmp_path / "m.onnx", width=64, external=external)
    built(farm, model)
    weights = tmp_path / "weights.bin" if external else model
    before, content = weights.stat(), bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not built(farm, model).cached


def test_an_engine_of_another_tensorrt_version_is_no_hit(farm, tmp_path):
    model = write_model(tmp_path / "m.onnx")
    old = built(farm, model)
    with farm.database.transaction() as connection:
        result = {"toolchain": old.toolchain.to_json() | {"version": "1.0.0"}}
        connection.execute(
            update(builds).where(builds.c.id == old.build).values(result=result, engine_key="old")
        )
    assert not built(farm, model).cached


def test_new_samples_and_a_pinned_version_reuse_the_engine(farm, tmp_path):
    model = write_model(tmp_path / "m.onnx")
    first = built(farm, model, verify="off")
    sampled = built(farm, model, samples=[{"x": np.ones((3, 8), np.float32)}])
    pinned = built(farm, model, target=f"rtx@{first.toolchain.version}")
    for report in (sampled, pinned):
        assert report.cached
        assert stages(report) == ["download", "convert", "plan", "verify", "upload"]
        assert (engine_of(farm, report), report.built_at) == (engine_of(farm, first), first.built_at)


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_bytes(b"x" * path.stat().st_size), lambda path: path.unlink()]
)
def test_a_damaged_engine_is_never_handed_out_and_is_built_again(farm, tmp_path, damage):
    model = write_model(tmp_path / "m.onnx")
    damage(engine_of(farm, built(farm, model)))
    second = built(farm, model)
    assert not second.cached

    damage(engine_of(farm, second))
    with pytest.raises(FarmError, match="submit the model again"):
        farm.job(second.id).fetch(tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []
    assert (farm.job(built(farm, model).id).fetch(tmp_path / "out") / "model.plan").stat().st_size > 1000


def test_fetch_replaces_only_the_files_that_differ(farm, tmp_path):
    job = farm.job(built(farm, write_model(tmp_path / "m.onnx")).id)
    plan, manifest = job.fetch(tmp_path) / "model.plan", tmp_path / "manifest.json"
    engine, inode = plan.read_bytes(), manifest.stat().st_ino
    plan.write_bytes(bytes(len(engine)))
    job.fetch(tmp_path)
    assert (plan.read_bytes(), manifest.stat().st_ino) == (engine, inode)


def test_an_old_engine_that_rotted_without_a_write_is_caught_when_it_is_fetched(farm, tmp_path):
    report = built(farm, write_model(tmp_path / "m.onnx"))
    [engine] = [artifact for artifact in report.artifacts if artifact.kind == "engine"]
    engine_of(farm, report).write_bytes(bytes(engine.bytes))
    os.utime(engine_of(farm, report), (0, 0))
    blobs.set_stamps(farm.database, {engine.sha256: open_store(farm.settings).stamp(engine)})
    with pytest.raises(FarmError, match="does not match its digest"):
        farm.job(report.id).fetch(tmp_path / "out")


def test_a_damaged_model_is_stored_again(farm, tmp_path):
    model = write_model(tmp_path / "m.onnx")
    stored = open_store(farm.settings).path(farm.job(built(farm, model).id).spec.model.files["model.onnx"])
    stored.write_bytes(b"rot")
    assert not built(farm, model, tf32=False).cached
    assert stored.read_bytes() == model.read_bytes()


def test_a_model_is_converted_once_for_all_its_targets(farm, tmp_path):
    request = {"model": write_model(tmp_path / "m.onnx"), "dims": DIMS, "precision": "fp16"}
    batch = farm.submit_batch(
        request | {"target": target} for target in ("rtx:sm86", "rtx:sm89", "rtx:sm120")
    ).wait()
    assert [(report.state, report.cached) for report in batch.reports] == [("succeeded", False)] * 3
    assert sum("using the conversion of an earlier build" in job.logs() for job in batch) == 2
    converted = {
        (folder / "converted.onnx").read_bytes() for folder in batch.fetch(tmp_path, onnx=True).values()
    }
    assert len(converted) == 1


def test_no_tf32_does_not_take_the_conversion_of_a_build_with_it(farm, tmp_path):
    model = write_model(tmp_path / "m.onnx")
    repairs = [{repair.name for repair in built(farm, model, tf32=tf32).repairs} for tf32 in (True, False)]
    assert ["full-products" in names for names in repairs] == [False, True]


def test_commands_that_start_at_once_on_a_new_home_cause_one_build(tmp_path):
    case = CORPUS / "external-data"
    command = [sys.executable, "-m", "farm", "submit", case / "model.onnx", "--dim", "n=1:2:4"]
    clients = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    outputs = [client.communicate()[0] for client in clients]
    assert [client.returncode for client in clients] == [0] * 4
    assert sum("from the cache" in output for output in outputs) == 3
