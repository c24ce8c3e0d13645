"""Finding jobs, and reporting on them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, and_, case, func, or_, select

from farm.db import blobs, lapsed
from farm.db.database import NOW, Database
from farm.db.tables import LIVE, attempts, batches, builds, jobs, logs
from farm.errors import InputError
from farm.records.orders import Asked
from farm.records.reports import AttemptReport, JobReport, JobStatus

_IDS_A_QUERY = 500
_STATUS = (
    *(jobs.c[name] for name in ("id", "name", "target", "cached")),
    lapsed.JOB_STATE.label("state"),
    case((lapsed.JOB_STATE == "running", builds.c.stage)).label("stage"),
    (func.coalesce(jobs.c.finished_at, NOW) - jobs.c.created_at - jobs.c.paused_seconds).label("seconds"),
)


def find_job(database: Database, reference: str) -> str | None:
    """The id of the job with this id, else the latest with this name, else the one with this prefix."""
    if re.search("[\0\ud800-\udfff]", reference):  # no name has these, and no database takes them
        return None
    latest = select(jobs.c.id).order_by(jobs.c.number.desc()).limit(1)
    with database.reading() as connection:
        for column in (jobs.c.id, jobs.c.name):
            if found := connection.scalar(latest.where(column == reference)):
                return str(found)
        is_prefix = re.fullmatch(r"[0-9a-f]{1,12}", reference.lower())
        return _by_prefix(connection, jobs.c.id, reference.lower(), 12) if is_prefix else None


def find_batch(database: Database, reference: str) -> str | None:
    if not re.fullmatch(r"batch-[0-9a-f]{1,10}", reference):
        return None
    with database.reading() as connection:
        return _by_prefix(connection, batches.c.id, reference, 16)


def list_jobs(
    database: Database,
    *,
    state: str | None = None,
    name: str | None = None,
    target: str | None = None,
    submitter: str | None = None,
    search: str | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[str]:
    """Ids, the newest first. A `*` in the name stands for any text.

    `search` is a part of a name, in any letter case, or the start of a job's or a batch's id.
    """
    query = select(jobs.c.id).order_by(jobs.c.number.desc()).limit(limit).offset(offset)
    if state == "cached":
        query, state = query.where(jobs.c.cached), "succeeded"
    elif state in LIVE:
        query, state = query.where(jobs.c.state.in_(LIVE), lapsed.JOB_STATE.in_([state])), None
    if name and "*" in name:
        query, name = query.where(_is_named(name)), None
    if search:
        is_named = _is_named(search if "*" in search else f"*{search}*")
        is_id = re.fullmatch(r"(batch-)?[0-9a-f]{4,12}", search.lower())
        ids = (column.startswith(search.lower()) for column in (jobs.c.id, jobs.c.batch_id) if is_id)
        query = query.where(or_(is_named, *ids))
    wanted = {jobs.c.state: state, jobs.c.name: name, jobs.c.target: target, jobs.c.submitter: submitter}
    return database.column(query.where(*(column == v for column, v in wanted.items() if v)))


def jobs_of_batch(database: Database, batch_id: str) -> list[str]:
    """Ids, in the order of the requests."""
    return database.column(select(jobs.c.id).where(jobs.c.batch_id == batch_id).order_by(jobs.c.place))


def statuses(database: Database, job_ids: Sequence[str]) -> list[JobStatus]:
    with database.reading() as connection:
        return [
            JobStatus.model_validate(row._asdict()) for row in _rows(connection, select(*_STATUS), job_ids)
        ]


def routes_of_queued(database: Database, job_ids: Sequence[str]) -> dict[str, str]:
    with database.reading() as connection:
        rows = _rows(connection, select(jobs.c.id, lapsed.JOB_STATE.label("state"), builds.c.route), job_ids)
        return {row.id: row.route for row in rows if row.state == "queued"}


def reports(database: Database, job_ids: Sequence[str]) -> list[JobReport]:
    more = ("source", "priority", "pinned", "created_at", "finished_at", "error", "timings", "earlier_builds")
    query = select(
        *_STATUS,
        *(jobs.c[name] for name in more),
        jobs.c.submitter,
        jobs.c.pauses,
        jobs.c.batch_id.label("batch"),
        jobs.c.build_id.label("build"),
        builds.c.result,
        case((lapsed.HAS_LAPSED, builds.c.lease_until)).label("lapsed_at"),
    )
    found = []
    with database.reading() as connection:
        for ids in _in_pieces(job_ids):
            rows = _rows(connection, query, ids)
            made = blobs.artifacts_of(connection, {row.build for row in rows})
            build_ids = {build for row in rows for build in (row.build, *row.earlier_builds)}
            tried: dict[int, list[Row[Any]]] = {}
            for attempt in connection.execute(select(attempts).where(attempts.c.build_id.in_(build_ids))):
                tried.setdefault(attempt.build_id, []).append(attempt)
            found += [_report(row, made.get(row.build, []), tried) for row in rows]
    return found


def asked(database: Database, job_id: str) -> Asked:
    query = select(jobs.c.id, jobs.c.asked, jobs.c.shape_flags, builds.c.spec, builds.c.timeout)
    with database.reading() as connection:
        [row] = _rows(connection, query, [job_id])
    return Asked.model_validate(row._asdict() | (row.asked or {}))


def log_after(database: Database, job_id: str, position: int) -> tuple[str, int]:
    """The job's log from a position on, and the position of its end. A cached job has its engine's log."""
    with database.reading() as connection:
        [job] = _rows(connection, select(jobs.c.id, jobs.c.build_id, jobs.c.earlier_builds), [job_id])
        query = select(logs.c.id, logs.c.text).where(logs.c.build_id.in_([job.build_id, *job.earlier_builds]))
        pieces = connection.execute(query.where(logs.c.id > position).order_by(logs.c.id)).all()
    return "".join(piece.text for piece in pieces), pieces[-1].id if pieces else position


def _report(row: Row[Any], artifacts: Any, tried: dict[int, list[Row[Any]]]) -> JobReport:
    # A job counts the attempts that ran in its own lifetime: none, if it came straight from the cache.
    own = [
        attempt
        for build in (*row.earlier_builds, row.build)
        for attempt in sorted(tried.get(build, []), key=lambda attempt: attempt.number)
        if (attempt.finished_at or float("inf")) > row.created_at
        and attempt.started_at <= (row.finished_at or float("inf"))
    ]
    history = [_attempt(attempt, number, row.lapsed_at) for number, attempt in enumerate(own, 1)]
    has_result = row.state in ("succeeded", "failed")
    return JobReport.model_validate(
        ((row.result or {}) if has_result else {})
        | row._asdict()
        | {
            "artifacts": artifacts if has_result else (),
            "attempts": len(history),
            "history": history,
            "timings": row.timings or (),
            "pauses": row.pauses or (),
            "waiting": None,
        }
    )


def _attempt(attempt: Row[Any], number: int, lapsed_at: float | None) -> AttemptReport:
    fields = attempt._asdict() | {"number": number}
    if lapsed_at and attempt.outcome is None:
        lost = lapsed.worker_lost(attempt.worker)
        fields |= {"outcome": "failed", "error": lost, "finished_at": max(lapsed_at, attempt.started_at)}
    return AttemptReport.model_validate(fields)


def _is_named(pattern: str) -> ColumnElement[bool]:
    """In any letter case. SQLite knows the cases of ASCII alone, as does PostgreSQL in some locales."""
    like = re.sub(r"[^\x00-\x7f]", "_", re.sub(r"([%_/])", r"/\1", pattern)).replace("*", "%")
    spelt_out = (
        "".join(f"({'|'.join(map(re.escape, sorted({c, c.lower(), c.upper()})))})" for c in part)
        for part in pattern.split("*")
        if not part.isascii()
    )
    return and_(jobs.c.name.ilike(like, escape="/"), *map(jobs.c.name.regexp_match, spelt_out))


def _rows(connection: Connection, query: Select[Any], job_ids: Sequence[str]) -> list[Row[Any]]:
    query = query.select_from(jobs.join(builds))
    by_id = {
        row.id: row
        for ids in _in_pieces(job_ids)
        for row in connection.execute(query.where(jobs.c.id.in_(ids)))
    }
    if gone := [job_id for job_id in job_ids if job_id not in by_id]:
        raise InputError(f"job {gone[0]} was removed by `farm gc`", "submit it again; `farm pin` keeps a job")
    return [by_id[job_id] for job_id in job_ids]


def _in_pieces(job_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (job_ids[start : start + _IDS_A_QUERY] for start in range(0, len(job_ids), _IDS_A_QUERY))


def _by_prefix(connection: Connection, column: ColumnElement[str], prefix: str, length: int) -> str | None:
    # A range, unlike LIKE, uses the index under every collation.
    inside = column.between(prefix.ljust(length, "0"), prefix.ljust(length, "f"))
    matches = connection.scalars(select(column).where(inside).limit(4)).all()
    if len(matches) > 1:
        raise InputError(f"{prefix} is the start of several ids: {', '.join(matches)}", "type more of the id")
    return matches[0] if matches else None
