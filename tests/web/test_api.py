import hashlib
import os

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from farm import Farm
from farm.client.direct import DirectBackend
from farm.db import actions, claims, registry
from farm.db.tables import artifacts
from farm.host.digests import hash_file
from farm.records.capabilities import Capabilities, Gpu
from farm.records.results import Artifact, Failure, Toolchain
from farm.settings import Settings
from tests.support.dashboard import ODD, queue_only, serving

H100 = Capabilities(
    toolchains=[Toolchain(flavour="trt", version="10.16", converter=1)],
    gpus=[Gpu(uuid="a", name='H100 "x"\n', capability=90, memory=1)],
)


def get(url, **options):
    return httpx.get(url, trust_env=False, **options)


def samples(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def add_large_file(settings, job, path):
    """One that takes several pieces to send."""
    path.write_bytes(bytes(range(256)) * 100_000)
    file, backend = Artifact.of("part", "large", hash_file(path)), DirectBackend(settings)
    backend.archive.keep({path: file})
    with backend.database.transaction() as connection:
        connection.execute(artifacts.insert().values(build_id=job.report.build, **file.to_json()))
    return file


def test_a_job_is_what_the_client_reports(http, built):
    report = built.job("encoder").report
    for reference in (report.id, report.id[:8], "encoder"):
        assert http.get(f"/api/jobs/{reference}").json() == report.to_json()
    assert http.get("/api/jobs").json() == [job.to_json() for job in built.jobs()]
    assert [job["name"] for job in http.get("/api/jobs?state=failed&target=RTX").json()] == ["refused"]
    assert http.get("/api/jobs", params={"name": ODD}).content.isascii()


def test_a_jobs_page_draws_its_timeline(http, built):
    page = http.get(f"/jobs/{built.job('encoder').id}").text
    assert "Attempt 1" in page and 'class="stage-build"' in page


def test_logs_shapes_and_batches(http, built):
    piece = http.get("/api/jobs/encoder/log").json()
    assert piece["log"] == built.job("encoder").logs() == http.get("/jobs/encoder/log").text
    assert http.get(f"/api/jobs/encoder/log?after={piece['position']}").json() == piece | {"log": ""}
    assert [row["count"] for row in http.get("/api/jobs/encoder/shapes").json()] == [100, 25, 1]
    assert [row["count"] for row in http.get("/api/shape-sets/july%2F..%2Feu").json()] == [90, 10]
    assert [row["name"] for row in http.get("/api/shape-sets").json()] == ["july/../eu", "june"]
    [batch] = http.get("/api/batches").json()
    assert http.get(f"/api/batches/{batch['id']}").json()["jobs"] == {"succeeded": 3, "failed": 1}
    last = http.get(f"/api/batches/{batch['id']}/jobs?limit=3&page=2").json()
    assert [job["name"] for job in last] == ["bundle"]
    assert "/api/jobs/{job}" in http.get("/api/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/jobs/encodr", 404, "did you mean encoder"),
        ("/jobs/%00", 404, "there is no job"),
        ("/batches/batch-", 404, "there is no batch"),
        ("/batches?page=0", 400, "page"),
        ("/batches?page=99999999999999999999", 400, "page"),
        ("/batches?limit=501", 400, "500"),
        ("/nothing", 404, "nothing at this address"),
    ],
)
def test_a_bad_request_is_explained_as_a_page_and_as_json(http, path, status, words):
    page, answer = http.get(path), http.get(f"/api{path}")
    assert (page.status_code, answer.status_code) == (status, status)
    assert words in page.text
    assert words in " ".join(answer.json()["error"].values())


@pytest.mark.parametrize("query", ["state=done", "target=cpu", "name=%00"])
def test_a_bad_filter_is_refused(http, query):
    assert http.get(f"/?{query}").status_code == http.get(f"/api/jobs?{query}").status_code == 400


def test_a_set_that_suits_no_profile_is_still_drawn(http):
    for job, words in (("refused", "has no engine"), ("bundle", "rank")):
        page = http.get("/shapes", params={"name": "june", "job": job})
        assert words in page.text
        assert page.text.count("<circle") == 3


def test_nothing_can_be_written_and_no_other_file_read(http):
    for method in ("POST", "PUT", "DELETE"):
        assert http.request(method, "/api/jobs/encoder").json()["error"]["code"] == "read-only"
    for path in ("/static/..%2Fapp.py", "/api/jobs/encoder/files/..%2F..%2Ffarm.db"):
        assert http.get(path).status_code == 404


def test_each_file_of_a_bundle_downloads_under_its_own_name(http, built):
    files = built.job("bundle").report.artifacts
    answers = [http.get(f"/api/jobs/bundle/files/{file.name}") for file in files]
    assert [hashlib.sha256(answer.content).hexdigest() for answer in answers] == [f.sha256 for f in files]
    assert len({answer.headers["content-disposition"] for answer in answers}) == len(files)


