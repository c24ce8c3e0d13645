"""With an address and a token alone. `make test-team` runs all of the client's other tests in that way."""

import hashlib
import shlex
from pathlib import Path

import numpy as np
import pytest
from sqlalchemy import text

from farm import InputError, ShapeRecorder
from farm.client.remote import transfers
from farm.db import tokens
from tests.support.embedded import write_model
from tests.support.history import end_job, finished_job, queue_job


@pytest.fixture
def sent(monkeypatch):
    """The names of the files whose bytes went up."""
    names, read = [], transfers.file_chunks
    monkeypatch.setattr(
        transfers, "file_chunks", lambda path, start: names.append(path.name) or read(path, start)
    )
    return names


def test_from_a_submit_to_its_engine(server, alice, cli, sent, tmp_path):
    model = write_model(tmp_path / "net.onnx", external=True)
    np.savez("sample.npz", x=np.ones((3, 8), np.float32))
    flags = ["--samples", "sample.npz", "--target", "rtx", "--name", "team/net"]

    [job] = cli("submit", model, *flags, "-o", "out", "--json").json
    assert (job["state"], job["cached"], job["submitter"]) == ("succeeded", False, "alice")
    assert hashlib.sha256(Path("out/model.plan").read_bytes()).hexdigest() == job["artifacts"][0]["sha256"]
    assert cli("status", "team/net", "--json").json == job == server.farm.job(job["id"]).report.to_json()
    assert cli("logs", job["id"][:6], "--follow").out == server.farm.job(job["id"]).logs()
    assert cli("fetch", "team/net", "-o", "full", "--onnx").status == 0
    assert Path("full/weights.bin").read_bytes() == Path("weights.bin").read_bytes()
    assert cli("export", "triton", "team/net", "-o", "repository", "--name", "net").status == 0
    assert Path("repository/net/1/model.plan").read_bytes() == Path("out/model.plan").read_bytes()
    assert sorted(sent) == ["0.npz", "net.onnx", "weights.bin"]

    assert cli("submit", model, *flags, "--dry-run", "--json").json[0]["action"] == "cached"
    assert cli(*shlex.split(alice.job(job["id"]).command())[1:], "--json").json[0]["cached"]
    theirs = server.client("bob").job(job["id"]).repeat()
    assert (theirs.cached, theirs.report.submitter) == (True, "bob")
    batch = alice.submit_batch({"model": model, "samples": "sample.npz", "rtol": rtol} for rtol in (0.1, 0.2))
    assert (batch.wait().state, len(batch.fetch("batch")), batch.summary.submitter) == (
        "succeeded",
        2,
        "alice",
    )
    assert len(sent) == 3
    assert not list((tmp_path / "home").glob("farm.db*"))


def test_cancel_retry_pin_and_mine(server, alice, cli):
    own, other = queue_job(server.farm, submitter="alice"), finished_job(server.farm, submitter="bob")

    assert cli("cancel", own.id, "--json").json[0]["state"] == "cancelled"
    assert cli("retry", own.id, "--detach", "--json").json[0]["state"] == "queued"
    assert cli("pin", own.id, "--json").json[0]["pinned"]
    end_job(server.farm, own, fails=True)
    assert (cli("wait", own.id).status, cli("wait", other.id).status) == (1, 0)
    mine = cli("jobs", "--mine", "--json").json
    assert (mine[0]["id"], {job["submitter"] for job in mine}) == (own.id, {"alice"})
    assert cli("jobs", "--submitter", "bob", "--json").json[0]["id"] == other.id
    assert cli("jobs").out.split()[7] == "BY"
    refused = cli("pin", other.id)
    assert (refused.status, "belongs to bob" in refused.err) == (3, True)


def test_errors_are_those_of_the_other_back_end(server, alice):
    done = finished_job(server.farm, submitter="alice").id
    for attempt in (
        lambda farm: farm.job(".."),
        lambda farm: farm.batch("batch-f"),
        lambda farm: farm.job(done).retry(),
        lambda farm: farm.shape_sets.read("no/such"),
        lambda farm: farm.shape_sets.remove("no/such"),
    ):
        said = []
        for farm in (alice, server.farm):
            with pytest.raises(InputError) as raised:
                attempt(farm)
            said.append((raised.value.code, str(raised.value)))
        assert said[0] == said[1]


def test_shape_sets_and_a_recorder(server, alice, cli):
    Path("log.jsonl").write_text('{"shapes": {"x": [1, 8]}, "count": 5}\n')
    assert cli("shapes", "add", "eu/../a b", "log.jsonl").status == 0
    with ShapeRecorder(shape_set="us") as recorder:
        recorder.record_shapes({"x": (1, 8)})

    assert [seen.count for seen in alice.shape_sets.read("eu/../a b,us")] == [6]
    assert alice.shape_sets.list() == server.farm.shape_sets.list()
    assert cli("shapes", "remove", "us").status == 0
    assert "us" not in [found.name for found in server.farm.shape_sets.list()]


@pytest.mark.parametrize(
    "line", ["gc", "db upgrade", "store adopt", "token list", "token create x", "serve", "worker"]
)
def test_the_operators_commands_stay_with_the_operator(alice, cli, tmp_path, line):
    ran = cli(*line.split())
    assert (ran.status, "operator" in ran.err, (tmp_path / "home").exists()) == (2, True, False)


def test_a_token_is_shown_once_and_stored_as_a_hash(server, cli, monkeypatch):
    monkeypatch.setenv("FARM_HOME", str(server.farm.settings.home))
    made = cli("token", "create", "ci@example.test", "--read-only", "--expires", "30d", "--json").json
    secret = made.pop("token")

    assert made in cli("token", "list", "--json").json
    assert (made["state"], made["read_only"]) == ("active", True)
    stored = repr(server.farm.database.rows(text("SELECT * FROM tokens")))
    assert (hashlib.sha256(secret.encode()).hexdigest() in stored, secret[5:] in stored) == (True, False)
    for bad in (
        ["ci@example.test"],
        ["local:root"],
        ["a b"],
        ["x", "--expires", "30"],
        ["x", "--expires", "99999w"],
    ):
        assert cli("token", "create", *bad).status == 2
    assert "did you mean ci@example.test" in cli("token", "revoke", "ci@exampel.test").err
    assert cli("token", "revoke", "ci@example.test", "--json").json["state"] == "revoked"
    again = cli("token", "create", "ci@example.test").out.strip()
    assert tokens.find(server.farm.database, secret.encode()) is None
    assert tokens.find(server.farm.database, again.encode()).read_only is False
