"""The changes of state that users make. Each locks the build before the job, as workers do."""

import secrets
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, case, exists, insert, select, update
from sqlalchemy.exc import IntegrityError

from farm.db import blobs, counters, receipts
from farm.db.database import NOW, Database
from farm.db.tables import LIVE, attempts, batches, builds, jobs
from farm.records.base import digest_of
from farm.records.capabilities import Route
from farm.records.results import Artifact, ProfileTiming
from farm.records.spec import BuildSpec


@dataclass(frozen=True)
class NewBuild:
    spec: BuildSpec
    request_key: str
    source: str
    priority: int
    timeout: float
    tries: int
    force: bool
    pool: str | None


@dataclass(frozen=True)
class NewJob:
    name: str
    target: str
    source: str
    shape_flags: list[str]
    priority: int
    batch_id: str | None
    place: int
    submitter: str | None = None
    asked: dict[str, Any] | None = None
    id: str | None = None  # by default a random one


def create_batch(
    database: Database, name: str, size: int = 1, submitter: str | None = None, key: str | None = None
) -> str:
    """The same `key` gives the same batch."""
    batch_id = f"batch-{digest_of(submitter, name, size, key or secrets.token_hex())[:10]}"
    row = {"id": batch_id, "name": name, "size": size, "submitter": submitter, "created_at": NOW}
    database.write(database.insert(batches).values(**row).on_conflict_do_nothing())
    return batch_id


class BuiltMeanwhileError(Exception):
    """The identical build was in flight when the cache was asked, and has ended since. Ask it again."""


def enqueue(database: Database, job: NewJob, wanted: NewBuild, newest_seen: int | None = None) -> str:
    """Make a job, on a new build or on the identical one that is in flight.

    `newest_seen` is the last build that the cache was seen to have for the request, or 0.
    """
    with database.transaction() as connection:
        build = _join_or_start(database, connection, wanted)
        if newest_seen is not None:
            same = (builds.c.request_key == wanted.request_key) & builds.c.reusable
            if connection.scalar(select(exists().where(same, builds.c.id > newest_seen))):
                raise BuiltMeanwhileError
        return _insert_job(connection, job, build_id=build.id, state=build.state, cached=False)


def answer_from_cache(database: Database, job: NewJob, build_id: int) -> str | None:
    """Make a job that is done already. None means that the build was withdrawn in the meantime."""
    usable = select(builds.c.seconds).where(builds.c.id == build_id, builds.c.reusable)
    with database.transaction() as connection:
        if (build := connection.execute(usable.with_for_update(read=True)).first()) is None:
            return None
        job_id = _insert_job(
            connection, job, build_id=build_id, state="succeeded", cached=True, finished_at=NOW
        )
        saved = {(counters.JOBS, "cached"): 1, (counters.SECONDS_SAVED, ""): build.seconds}
        counters.add(database, connection, saved)
        return job_id


def cancel(database: Database, job_id: str, receipt: str | None = None) -> bool:
    """Cancel a job, and its build unless another job waits for it. False means that it had ended."""
    with database.transaction() as connection:
        if receipts.is_repeat(database, connection, receipt):
            return True
        build_id = connection.scalar(select(jobs.c.build_id).where(jobs.c.id == job_id))
        connection.execute(select(builds.c.id).where(builds.c.id == build_id).with_for_update())
        # A job that is on another build by now had ended, and a retry came after this cancel.
        live_job = update(jobs).where(
            jobs.c.id == job_id, jobs.c.build_id == build_id, jobs.c.state.in_(LIVE)
        )
        if not connection.execute(live_job.values(state="cancelled", finished_at=NOW)).rowcount:
            connection.rollback()
            return False
        is_needed = exists().where(jobs.c.build_id == build_id, jobs.c.state.in_(LIVE))
        unneeded = update(builds).where(builds.c.id == build_id, ~is_needed)
        ended = {"live_key": None, "lease_until": None, "stage": None, "finished_at": NOW}
        if connection.execute(unneeded.values(state="cancelled", **ended)).rowcount:
            running = update(attempts).where(attempts.c.build_id == build_id, attempts.c.outcome.is_(None))
            connection.execute(running.values(outcome="cancelled", finished_at=NOW))
        counters.add(database, connection, {(counters.JOBS, "cancelled"): 1})
        return True


