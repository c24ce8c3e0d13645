"""What the server says of retried, lost and oddly named jobs, on both databases."""

import pytest
from sqlalchemy import update

from farm import Farm
from farm.db import actions, claims
from farm.db.tables import attempts, builds, jobs
from farm.records.results import Failure
from tests.support.history import end_job, finished_job, queue_job
from tests.support.remote import Served

HOUR = 3600


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def served(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("truth") / "home"
    url = f"sqlite:///{home}/farm.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres_server").new_database()
    with Served(Farm(home=home, database_url=url)) as served:
        yield served
    served.farm.database.close()


@pytest.fixture
def get(served):
    return lambda path, **query: (
        served.request(None, "GET", path, params=query or None).raise_for_status().json()
    )


def named(served, name, **columns):
    job = finished_job(served.farm)
    served.farm.database.write(update(jobs).where(jobs.c.id == job.id).values(name=name, **columns))
    return job.id


def an_hour_earlier(database):
    for table in (jobs, builds, attempts):
        times = [column for column in table.c if column.name.endswith("_at")]
        database.write(update(table).values({column: column - HOUR for column in times}))


def test_a_retried_job_counts_once_and_its_pause_is_no_part_of_its_time(served, get):
    farm, before = served.farm, get("/api/overview")["jobs"]
    batch = actions.create_batch(farm.database, "nightly", 1)
    job = end_job(farm, queue_job(farm, batch), fails=True)
    an_hour_earlier(farm.database)
    actions.retry(farm.database, job.id, 3, None)
    assert get(f"/api/jobs/{job.id}")["seconds"] < HOUR / 2
    end_job(farm, job)

    report, summary = get(f"/api/jobs/{job.id}"), get(f"/api/batches/{batch}")
    assert (report["attempts"], len(report["pauses"]), 0 <= report["seconds"] < HOUR / 2) == (2, 1, True)
    assert (summary["size"], summary["jobs"]) == (1, {"succeeded": 1})
    assert get("/api/overview")["jobs"] == before | {"built": before["built"] + 1}
    assert "1 h" not in served.request(None, "GET", f"/jobs/{job.id}").text.partition('id="timeline"')[2]
    assert "farm_retries_total 1.0" in served.request(None, "GET", "/metrics").text


def test_a_build_that_is_tried_again_waits_only_since_its_last_attempt(served, get):
    database, job = served.farm.database, queue_job(served.farm)
    held = claims.claim(database, job.id, "w", 60)
    an_hour_earlier(database)
    outcome = claims.Outcome(failure=Failure(code="machine", message="no room"), is_excused=True)
    claims.finish(database, held, outcome, claims.Progress())

    [queue] = get("/api/overview")["queues"]
    actions.cancel(database, job.id)
    assert (queue["queued"], queue["oldest_seconds"] < HOUR / 2) == (1, True)


def test_a_job_whose_worker_died_does_not_show_as_running(served, get):
    database = served.farm.database
    batch = actions.create_batch(database, "nightly", 2)
    lost, alive = (queue_job(served.farm, batch, place).id for place in range(2))
    claims.claim(database, lost, "dead", -1), claims.claim(database, alive, "alive", 60)

    report, [queue] = get(f"/api/jobs/{lost}"), get("/api/overview")["queues"]
    assert (report["state"], report["stage"], report["history"][0]["error"]["code"]) == (
        "queued",
        None,
        "worker-lost",
    )
    assert (queue["queued"], queue["running"]) == (1, 1)
    assert get(f"/api/batches/{batch}")["jobs"] == {"queued": 1, "running": 1}
    for path in ("/api/jobs", f"/api/batches/{batch}/jobs"):
        assert [[job["id"] for job in get(path, state=state)] for state in ("queued", "running")] == [
            [lost],
            [alive],
        ]
    assert not (served.farm.settings.home / "pools").exists()
    actions.cancel(database, lost), actions.cancel(database, alive)


def test_cached_jobs_can_be_filtered(served, get):
    batch = actions.create_batch(served.farm.database, "nightly", 2)
    cached, _ = named(served, "hit", cached=True, batch_id=batch), named(served, "miss", batch_id=batch)
    for path in ("/api/jobs", f"/api/batches/{batch}/jobs"):
        assert [job["id"] for job in get(path, state="cached")] == [cached]


@pytest.mark.parametrize(
    ("name", "address"),
    [("org/bert", "org/bert"), ("org/gpt", "org%2Fgpt"), ("org/log", "org%2Flog"), ("50%2F\n", "50%252F%0A")],
)
def test_a_name_with_a_slash_has_an_address(served, get, name, address):
    job_id = named(served, name)
    assert get(f"/api/jobs/{address}")["id"] == job_id
    assert (get(f"/api/jobs/{address}/log")["log"], get(f"/api/jobs/{address}/shapes")) == ("", [])
    assert len(served.request(None, "GET", f"/api/jobs/{address}/files/model.plan").content) == 1000
    assert (
        served.request(None, "GET", f"/jobs/{address}?x=seq").headers["location"] == f"/jobs/{job_id}?x=seq"
    )
    assert served.request(None, "GET", f"/jobs/{address}/log").status_code == 200


def test_search_minds_no_case_and_finds_ids(served, get):
    plain, accented = named(served, "ResNet_50"), named(served, "Écran-Größe (v2)", submitter="Zoë")

    def found(**query):
        return [job["id"] for job in get("/api/jobs", **query)]

    assert found(search="resnet") == found(search="RES*_50") == found(name="res*") == [plain]
    assert found(search="écran-gRÖßE (") == found(search="é*grö*)") == found(submitter="Zoë") == [accented]
    assert found(search=plain) == found(search=f" {plain[:8].upper()}") == [plain]
    assert found(search="res%") == found(search="ècran") == found(name="resnet_50") == []


def test_head_is_answered_as_get_is_without_the_body(served):
    job_id = named(served, "head")
    for path in (
        "/",
        f"/jobs/{job_id}",
        "/api/jobs",
        "/api/jobs/head/files/model.plan",
        "/static/live.js",
        "/no",
    ):
        head, got = (served.request(None, method, path) for method in ("HEAD", "GET"))
        assert (head.status_code, head.content) == (got.status_code, b""), path
        assert head.headers["content-type"] == got.headers["content-type"], path
    assert served.request(None, "HEAD", "/api/jobs/head/files/model.plan").headers["content-length"] == "1000"
