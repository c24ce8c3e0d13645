"""Who may change what."""

import hashlib

import pytest
from sqlalchemy import select

from farm import AccessError, Farm
from farm.db import actions, tokens
from farm.db.tables import metadata
from farm.records.reports import JobSearch
from farm.web import limits
from tests.support.history import end_job, finished_job, queue_job
from tests.support.remote import Served

CONTENT = b"a model"
DIGEST = hashlib.sha256(CONTENT).hexdigest()
SHAPES = {"observations": [{"shapes": {"x": [1]}}]}
TIMING = {"profile": 0, "gpu": "G", "shapes": {}, "median_ms": 1, "p99_ms": 1, "calls_per_second": 1}


@pytest.fixture(
    scope="module",
    params=["sqlite", pytest.param("postgresql", marks=[pytest.mark.servers, pytest.mark.team])],
)
def served(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("access") / "home"
    url = f"sqlite:///{home}/farm.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres_server").new_database()
    farm = Farm(home=home, database_url=url)
    farm.settings = farm.settings.model_copy(update={"serve_token": "dashboard"})
    with Served(farm) as served:
        served.token("reader", read_only=True), served.token("expired", seconds=0), served.token("revoked")
        served.token("alice"), served.token("bob")
        tokens.revoke(farm.database, "revoked")
        served.backend.dispatcher.keep_going = lambda: None
        yield served
    farm.database.close()


def changes(served):
    """For each route that changes something, a request that would change a thing of alice's."""
    farm = served.farm
    queued = queue_job(farm, submitter="alice")
    failed = end_job(farm, queue_job(farm, submitter="alice"), fails=True).id
    batch = actions.create_batch(farm.database, "nightly", 1, "alice")
    spec = queued.spec.to_json() | {"target": "rtx"}
    order = {"key": "k", "name": "n", "source": "m.onnx", "spec": spec, "batch": batch}
    served.request("alice", "POST", "/api/shape-sets/hers", json=SHAPES)
    served.request("alice", "PUT", "/api/holds/a1", json={"ids": [failed]})
    return {
        "POST /api/jobs": ("/api/jobs", {"json": order}),
        "POST /api/batches": ("/api/batches", {"json": {"key": "k", "name": "n", "size": 1}}),
        "POST /api/jobs/{job}/cancel": (f"/api/jobs/{queued.id}/cancel", {}),
        "POST /api/jobs/{job}/retry": (f"/api/jobs/{failed}/retry", {}),
        "PUT /api/jobs/{job}/pin": (f"/api/jobs/{failed}/pin", {"json": {}}),
        "PUT /api/jobs/{job}/timings": (
            f"/api/jobs/{failed}/timings",
            {"json": {"timings": [TIMING | {"activation_bytes": 1}]}},
        ),
        "PUT /api/holds/{hold}": ("/api/holds/a2", {"json": {"submitting": batch}}),
        "DELETE /api/holds/{hold}": ("/api/holds/a1", {}),
        "POST /api/shape-sets/{name}": ("/api/shape-sets/hers", {"json": SHAPES}),
        "DELETE /api/shape-sets/{name}": ("/api/shape-sets/hers", {}),
        "PUT /api/uploads/{sha256}": (f"/api/uploads/{DIGEST}?bytes={len(CONTENT)}", {"content": CONTENT}),
    }


def everything(farm):
    files = {path for folder in ("store", "uploads") for path in farm.settings.home.glob(f"{folder}/**/*")}
    return files, [sorted(map(repr, farm.database.rows(select(table)))) for table in metadata.sorted_tables]