def retry(database: Database, job_id: str, tries: int, pool: str | None, receipt: str | None = None) -> bool:
    """Queue a failed or cancelled job again, under its id. False means that it is neither."""
    has_ended = (jobs.c.id == job_id) & jobs.c.state.in_(("failed", "cancelled"))
    own = (jobs.c[name].label(f"job_{name}") for name in ("priority", "state", "finished_at", "pauses"))
    ended = select(builds, jobs.c.earlier_builds, *own, NOW.label("now"))
    ended = ended.join_from(jobs, builds).where(has_ended)
    try:
        with database.transaction() as connection:
            if receipts.is_repeat(database, connection, receipt):
                return True
            if (old := connection.execute(ended).first()) is None:
                connection.rollback()
                return False
            spec = BuildSpec.model_validate(old.spec)
            wanted = NewBuild(
                spec, old.request_key, old.source, old.job_priority, old.timeout, tries, old.force, pool
            )
            build = _join_or_start(database, connection, wanted)
            earlier = old.earlier_builds if build.id == old.id else [*old.earlier_builds, old.id]
            again = {"build_id": build.id, "state": build.state, "error": None, "finished_at": None}
            again["pauses"] = [*(old.job_pauses or ()), [old.job_finished_at, old.now]]
            again["paused_seconds"] = jobs.c.paused_seconds + (old.now - old.job_finished_at)
            unchanged = update(jobs).where(has_ended, jobs.c.build_id == old.id)
            if connection.execute(unchanged.values(earlier_builds=earlier, **again)).rowcount:
                counters.add(database, connection, {(counters.RETRIES, old.job_state): 1})
                return True
            connection.rollback()  # another retry came first
    except IntegrityError:
        if database.rows(ended):  # otherwise `farm gc` took the job, and its model with it
            raise
    return False


def set_pinned(database: Database, job_id: str, pinned: bool) -> None:
    database.write(update(jobs).where(jobs.c.id == job_id).values(pinned=pinned))


def record_timings(database: Database, job_id: str, timings: list[ProfileTiming]) -> None:
    rows = [timing.to_json() for timing in timings]
    database.write(update(jobs).where(jobs.c.id == job_id).values(timings=rows))


def _join_or_start(database: Database, connection: Connection, wanted: NewBuild) -> Row[Any]:
    spec = wanted.spec
    new = database.insert(builds).values(
        state="queued", attempt=0, reusable=False, not_before=0, created_at=NOW
    )
    more_urgent = new.excluded.priority < builds.c.priority
    merged = {
        "priority": case((more_urgent, new.excluded.priority), else_=builds.c.priority),
        "sent_at": case((more_urgent, None), else_=builds.c.sent_at),
    }
    upsert = new.on_conflict_do_update(index_elements=["live_key"], set_=merged)
    row = {
        "request_key": wanted.request_key,
        "live_key": digest_of(wanted.request_key, wanted.timeout, wanted.force, wanted.pool),
        "route": str(Route.of(spec)),
        "pool": wanted.pool,
        "priority": wanted.priority,
        "force": wanted.force,
        "timeout": wanted.timeout,
        "tries": wanted.tries,
        "memory": spec.expected_memory,
        "source": wanted.source,
        "spec": spec.to_json(),
    }
    build: Row[Any] = connection.execute(upsert.returning(builds.c.id, builds.c.state), row).one()
    inputs = [Artifact.of("model", name, blob) for name, blob in spec.model.files.items()]
    inputs += [Artifact.of("sample", f"{index}.npz", blob) for index, blob in enumerate(spec.samples)]
    inputs += [Artifact.of("sample", f"answers/{index}.npz", blob) for index, blob in enumerate(spec.answers)]
    beside = spec.origin.files if spec.origin else {}
    inputs += [Artifact.of("sample", f"preprocessor/{name}", blob) for name, blob in beside.items()]
    blobs.attach(database, connection, build.id, inputs)
    return build


def _insert_job(connection: Connection, job: NewJob, **state: Any) -> str:
    job_id = job.id or secrets.token_hex(6)
    fields = {**vars(job), "id": job_id, "pinned": False, "earlier_builds": []}
    connection.execute(insert(jobs).values(created_at=NOW, **state), fields)
    return job_id
