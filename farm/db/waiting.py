"""The builds that wait for a worker, and which of them the broker has been told of."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, or_, select, update

from farm.db.database import NOW, Database
from farm.db.lapsed import HAS_LAPSED
from farm.db.tables import attempts, builds, jobs

_STARTS_REMEMBERED = 200
_QUEUED = builds.c.state == "queued"
_DUE = builds.c.not_before <= NOW
JOB_ID = select(func.min(jobs.c.id)).where(jobs.c.build_id == builds.c.id).scalar_subquery().label("job_id")


@dataclass(frozen=True)
class Message:
    job_id: str
    route: str
    priority: int
    sent_at: float


def routes(database: Database, pool: str | None = None) -> list[str]:
    return database.column(select(builds.c.route).where(_QUEUED, _open_to(pool)).distinct())


def any_running(database: Database) -> bool:
    return bool(database.rows(select(builds.c.id).where(builds.c.state == "running").limit(1)))


def next_job(database: Database, wanted_routes: Collection[str], pool: str | None) -> str | None:
    """A job of the most urgent submission. A submission is a batch, or a job that came alone.

    Among equals, submitters take turns, and then each one's submissions do. The turn is that of the one with
    the fewest builds running, and then of the one that has waited longest since it came or last started one.
    """
    if not wanted_routes:
        return None
    is_ready = _QUEUED & _DUE & _open_to(pool) & builds.c.route.in_(wanted_routes)
    urgent = (
        builds.c.priority
        == select(func.min(builds.c.priority)).where(is_ready).correlate(None).scalar_subquery()
    )
    # A submitter's jobs that came alone form one group, since only the oldest of them can be next.
    groups = (jobs.c.submitter, jobs.c.batch_id)
    heads = select(*groups, func.min(builds.c.id).label("id"), func.min(builds.c.created_at).label("since"))
    heads = heads.join_from(builds, jobs).where(is_ready, urgent, jobs.c.finished_at.is_(None))
    with database.reading() as connection:
        if not (rivals := connection.execute(heads.group_by(*groups)).all()):
            return None
        if len({rival.submitter for rival in rivals}) > 1:
            rivals = _of_next_submitter(connection, rivals)
        served = _served(connection, [r.batch_id for r in rivals if r.batch_id]) if len(rivals) > 1 else {}
        first = min(rivals, key=lambda rival: (*served.get(rival.batch_id, (0, rival.since)), rival.id))
        job_id: str | None = connection.scalar(
            select(JOB_ID).select_from(builds).where(builds.c.id == first.id)
        )
    return job_id


def last_errors(database: Database, job_ids: Collection[str]) -> dict[str, str]:
    """For each of these jobs that waits to be tried again, what ended its last attempt."""
    last = (attempts.c.build_id == builds.c.id) & (attempts.c.number == builds.c.attempt)
    query = select(jobs.c.id, attempts.c.worker, attempts.c.error).join_from(builds, attempts, last)
    rows = database.rows(
        query.join(jobs, jobs.c.build_id == builds.c.id).where(_QUEUED, jobs.c.finished_at.is_(None))
    )
    return {
        row.id: f"it will be tried again, after this on {row.worker}: {row.error['message']}"
        for row in rows
        if row.id in job_ids
    }


def lost_workers(database: Database, job_ids: Collection[str]) -> dict[str, str]:
    """For each of these jobs whose lease has run out with nobody there to see it, its worker."""
    query = select(jobs.c.id, builds.c.worker).join_from(builds, jobs)
    rows = database.rows(query.where(builds.c.state == "running", HAS_LAPSED))
    return {row.id: row.worker for row in rows if row.id in job_ids}


def take_unsent(database: Database, job_id: str | None = None) -> list[Message]:
    """Mark the builds that need a message as sent, and return their messages."""
    unsent = _QUEUED & _DUE & builds.c.sent_at.is_(None)
    if job_id:
        unsent &= _of_job(job_id)
    chosen = select(builds.c.id, JOB_ID, builds.c.route, builds.c.priority).where(unsent)
    chosen = chosen.order_by(builds.c.priority, builds.c.id).limit(1000)
    with database.transaction() as connection:
        if not (rows := connection.execute(chosen.with_for_update(of=builds, skip_locked=True)).all()):
            return []
        now = connection.execute(select(NOW)).scalar_one()
        connection.execute(update(builds).where(builds.c.id.in_([r.id for r in rows])).values(sent_at=now))
    return [Message(row.job_id, row.route, row.priority, now) for row in rows]


def lines(database: Database, age_seconds: float) -> list[tuple[str, int, float]]:
    """Each route and priority that should have messages of this age, and when its first was sent."""
    line = (builds.c.route, builds.c.priority)
    query = select(*line, func.min(builds.c.sent_at)).where(_QUEUED, builds.c.sent_at < NOW - age_seconds)
    return [(row[0], row[1], row[2]) for row in database.rows(query.group_by(*line))]


def mark_unsent(database: Database, route: str, priority: int, before: float, age_seconds: float) -> None:
    """Have a line's messages sent again: those of this age that were sent before this time."""
    lost = select(builds.c.id).where(_QUEUED, builds.c.route == route, builds.c.priority == priority)
    lost = lost.where(builds.c.sent_at < before, builds.c.sent_at < NOW - age_seconds)
    with database.transaction() as connection:
        locked = lost.with_for_update(skip_locked=True)
        connection.execute(update(builds).where(builds.c.id.in_(locked)).values(sent_at=None))