def test_every_change_needs_the_owners_token(served):
    requests = changes(served)
    paths = served.app.openapi()["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path] if method != "get"}
    assert requests.keys() == {route for route in routes if "/queries/" not in route}

    def send(route, name=None, **more):
        path, options = requests[route]
        answer = served.request(name, route.split()[0], path, **options, **more)
        return answer.status_code, answer.json()["error"]["code"] if answer.is_error else None

    before = everything(served.farm)
    for route in requests:
        assert send(route) == send(route, headers={"Authorization": "Bearer x"}) == (401, "unauthorized"), (
            route
        )
        assert [send(route, name) for name in ("expired", "revoked")] == [(401, "expired"), (401, "revoked")]
        as_browser = send(route, auth=("alice", served.token("alice")))
        as_dashboard = send(route, headers={"Authorization": "Bearer dashboard"})
        assert send(route, "reader") == as_browser == as_dashboard == (403, "read-only"), route
    # What another person may do makes or adds to things, or concerns a hold of his own.
    shared = {"POST /api/batches", "POST /api/shape-sets/{name}", "PUT /api/uploads/{sha256}"}
    assert send("DELETE /api/holds/{hold}", "bob") == (200, None)
    for route in requests.keys() - shared - {"DELETE /api/holds/{hold}"}:
        assert send(route, "bob") == (403, "not-yours"), route
    assert everything(served.farm) == before

    for route in requests:
        assert send(route, "bob" if route in shared else "alice") == (200, None), route
        assert before != (before := everything(served.farm)), route


def test_queries_change_nothing_and_any_token_reads(served):
    job = finished_job(served.farm, submitter="alice")
    before, reader = everything(served.farm), served.client("reader")

    assert reader.job(job.id).wait().fetch("out", onnx=True).joinpath("converted.onnx").exists()
    assert reader.jobs(limit=1) == served.farm.jobs(limit=1)
    assert served.request(None, "GET", "/", auth=("", served.token("reader"))).status_code == 200
    assert everything(served.farm) == before
    with pytest.raises(AccessError, match="the token reader may only read"):
        reader.submit("never-read.onnx")
    with pytest.raises(AccessError, match="the token revoked was revoked on"):
        served.client("revoked").jobs()


def test_the_dashboards_password_gets_no_more_than_the_dashboard_offers(served):
    job = finished_job(served.farm)
    viewer = Farm(url=served.url, token="dashboard").job(job.id)

    assert viewer.fetch("out").joinpath("model.plan").exists()
    with pytest.raises(AccessError, match="a token of your own"):
        viewer.fetch("out", onnx=True)


def test_a_request_that_comes_twice_is_carried_out_once(served):
    job = queue_job(served.farm, submitter="alice")
    order = {"key": "twice", "name": "twice", "source": "m", "spec": job.spec.to_json() | {"target": "rtx"}}

    def twice(method, path, **options):
        key = {"Idempotency-Key": job.id}
        first, second = (served.request("alice", method, path, key, **options) for _ in range(2))
        assert (first.status_code, first.json()) == (200, second.json())

    twice("POST", "/api/jobs", json=order)
    twice("POST", "/api/batches", json={"key": "twice", "name": "twice", "size": 2})
    twice("POST", f"/api/jobs/{job.id}/cancel")
    twice("POST", f"/api/jobs/{job.id}/retry")
    twice("POST", "/api/shape-sets/twice", json=SHAPES)
    assert [seen.count for seen in served.farm.shape_sets.read("twice")] == [1]
    twice("DELETE", "/api/shape-sets/twice")
    theirs = served.request("bob", "POST", "/api/jobs", json=order).json()["id"]
    assert [
        report.submitter
        for report in served.backend.reports(served.backend.list_jobs(JobSearch(name="twice")))
    ] == ["bob", "alice"]
    assert theirs != job.id


def test_a_server_with_no_token_only_reads_and_its_first_token_closes_it():
    with Served(Farm()) as served:
        job = queue_job(served.farm)
        assert served.request(None, "GET", f"/api/jobs/{job.id}").status_code == 200
        assert (
            served.request(None, "POST", f"/api/jobs/{job.id}/cancel").json()["error"]["code"] == "read-only"
        )
        served.token("first")
        tokens.revoke(served.farm.database, "first")
        assert [served.request(None, "GET", path).status_code for path in ("/", "/healthz")] == [401, 200]


def test_one_tokens_rate_does_not_hold_up_another(server, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS_AT_ONCE", 3)
    monkeypatch.setattr(limits, "REQUESTS_A_SECOND", 1e-6)
    answers = [server.request("hasty", "GET", "/api/workers") for _ in range(4)]

    assert [answer.status_code for answer in answers] == [200, 200, 200, 429]
    assert answers[-1].headers["retry-after"] == "1"
    assert server.request("calm", "GET", "/api/workers").status_code == 200
    monkeypatch.setattr(limits, "REQUESTS_A_SECOND", 3)
    assert (
        server.client("hasty").job(job := finished_job(server.farm).id).report.id == job
    )  # it waits its turn
