"""The changes of state that workers make. Every write after the claim is fenced by its attempt number."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Update, and_, exists, insert, select, update

from farm.db import blobs, counters, presence
from farm.db.database import NOW, Database
from farm.db.lapsed import worker_lost
from farm.db.tables import attempts, builds, jobs, logs
from farm.db.waiting import JOB_ID
from farm.records.reports import StageTiming
from farm.records.results import Artifact, BuildResult, Failure

_LONGEST_BACKOFF_SECONDS = 60
_UNEXPLAINED = ("worker-lost", "frozen")
_SPENT = (builds.c.attempt - builds.c.excused).label("spent")


@dataclass(frozen=True)
class Claim:
    job_id: str
    build_id: int
    attempt: int
    spec: dict[str, Any] = field(repr=False)
    source: str
    force: bool
    timeout: float
    follows_crash: bool = False


@dataclass(frozen=True)
class Progress:
    stages: Sequence[StageTiming] = ()
    log: str = ""  # what was written since the last report


@dataclass(frozen=True)
class Outcome:
    result: BuildResult | None = None
    failure: Failure | None = None
    may_retry: bool = False  # another try may succeed
    artifacts: Sequence[Artifact] = ()
    engine_key: str | None = None
    wrong_engine_key: str | None = None  # of an engine that was found wrong, whether or not it was healed
    reused: bool = False  # the engine came from the cache
    seconds: float = 0  # what making the engine took, now or then
    is_excused: bool = False  # the fault is the host's, so it costs no try


def peek(database: Database, job_id: str) -> "Row[*tuple[Any, ...]] | None":
    """The route, priority, expected memory and spent tries of a job's build, if it can be claimed."""
    with database.reading() as connection:
        wanted = select(builds.c.route, builds.c.priority, builds.c.memory, _SPENT)
        return connection.execute(wanted.where(_claimable(job_id))).first()


def claim(database: Database, job_id: str, worker: str, lease_seconds: float) -> Claim | None:
    """Take a job's build. None means that it was taken, cancelled or finished already."""
    take = (
        update(builds)
        .where(_claimable(job_id))
        .values(state="running", attempt=builds.c.attempt + 1, worker=worker, lease_until=NOW + lease_seconds)
        .returning(
            builds.c.id, builds.c.attempt, builds.c.spec, builds.c.source, builds.c.force, builds.c.timeout
        )
    )
    with database.transaction() as connection:
        if (build := connection.execute(take).first()) is None:
            return None
        attempt = {"build_id": build.id, "number": build.attempt, "worker": worker, "stages": []}
        connection.execute(insert(attempts).values(started_at=NOW), attempt)
        connection.execute(_live_jobs(build.id).values(state="running"))
        earlier = select(attempts.c.error).where(attempts.c.build_id == build.id)
        errors = connection.scalars(earlier).all() if build.attempt > 1 else ()
    claimed = Claim(job_id, *build)
    return replace(claimed, follows_crash=any(error and error["code"] == "crashed" for error in errors))


def renew_lease(database: Database, held: Claim, lease_seconds: float, progress: Progress | None) -> bool:
    """Extend the lease. False means that the job was cancelled or taken over."""
    renew = update(builds).where(_fence(held.build_id, held.attempt)).values(lease_until=NOW + lease_seconds)
    if progress and progress.stages:
        renew = renew.values(stage=progress.stages[-1].name)
    with database.transaction() as connection:
        if not connection.execute(renew).rowcount:
            return False
        if progress:
            _record_progress(connection, held.build_id, held.attempt, progress)
    return True


def finish(database: Database, held: Claim, outcome: Outcome, progress: Progress) -> str | None:
    """End an attempt, and return the build's new state. None means that the attempt no longer counts."""
    with database.transaction() as connection:
        state = _end_attempt(database, connection, _fence(held.build_id, held.attempt), outcome, progress)
        if state is None:
            _keep_cancelled_log(connection, held, progress)
        return state


def expire_leases(database: Database, early_seconds: float = 0) -> "list[Row[*tuple[Any, ...]]]":
    """Take back the builds of workers that fell silent. Any worker may do this at any time.

    The lease of a worker whose process is gone ends `early_seconds` before its time.
    """
    lapsed = and_(builds.c.state == "running", builds.c.lease_until < NOW + early_seconds)
    is_over = (builds.c.lease_until < NOW).label("is_over")
    silent = select(builds.c.id, builds.c.attempt, builds.c.worker, JOB_ID, is_over).where(lapsed)
    expired = []
    for build in database.rows(silent):
        if not (build.is_over or presence.is_gone(database, build.worker)):
            continue
        lost = worker_lost(build.worker)
        outcome, progress = Outcome(failure=lost, may_retry=True), Progress(log=f"error: {lost.message}\n")
        with database.transaction() as connection:
            if _end_attempt(
                database, connection, _fence(build.id, build.attempt) & lapsed, outcome, progress
            ):
                expired.append(build)
    return expired


