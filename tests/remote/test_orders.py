"""The server takes nothing in an order on trust."""

import json
import secrets

import pytest

from farm.records import protocol
from farm.web import changes
from tests.support.history import finished_job

BLOB = {"sha256": "a" * 64, "bytes": 1}


@pytest.fixture(scope="module")
def spec(server):
    return finished_job(server.farm).spec.to_json() | {"target": "rtx"}


def place(server, spec, **more):
    order = {"key": secrets.token_hex(), "name": "never", "source": "m.onnx", "spec": spec} | more
    answer = server.request(
        "alice", "POST", "/api/jobs", content=json.dumps(order), headers={"Content-Type": "application/json"}
    )
    assert server.farm.jobs(name="never") == []
    return answer


def model(path, blob=BLOB):
    return {"model": {"entry": path, "files": {path: blob}}}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (model("../m"), 400, "inside the model's folder"),
        (model("/m"), 400, "inside the model's folder"),
        (model("."), 400, "inside the model's folder"),
        (model("m\0"), 400, "inside the model's folder"),
        (model("m", {"sha256": "../farm.db", "bytes": 1}), 400, "not a file's digest"),
        (model("m", BLOB | {"bytes": -1}), 400, "not a file's digest"),
        (model("m", BLOB | {"bytes": 1 << 40}), 413, "FARM_MAX_UPLOAD"),
        ({"model": {"entry": "../other", "files": {"m": BLOB}}}, 400, "lack its own"),
        ({"origin": {"files": {"model.plan": BLOB}}}, 400, "beside an engine"),
        ({"answers": [BLOB | {"sha256": "x"}]}, 400, "not a file's digest"),
        ({"samples": [BLOB] * 12_001}, 413, "12,000"),
        ({"target": "RTX"}, 400, "is written rtx"),
        ({"target": "trt:sm12"}, 400, "the farm's machine cannot build"),
        ({"builder": {"version_compatible": True}}, 400, "cannot honour"),
        ({"builder": {"optimization_level": 9}}, 400, "optimization level"),
        ({"verify": {"rtol": -1}}, 400, "rtol"),
        ({"shapes": {"headroom": float("nan")}}, 400, "Out of range"),
        ({"graph": {"outputs": ["\ud800"]}}, 400, "surrogates"),
        ({"shapes": {"max_profiles": 10**6}}, 400, "at most 64"),
        ({"shapes": {"observations": [{"shapes": {}, "count": 0}]}}, 400, "below 1"),
        ({"graph": {"calibration": "entropy"}}, 426, "does not know the option spec.graph.calibration"),
    ],
)
def test_a_bad_spec_is_refused(server, spec, change, status, words):
    answer = place(server, spec | change)
    assert (answer.status_code, words in answer.text) == (status, True), answer.text


@pytest.mark.parametrize("field", ["request_key", "engine_key", "result", "artifacts", "submitter", "state"])
def test_an_order_can_bring_no_key_result_or_name(server, spec, field):
    assert f"does not know the option {field}" in place(server, spec, **{field: "x"}).text


def test_a_file_counts_as_there_only_with_its_true_size(server, spec):
    wrong = spec["model"]["files"]["m"] | {"bytes": 5}
    assert place(server, spec | model("m", wrong)).json() == {"id": None, "missing": [wrong]}


def test_a_token_has_only_so_many_unfinished_jobs(server, spec, monkeypatch):
    monkeypatch.setattr(changes, "MOST_UNFINISHED_JOBS", 0)
    assert place(server, spec).json()["error"]["code"] == "quota"


@pytest.mark.parametrize("path", ["/api/jobs", "/api/shape-sets/never", "/api/queries/reports"])
def test_a_body_that_is_no_request_is_explained(server, path, monkeypatch):
    def post(content):
        return server.request("alice", "POST", path, {"Content-Type": "application/json"}, content=content)

    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"ids": ["\\ud800"], "name": "\\u0000"}'):
        assert (post(content).status_code, bool(post(content).json()["error"]["hint"])) == (400, True), (
            content[:9]
        )
    monkeypatch.setattr(protocol, "MOST_BODY_BYTES", 10)
    assert post(b" " * 11).status_code == post(iter([b" " * 6] * 2)).status_code == 413
