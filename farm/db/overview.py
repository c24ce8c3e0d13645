"""What the dashboard asks of the database. No query here reads more as finished jobs pile up."""

from collections.abc import Sequence

from sqlalchemy import Column, case, func, select

from farm.db import counters, lapsed, registry
from farm.db.database import NOW, Database
from farm.db.tables import LIVE, builds, jobs, shape_sets
from farm.records.base import Record
from farm.records.capabilities import Route
from farm.records.reports import WorkerReport
from farm.records.shape_request import sets_in

OUTCOMES = ("built", "cached", "failed", "cancelled")
_JOBS_SEARCHED = 300


class Queue(Record):
    """The builds for one target. Identical jobs share a build."""

    target: str
    queued: int = 0
    running: int = 0
    oldest_seconds: float = 0  # the longest that one has been queued, since its last attempt if it had one
    unserved: int = 0  # queued, and no active worker can take them


class Overview(Record):
    queues: tuple[Queue, ...]
    workers: tuple[WorkerReport, ...]
    jobs: dict[str, int]  # finished since the farm began, each by its latest outcome
    cache_hit_rate: float | None  # of the jobs that succeeded
    seconds_saved: float


def read_overview(database: Database) -> Overview:
    totals = counters.read(database)
    workers = registry.live_workers(database)
    finished, retried = totals.get(counters.JOBS, {}), totals.get(counters.RETRIES, {})
    outcomes = {name: int(finished.get(name, 0) - retried.get(name, 0)) for name in OUTCOMES}
    succeeded = outcomes["built"] + outcomes["cached"]
    return Overview(
        queues=_queues(database, workers),
        workers=tuple(workers),
        jobs=outcomes,
        cache_hit_rate=outcomes["cached"] / succeeded if succeeded else None,
        seconds_saved=totals.get(counters.SECONDS_SAVED, {}).get("", 0),
    )


def shape_set_names(database: Database) -> list[str]:
    return database.column(select(shape_sets.c.name).order_by(shape_sets.c.name))


def targets(database: Database) -> list[str]:
    return _distinct(database, jobs.c.target)


def submitters(database: Database) -> list[str]:
    return _distinct(database, jobs.c.submitter)


def jobs_in_batch(database: Database, batch_id: str, state: str | None, limit: int, offset: int) -> list[str]:
    query = select(jobs.c.id, lapsed.JOB_STATE, jobs.c.cached).where(jobs.c.batch_id == batch_id)
    # Given the state, SQLite would take that index, and read the whole history.
    rows = database.rows(query.order_by(jobs.c.place))
    found = [job_id for job_id, own, cached in rows if state in (None, own, "cached" if cached else own)]
    return found[offset : offset + limit]


def recent_engines(database: Database, shape_set: str) -> dict[str, bool]:
    """The latest success of each recent name and target, and whether it was planned from the set."""
    query = select(jobs.c.id, jobs.c.name, jobs.c.target, jobs.c.shape_flags)
    query = query.where(jobs.c.state == "succeeded").order_by(jobs.c.number.desc()).limit(_JOBS_SEARCHED)
    latest: dict[tuple[str, str], tuple[str, bool]] = {}
    for job in database.rows(query):
        is_from_set = shape_set in sets_in(job.shape_flags)
        latest.setdefault((job.name, job.target), (job.id, is_from_set))
    return dict(latest.values())


def _distinct(database: Database, column: Column[str]) -> list[str]:
    """This hops through the column's index, where DISTINCT would read all of it."""
    found = select(func.min(column).label("value")).cte(recursive=True)
    following = select(func.min(column)).where(column > found.c.value).scalar_subquery()
    found = found.union_all(select(following).where(found.c.value.is_not(None)))
    return [value for value in database.column(select(found.c.value)) if value]


def _queues(database: Database, workers: Sequence[WorkerReport]) -> tuple[Queue, ...]:
    since = case(
        (lapsed.HAS_LAPSED, builds.c.lease_until),
        (builds.c.not_before > builds.c.created_at, builds.c.not_before),
        else_=builds.c.created_at,
    )
    true_state = case((lapsed.HAS_LAPSED, "queued"), else_=builds.c.state)
    live = select(true_state.label("state"), builds.c.route, since.label("since"))
    each = live.where(builds.c.state.in_(LIVE)).subquery()
    query = select(each.c.state, each.c.route, func.count(), NOW - func.min(each.c.since))
    query = query.group_by(each.c.state, each.c.route)
    available = [worker.offer for worker in workers if worker.state == "active"]
    queues: dict[str, Queue] = {}
    for state, route_name, count, age in database.rows(query):
        route = Route.parse(route_name)
        queue = queues.get(str(route.target)) or Queue(target=str(route.target))
        changes = {state: getattr(queue, state) + count}
        if state == "queued":
            changes["oldest_seconds"] = max(queue.oldest_seconds, age)
            if not any(worker.toolchain_for(route) for worker in available):
                changes["unserved"] = queue.unserved + count
        queues[queue.target] = queue.model_copy(update=changes)
    return tuple(queue for _, queue in sorted(queues.items()))