def _end_attempt(
    database: Database,
    connection: Connection,
    fence: ColumnElement[bool],
    outcome: Outcome,
    progress: Progress,
) -> str | None:
    held = select(builds.c.id, builds.c.attempt, builds.c.tries, _SPENT).where(fence).with_for_update()
    if (build := connection.execute(held).first()) is None:
        return None
    failure = outcome.failure
    error = failure.to_json() if failure else None
    ended = "failed" if failure else "succeeded"
    _record_progress(
        connection, build.id, build.attempt, progress, outcome=ended, error=error, finished_at=NOW
    )
    amounts: dict[tuple[str, str], float] = {(counters.FAILURES, failure.code): 1} if failure else {}
    for stage in progress.stages:
        amounts |= {
            (counters.STAGE_SECONDS, stage.name): stage.seconds or 0,
            (counters.STAGE_RUNS, stage.name): 1,
        }
    release = update(builds).where(builds.c.id == build.id).values(lease_until=None, stage=None)

    is_excused = outcome.is_excused or _has_benefit_of_doubt(connection, build, failure)
    if is_excused or (outcome.may_retry and build.spent < build.tries):
        backoff = 0 if is_excused else min(4 ** (build.spent - 1), _LONGEST_BACKOFF_SECONDS)
        release = release.values(excused=builds.c.excused + int(is_excused))
        connection.execute(
            release.values(state="queued", worker=None, sent_at=None, not_before=NOW + backoff)
        )
        connection.execute(_live_jobs(build.id).values(state="queued"))
        counters.add(database, connection, amounts)
        return "queued"

    connection.execute(
        release.values(
            state=ended,
            live_key=None,
            finished_at=NOW,
            result=outcome.result.to_json() if outcome.result else None,
            engine_key=outcome.engine_key,
            seconds=outcome.seconds,
            reusable=failure is None,
        )
    )
    engines = [artifact for artifact in outcome.artifacts if artifact.kind == "engine"]
    if failure and failure.code == "mismatch" and engines:
        blobs.withdraw_makers(connection, engines[0])
    if outcome.wrong_engine_key:
        wrong = builds.c.engine_key == outcome.wrong_engine_key
        connection.execute(update(builds).where(wrong, builds.c.reusable).values(reusable=False))
    blobs.attach(database, connection, build.id, outcome.artifacts)
    amounts |= _end_jobs(connection, build.id, outcome)
    counters.add(database, connection, amounts)
    return ended


def _has_benefit_of_doubt(connection: Connection, build: Any, failure: Failure | None) -> bool:
    """A build can bring its worker down, so lost workers are excused only as often as it has tries."""
    if failure is None or failure.code not in _UNEXPLAINED:
        return False
    errors = connection.scalars(select(attempts.c.error).where(attempts.c.build_id == build.id))
    return bool(sum(error["code"] in _UNEXPLAINED for error in errors if error) <= build.tries)


def _end_jobs(connection: Connection, build_id: int, outcome: Outcome) -> dict[tuple[str, str], float]:
    ending = _live_jobs(build_id).values(finished_at=NOW)
    if outcome.failure:
        failed = connection.execute(ending.values(state="failed", error=outcome.failure.to_json()))
        return {(counters.JOBS, "failed"): failed.rowcount}
    # Of the jobs that shared a build, the first paid for it.
    numbers = connection.scalars(ending.values(state="succeeded", cached=True).returning(jobs.c.number)).all()
    built = 0 if outcome.reused else 1
    if built:
        connection.execute(update(jobs).where(jobs.c.number == min(numbers)).values(cached=False))
    cached = len(numbers) - built
    return {
        (counters.JOBS, "built"): built,
        (counters.JOBS, "cached"): cached,
        (counters.SECONDS_SAVED, ""): cached * outcome.seconds,
    }


def _keep_cancelled_log(connection: Connection, held: Claim, progress: Progress) -> None:
    """A cancelled attempt still adds to its own log."""
    cancelled = exists().where(_attempt(held.build_id, held.attempt), attempts.c.outcome == "cancelled")
    if connection.scalar(select(cancelled)):
        _record_progress(connection, held.build_id, held.attempt, progress)


def _record_progress(
    connection: Connection, build_id: int, attempt: int, progress: Progress, **more: Any
) -> None:
    if progress.stages:
        more["stages"] = [stage.to_json() for stage in progress.stages]
    if more:
        connection.execute(update(attempts).where(_attempt(build_id, attempt)).values(**more))
    if progress.log:
        text = progress.log.replace("\0", "\\x00")  # PostgreSQL's text cannot hold a NUL
        connection.execute(insert(logs), {"build_id": build_id, "attempt": attempt, "text": text})


def _claimable(job_id: str) -> ColumnElement[bool]:
    build_id = select(jobs.c.build_id).where(jobs.c.id == job_id).scalar_subquery()
    return and_(builds.c.id == build_id, builds.c.state == "queued", builds.c.not_before <= NOW)


def _fence(build_id: int, attempt: int) -> ColumnElement[bool]:
    return and_(builds.c.id == build_id, builds.c.attempt == attempt, builds.c.state == "running")


def _attempt(build_id: int, number: int) -> ColumnElement[bool]:
    return and_(attempts.c.build_id == build_id, attempts.c.number == number)


def _live_jobs(build_id: int) -> Update:
    return update(jobs).where(jobs.c.build_id == build_id, jobs.c.finished_at.is_(None))