def put_back(database: Database, job_id: str) -> None:
    """Have a job's message sent again, if it still waits."""
    database.write(update(builds).where(_of_job(job_id), _QUEUED).values(sent_at=None))


def _of_next_submitter(connection: Connection, rivals: Sequence[Any]) -> list[Any]:
    busy = select(jobs.c.submitter, jobs.c.build_id).where(jobs.c.state == "running")
    running = Counter(name for name, _ in set(connection.execute(busy)))
    # The latest starts are enough: whoever has had none of them has waited longer than those who have.
    latest = select(attempts.c.build_id, attempts.c.started_at).order_by(attempts.c.started_at.desc())
    starts = latest.limit(_STARTS_REMEMBERED).subquery()
    served = select(jobs.c.submitter, starts.c.started_at).join_from(
        starts, jobs, jobs.c.build_id == starts.c.build_id
    )
    served = served.where(jobs.c.created_at <= starts.c.started_at).order_by(starts.c.started_at)
    last_start = {row.submitter: row.started_at for row in connection.execute(served)}
    first = min(
        rivals, key=lambda r: (running[r.submitter], max(r.since, last_start.get(r.submitter, 0)), r.id)
    )
    return [rival for rival in rivals if rival.submitter == first.submitter]


def _served(connection: Connection, batch_ids: list[str]) -> dict[str, tuple[int, float]]:
    """For each batch that has had a turn, how many of its builds run, and when the last one started."""
    running = func.count(attempts.c.build_id.distinct()).filter(attempts.c.outcome.is_(None))
    query = select(jobs.c.batch_id, running, func.max(attempts.c.started_at))
    query = query.join_from(jobs, attempts, attempts.c.build_id == jobs.c.build_id)
    query = query.where(jobs.c.batch_id.in_(batch_ids), attempts.c.started_at >= jobs.c.created_at)
    return {row[0]: (row[1], row[2]) for row in connection.execute(query.group_by(jobs.c.batch_id))}


def _of_job(job_id: str) -> ColumnElement[bool]:
    return builds.c.id == select(jobs.c.build_id).where(jobs.c.id == job_id).scalar_subquery()


def _open_to(pool: str | None) -> ColumnElement[bool]:
    return or_(builds.c.pool.is_(None), builds.c.pool == pool)
