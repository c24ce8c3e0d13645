"""Whose turn it is, and which attempts cost a try, on both databases."""

import time
from collections import Counter

from sqlalchemy import update

from farm.db import actions, claims, queries, registry, waiting
from farm.db.database import Database
from farm.db.presence import Presence
from farm.db.tables import builds
from farm.records.capabilities import Capabilities
from farm.records.results import Failure, Toolchain
from farm.settings import Settings
from tests.db import test_state
from tests.db.test_state import SPEC, finish
from tests.support.fleet import until

database = test_state.database
RTX = Capabilities(toolchains=(Toolchain(flavour="rtx", version="1.7.1.116", converter=1),))
CRASH = claims.Outcome(failure=Failure(code="crashed", message="it crashed"), may_retry=True)
FULL = claims.Outcome(failure=Failure(code="machine", message="no room"), is_excused=True)


def submit(database, name, count=None, priority=5, key=None, by=None):
    """A job, or with a count a batch. Returns the last job."""
    batch = actions.create_batch(database, name, count) if count else None
    for place in range(count or 1):
        job = actions.NewJob(name, "rtx", "m.onnx", [], priority, batch, place, by)
        build = actions.NewBuild(SPEC, key or f"{name}{place}", "m.onnx", priority, 60, 3, False, None)
        job_id = actions.enqueue(database, job, build)
    time.sleep(0.002)  # SQLite's clock counts milliseconds
    return job_id


def start(database, worker="worker", lease=60):
    time.sleep(0.002)
    claim = claims.claim(database, waiting.next_job(database, ["rtx"], None), worker, lease)
    return queries.statuses(database, [claim.job_id])[0].name, claim


def run_in_turn(database, count):
    names = []
    for _ in range(count):
        name, claim = start(database)
        finish(database, claim)
        names.append(name)
    return "".join(names)


def state(database, job):
    database.write(update(builds).values(not_before=0))
    return queries.statuses(database, [job])[0].state


def test_an_attempt_knows_whether_an_earlier_one_crashed(database):
    job, seen = submit(database, "a"), []
    for outcome in (FULL, CRASH, FULL):
        claim = claims.claim(database, job, "worker", 60)
        seen.append(claim.follows_crash)
        claims.finish(database, claim, outcome, claims.Progress())
        assert state(database, job) == "queued"
    assert seen == [False, False, True]


def test_submissions_of_one_priority_take_turns(database):
    submit(database, "z", priority=6)
    submit(database, "a", 5)
    assert run_in_turn(database, 1) == "a"
    submit(database, "b", 2)
    submit(database, "c")
    submit(database, "d")
    submit(database, "U", 2, priority=4)
    assert run_in_turn(database, 11) == "UUabcdabaaz"


def test_a_batch_of_long_builds_does_not_gather_all_slots(database):
    submit(database, "long", 8)
    submit(database, "short", 8)
    running = [start(database) for _ in range(4)]
    for _ in range(4):
        finish(database, running.pop([name for name, _ in running].index("short"))[1])
        running.append(start(database))
        assert Counter(name for name, _ in running) == {"long": 2, "short": 2}


def test_a_stream_of_single_jobs_does_not_starve_a_batch(database):
    submit(database, "b", 3)
    names = ""
    for number in range(6):
        submit(database, "s", key=f"single{number}")
        names += run_in_turn(database, 1)
    assert names.count("b") >= 2


def test_a_job_that_joins_the_last_build_of_a_batch_has_its_own_turn(database):
    submit(database, "a", 9)
    single = submit(database, "s", key="a8")
    run_in_turn(database, 2)
    assert state(database, single) == "succeeded"


def test_people_take_turns_however_many_submissions_each_has(database):
    for name in "abcd":
        submit(database, name, 2, by="alice")
    submit(database, "X", 3, by="bob")
    submit(database, "Y", by="carol")
    assert run_in_turn(database, 8) == "aXYbXcXd"


def test_a_person_with_long_builds_does_not_gather_all_slots(database):
    for name in "abcdef":
        submit(database, name, by="alice")
    submit(database, "bob", 8, by="bob")
    running = [start(database) for _ in range(4)]
    for _ in range(4):
        finish(database, running.pop([name for name, _ in running].index("bob"))[1])
        running.append(start(database))
        assert [name for name, _ in running].count("bob") == 2


def test_faults_of_the_host_leave_a_build_all_its_tries(database):
    job, states = submit(database, "a"), []
    for outcome in [FULL] * 5 + [CRASH, FULL, CRASH, CRASH]:
        finish(database, start(database)[1], outcome)
        states.append(state(database, job))
        if states[-1] == "queued":
            assert outcome.failure.message in waiting.last_errors(database, [job])[job]
    assert states == ["queued"] * 8 + ["failed"]


def test_a_build_that_brings_every_worker_down_ends(database):
    job, states = submit(database, "a"), []
    for _ in range(6):
        start(database, lease=-1)
        claims.expire_leases(database)
        states.append(state(database, job))
    assert states == ["queued"] * 5 + ["failed"]


def test_only_a_worker_that_is_gone_loses_its_lease_early(database):
    submit(database, "a", 2)
    own = Database(Settings.load(database_url=database.url.render_as_string(hide_password=False)))
    slow = Presence(own, "slow")
    slow.show()
    start(database, "slow", lease=10), start(database, "dead", lease=10)

    assert claims.expire_leases(database, early_seconds=5) == []
    assert [build.worker for build in claims.expire_leases(database, early_seconds=11)] == ["dead"]
    slow.leave()
    own.close()
    assert [build.worker for build in until(lambda: claims.expire_leases(database, 11))] == ["slow"]


def test_a_worker_is_untried_until_it_has_failed_the_build_in_the_same_way(database):
    submit(database, "a")
    for name, offer in {"first": RTX, "second": RTX, "unable": Capabilities()}.items():
        registry.check_in(database, name, offer, 1, None, False, 60)
    start(database, "second", lease=-1)
    claims.expire_leases(database)

    _, claim = start(database, "first")
    assert registry.has_untried_worker(database, claim.build_id, None, "machine")
    finish(database, claim, FULL)
    _, claim = start(database, "second")
    assert not registry.has_untried_worker(database, claim.build_id, None, "machine")
