"""A batch tells its true result, whatever became of its submitter and its jobs."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import text

from farm.client.direct import DirectBackend
from farm.db import actions
from farm.host import locks
from farm.web.app import make_app
from tests.released.home import Home
from tests.support.embedded import write_model
from tests.support.fleet import until
from tests.support.history import DATABASES, end_job, own_farm, queue_job

KILLED_AFTER_ONE_JOB = """
import os
from farm.cli import main
from farm.client.opening import open_backend
kind = type(open_backend())
kind.place = lambda *order, place=kind.place: place(*order) and os.kill(os.getpid(), 9)
main()
"""


@pytest.fixture(params=DATABASES)
def farm(request, monkeypatch):
    monkeypatch.setenv("FARM_LEASE_SECONDS", "2")
    return own_farm(request, monkeypatch)


def new_batch(farm, size, queued=None):
    batch = actions.create_batch(farm.database, "nightly", size)
    return batch, [queue_job(farm, batch, place) for place in range(queued or size)]


def served(farm, address):
    client = TestClient(make_app(DirectBackend(farm.settings)), base_url="http://localhost")
    return client.get(address, auth=("", farm.settings.token or "")).raise_for_status()


def is_held(farm):
    return farm.database.column(text("SELECT id FROM holds"))


def test_a_batch_whose_submitter_was_killed_is_incomplete(farm, cli, tmp_path):
    models = [write_model(tmp_path / f"{name}.onnx", batch=1) for name in "abc"]
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_ONE_JOB, "submit", *models])
    assert killed.returncode == -signal.SIGKILL
    batch = farm.jobs()[0].batch

    ran = cli("wait", batch)
    assert ran.status == 1
    assert "1 built, 0 cached, 0 failed, 2 missing" in ran.out
    assert "2 of the 3 jobs" in ran.err
    for command in (("wait", batch, batch), ("retry", batch), ("fetch", batch, "-o", "out")):
        assert cli(*command, "--json").status == 1
    assert len(list(tmp_path.glob("out/*/model.plan"))) == 1
    summary = farm.batch(batch).wait().summary
    assert (summary.state, summary.size, summary.jobs) == ("incomplete", 3, {"succeeded": 1, "missing": 2})
    assert served(farm, f"/api/batches/{batch}").json() == summary.to_json()
    assert all("2 missing" in served(farm, page).text for page in ("/", "/batches", f"/batches/{batch}"))


def test_a_batch_stays_failed_when_gc_takes_its_failed_job(farm, cli):
    batch, (failed, built) = new_batch(farm, 2)
    handle = farm.batch(batch)
    end_job(farm, failed, fails=True)
    end_job(farm, built).pin()
    assert farm.gc(older_than=0).jobs == (failed.id,)

    ran = cli("wait", batch)
    assert (ran.status, "1 built, 0 cached, 1 failed" in ran.out, "farm gc" in ran.err) == (1, True, True)
    assert "1 failed" in cli("status", batch).out
    assert (handle.wait().state, [report.id for report in handle.reports]) == ("failed", [built.id])
    told = served(farm, f"/api/batches/{batch}").json()
    assert (told["state"], told["jobs"], told["removed"]) == ("failed", {"failed": 1, "succeeded": 1}, 1)
    assert "1 failed" in served(farm, f"/batches/{batch}").text


def test_a_batch_stays_a_success_when_gc_takes_its_jobs_but_cannot_be_fetched(farm, cli):
    batch, jobs = new_batch(farm, 2)
    for job in jobs:
        end_job(farm, job)
    assert len(farm.gc(older_than=0).jobs) == 2
    assert (cli("wait", batch).status, farm.batch(batch).state) == (0, "succeeded")
    assert [cli(command, batch, "-o", "out").status for command in ("wait", "fetch")] == [1, 1]


@pytest.mark.parametrize("way", ["batch", "jobs", "python"])
def test_gc_spares_the_jobs_that_a_client_waits_for(farm, cli, tmp_path, way):
    batch, (first, last) = new_batch(farm, 2)
    end_job(farm, first)
    wait = {
        "batch": lambda: cli("wait", batch, "-o", "out").status == 0,
        "jobs": lambda: cli("wait", first.id, last.id, "-o", "out").status == 0,
        "python": lambda: farm.batch(batch).wait(30).fetch("out"),
    }[way]
    pool_lock = DirectBackend(farm.settings).dispatcher.log.with_suffix(".lock")  # no pool need start
    pool_lock.parent.mkdir()
    with locks.lock(pool_lock), ThreadPoolExecutor() as threads:
        waiter = threads.submit(wait)
        try:
            until(lambda: is_held(farm), 10)
            removed = farm.gc(older_than=0, max_bytes=0).jobs
        finally:
            end_job(farm, last)
    assert (removed, bool(waiter.result()), len(list(tmp_path.glob("out/*/model.plan")))) == ((), True, 2)
    assert len(farm.gc(older_than=0).jobs) == 2


def test_a_batch_that_is_being_submitted_is_spared_and_waited_for(farm):
    batch, [first] = new_batch(farm, 2, queued=1)
    end_job(farm, first)
    handle = farm.batch(batch)
    with DirectBackend(farm.settings).holding(submitting=batch):
        assert farm.gc(older_than=0).jobs == ()
        assert (handle.state, handle.summary.jobs["submitting"]) == ("running", 1)
        with pytest.raises(TimeoutError):
            handle.wait(0.1)
        end_job(farm, queue_job(farm, batch, 1))
    assert (handle.wait().state, len(handle)) == ("succeeded", 2)


@pytest.mark.parametrize("kind", DATABASES)
def test_a_released_batch_gets_its_size(request, kind, tmp_path):
    postgres = request.getfixturevalue("postgres_server") if kind == "postgresql" else None
    home = Home.unpack("0.1.0", tmp_path, postgres)
    with home.farm() as farm:
        batch = farm.batch(home.printed["jobs"]["batch-half"]["batch"])
        assert (batch.summary.size, batch.state) == (len(batch), "failed")
