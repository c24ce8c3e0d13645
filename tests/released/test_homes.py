"""What a release stored opens whole, on SQLite and from a PostgreSQL dump."""

import json
import shutil

import pytest

from farm import AccessError, Engine, Farm, InputError
from farm.client.repeating import repeat_order
from farm.records.orders import blobs_in
from tests.released.compatibility import assert_kept
from tests.released.home import RELEASES, Home, digests_in
from tests.support.remote import Served

pytestmark = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def home(request, release, tmp_path):
    postgres = request.getfixturevalue("postgres_server") if request.param == "postgresql" else None
    return Home.unpack(release, tmp_path, postgres)


def test_commands_print_what_the_release_printed(home):
    printed = home.printed
    assert {job["state"] for job in printed["jobs"].values()} == {"succeeded", "failed", "cancelled"}
    for arguments, said in printed["commands"]:
        assert_kept({" ".join(arguments): said}, {" ".join(arguments): home.json(*arguments)})
    with home.farm() as farm:
        assert_kept(printed["specs"], {name: farm.job(name).spec.to_json() for name in printed["jobs"]})
    for name, job in printed["jobs"].items():
        shown = home.run("status", name)
        assert (shown.status, job["id"] in shown.out) == (0, True), shown.err


def test_the_server_answers_as_the_release_did(home):
    printed = home.printed
    batch = printed["jobs"]["batch-half"]["batch"]
    with home.served() as client:
        assert_kept(printed["routes"], {route: client.get(route).json() for route in printed["routes"]})
        assert set(printed["totals"]) <= set(client.get("/metrics").text.splitlines())
        pages = {f"/jobs/{job['id']}": name for name, job in printed["jobs"].items()}
        pages |= {"/": "repaired", f"/batches/{batch}": "batch-failed", "/shapes?name=traffic": "pinned"}
        for page, text in pages.items():
            assert text in client.get(page).raise_for_status().text, page
        assert (
            client.get("/api/jobs/built/files/model.plan").content
            == (home.folder / "fetched/built/model.plan").read_bytes()
        )


def test_fetch_gives_the_same_files(home):
    for name, files in home.printed["files"].items():
        home.json("fetch", name, "-o", f"out/{name}", *([] if name == "bundled" else ["--onnx"]))
        assert digests_in(home.folder / "out" / name) == files, name


def test_old_jobs_are_nobodys_and_can_be_repeated_with_a_token(home):
    secret = home.json("token", "create", "alice")["token"]
    with home.farm() as operator, Served(operator) as served:
        job = Farm(url=served.url, token=secret).job("built")
        assert (job.report.submitter, job.report.pauses) == (None, ())
        assert job.command() == f"farm submit --repeat {job.id} --name built"
        with pytest.raises(AccessError, match="belongs to the operator"):
            job.pin()
        order, _ = repeat_order(served.backend, job.id, {})
        assert order.spec == job.spec
        assert served.backend.archive.lacking([blob for _, blob in blobs_in(order.spec)]) == []


def test_an_engine_is_exported(home):
    [model] = home.json("export", "triton", "built", "-o", "repository")
    exported = digests_in(home.folder / "repository" / "built")
    assert exported[f"{model['version']}/model.plan"] == home.printed["files"]["built"]["model.plan"]
    assert "config.pbtxt" in exported


def test_gc_spares_the_pinned_job_and_its_files(home):
    jobs = home.printed["jobs"]
    unpinned = {job["id"] for job in jobs.values() if not job["pinned"]}
    assert home.json("gc", "--dry-run")["jobs"] == []
    assert set(home.json("gc", "--max-size", "1KB", "--dry-run")["jobs"]) == unpinned
    assert len(home.json("jobs")) == len(jobs)
    assert home.json("gc", "--max-size", "1KB")["freed_bytes"] > 0
    assert [job["name"] for job in home.json("jobs")] == ["pinned"]
    home.json("fetch", "pinned", "-o", "out", "--onnx")
    assert digests_in(home.folder / "out") == home.printed["files"]["pinned"]


def test_old_jobs_are_retried_and_old_work_is_reused(home):
    jobs, submits = home.printed["jobs"], home.printed["submits"]
    shutil.move(home.folder / "models", home.folder / "away")  # a retry has only the store
    failed, built = home.json("retry", "failed", "cancelled", status=1)
    shutil.move(home.folder / "away", home.folder / "models")
    assert (failed["id"], failed["error"]["code"]) == (jobs["failed"]["id"], jobs["failed"]["error"]["code"])
    assert_kept(jobs["failed"]["history"], failed["history"][:-1])
    assert (built["id"], built["state"]) == (jobs["cancelled"]["id"], "succeeded")

    [new] = home.json("submit", *submits["repaired"], "--rtol", "0.05")
    assert (new["state"], new["id"] in {job["id"] for job in jobs.values()}) == ("succeeded", False)
    old = jobs["repaired"]
    if any(new["toolchain"][part] != old["toolchain"][part] for part in ("converter", "version")):
        assert not new["cached"]
        assert new["built_at"] != old["built_at"]
        return
    # Only the check is new, so the keys of the conversion and the engine must find the old ones.
    assert "using the conversion of an earlier build" in home.json("logs", new["id"])["log"]
    assert (new["built_at"], _engines(new)) == (old["built_at"], _engines(old))
    for name in ("built", "pinned", "repaired", "bundled"):
        [again] = home.json("submit", *submits[name])
        assert (again["cached"], again["build"]) == (True, jobs[name]["build"]), name


@pytest.mark.parametrize("name", ["built", "bundled"])
def test_a_fetched_folder_is_read(release, name, tmp_path):
    folder = Home.unpack(release, tmp_path).folder / "fetched" / name
    manifest = json.loads((folder / "manifest.json").read_bytes())
    try:
        with Engine.load(folder) as engine:
            assert_kept(manifest["inputs"], [tensor.to_json() for tensor in engine.inputs])
    except InputError as error:  # each of these comes after the manifest and the files are checked
        assert error.code in ("no-gpu", "wrong-gpu", "wrong-version"), error


def test_a_fetch_clears_an_old_bundle_by_its_manifest(release, tmp_path):
    home = Home.unpack(release, tmp_path)
    home.json("fetch", "built", "-o", "fetched/bundled")
    assert digests_in(tmp_path / "fetched/bundled") == digests_in(tmp_path / "fetched/built")


def _engines(job):
    return [artifact["sha256"] for artifact in job["artifacts"] if artifact["kind"] == "engine"]
