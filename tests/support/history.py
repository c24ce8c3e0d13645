"""Jobs that are recorded and stored as a client and a worker do it, for tests that need no engine."""

import os
import secrets

import pytest

from farm import Farm
from farm.client.direct import DirectBackend
from farm.db import actions, claims
from farm.host.digests import hash_file
from farm.records.results import Artifact, BuildResult, Failure
from farm.records.signature import Signature
from farm.records.spec import BuildSpec, StoredModel
from tests.support.remote import TESTER, Served, through_server

DATABASES = ["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)]


def own_farm(request, monkeypatch):
    """An empty farm, on the database that the fixture's parameter names. Commands use it too."""
    if request.param == "postgresql":
        monkeypatch.setenv("FARM_DATABASE_URL", request.getfixturevalue("postgres_url"))
    if not request.config.getoption("remote"):
        return Farm()
    served = Served(Farm()).__enter__()
    request.addfinalizer(served.__exit__)
    return through_server(served, monkeypatch)


def store_file(farm, content):
    path = farm.settings.home.parent / secrets.token_hex(4)
    path.write_bytes(content)
    DirectBackend(farm.settings).archive.keep({path: (blob := hash_file(path))})
    return blob


def queue_job(farm, batch=None, place=0, model=None, submitter=TESTER):
    """Its target keeps the local pool off it."""
    files = {"m": store_file(farm, model or os.urandom(1000))}
    spec = BuildSpec(
        model=StoredModel(entry="m", files=files),
        signature=Signature(inputs=(), outputs=()),
        target="trt:sm75",
    )
    build = actions.NewBuild(spec, secrets.token_hex(), "m.onnx", 5, 60, 1, False, None)
    job = actions.NewJob(f"job{place}", spec.target, "m.onnx", [], 5, batch, place, submitter)
    return farm.job(actions.enqueue(farm.database, job, build))


def end_job(farm, job, *, fails=False, engine=None):
    outcome = claims.Outcome(failure=Failure(code="model", message="no"))
    if not fails:
        made = [
            Artifact.of("engine", "model.plan", store_file(farm, engine or os.urandom(1000))),
            Artifact.of("manifest", "manifest.json", store_file(farm, os.urandom(100))),
        ]
        outcome = claims.Outcome(BuildResult(), artifacts=made, engine_key=job.id)
    claims.finish(farm.database, claims.claim(farm.database, job.id, "w", 60), outcome, claims.Progress())
    return job


def finished_job(farm, model=None, engine=None, submitter=TESTER):
    return end_job(farm, queue_job(farm, model=model, submitter=submitter), engine=engine)