@pytest.mark.servers
def test_a_download_from_s3(copy, tmp_path, s3_store):
    Farm(home=copy.settings.home).adopt_store(force=True)
    file = add_large_file(Settings.load(home=copy.settings.home), copy.job("encoder"), tmp_path / "large")
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    with serving(tmp_path, copy.settings.home, FARM_STORE_URL=s3_store, **variables) as address:
        assert (
            hashlib.sha256(get(f"{address}/api/jobs/encoder/files/large").content).hexdigest() == file.sha256
        )


def test_downloads_that_must_not_arrive(copy, tmp_path):
    database, job = copy.database, copy.job("encoder")
    engine, manifest, *_ = job.report.artifacts
    mismatched = queue_only(database, job.spec, "mismatched")
    outcome = claims.Outcome(failure=Failure(code="mismatch", message="y differs"), artifacts=[engine])
    claims.finish(database, claims.claim(database, mismatched, "w", 60), outcome, claims.Progress())

    rotten = add_large_file(copy.settings, job, tmp_path / "large")
    with database.transaction() as connection:
        renamed = update(artifacts).where(artifacts.c.sha256 == manifest.sha256)
        connection.execute(renamed.values(name='../a"\rX: é.json'))
    for blob in (engine, rotten):
        [path] = copy.settings.home.glob(f"store/**/*{blob.sha256[8:]}")
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[:-1] + b"?")

    with serving(tmp_path, copy.settings.home) as address:
        refused = get(f"{address}/api/jobs/mismatched/files/model.plan")
        assert (refused.status_code, refused.json()["error"]["code"]) == (404, "mismatch")
        assert "model.plan" not in get(f"{address}/jobs/{mismatched}").text
        assert get(f"{address}/api/jobs/encoder/files/model.plan").json()["error"]["code"] == "damaged"
        with pytest.raises(httpx.RemoteProtocolError):
            get(f"{address}/api/jobs/encoder/files/large")
        odd = get(f"{address}/api/jobs/encoder/files/..%2Fa%22%0DX:%20%C3%A9.json")
        assert odd.headers["content-disposition"].endswith("filename*=UTF-8''a-X-%C3%A9.json")


def test_totals_as_metrics(http, built):
    found = samples(http.get("/metrics").text)
    outcomes = [found["farm_jobs_total", outcome] for outcome in ("built", "cached", "failed", "cancelled")]
    assert outcomes == [3, 1, 1, 0]
    assert (
        found["farm_cache_hits_total",] == found["farm_failures_total", built.job("refused").error.code] == 1
    )
    assert found["farm_cache_saved_seconds_total",] > 0
    assert found["farm_stage_seconds_count", "build"] == 2
    assert found["farm_stage_seconds_sum", "build"] > 0
    assert found["farm_queue_depth", "rtx"] == found["farm_workers", "active"] == 0


@pytest.mark.parametrize("kind", ["embedded", pytest.param("fleet", marks=pytest.mark.servers)])
def test_a_busy_farm_is_shown_and_left_alone(built, tmp_path, request, kind):
    servers = {"FARM_DATABASE_URL": "postgres_url", "FARM_BROKER_URL": "redis_url"} if kind == "fleet" else {}
    variables = {name: request.getfixturevalue(fixture) for name, fixture in servers.items()}
    farm = Farm(database_url=variables.get("FARM_DATABASE_URL"))
    database, spec = farm.database, built.job("encoder").spec
    batch = actions.create_batch(database, "nightly")
    targets = ["trt:sm90", "trt:sm90", "trt:sm90", "rtx"]
    jobs = [queue_only(database, spec, f"job{n}", target, batch) for n, target in enumerate(targets)]
    claims.claim(database, jobs[0], "gpu-host", 600)
    registry.check_in(database, "gpu-host", H100, 2, None, False, 600)
    registry.check_in(database, "ill-host", H100, 2, None, False, 600, '<b>no "room"')

    with serving(tmp_path, farm.settings.home, **variables) as address:
        found = samples(get(f"{address}/metrics").text)
        for path in ("/?name=job&target=rtx", f"/batches/{batch}", f"/jobs/{jobs[0]}", f"/jobs/{jobs[3]}"):
            assert get(address + path).status_code == 200
        assert "1 running" in get(f"{address}/batches").text
        assert [worker["running"] for worker in get(f"{address}/api/workers").json()] == [1, 0]
        assert "&lt;b&gt;no" in get(address).text
        states = [job["state"] for job in get(f"{address}/api/jobs").json()]

    names = ("farm_queue_depth", "farm_builds_running", "farm_queue_unserved")
    assert [found[name, "trt:sm90"] for name in names] == [2, 1, 0]
    assert [found[name, "rtx"] for name in names] == [1, 0, 1]
    assert found["farm_queue_age_seconds", "trt:sm90"] > found["farm_queue_age_seconds", "rtx"] > 0
    assert (found["farm_workers", "active"], found["farm_gpus", H100.gpus[0].name]) == (1, 1)
    assert (found["farm_workers", "sick"], found["farm_worker_slots",]) == (1, 2)
    assert any(key[0] == "farm_worker_fault" and '<b>no "room"' in key for key in found)
    assert states == ["queued", "queued", "queued", "running"]
    assert not (farm.settings.home / "pools").exists()
