"""What became of each batch, counting the jobs that it never got and those that `farm gc` removed."""

from collections import Counter
from typing import Any

from sqlalchemy import Select, func, literal, select, union_all

from farm.db import holds, lapsed
from farm.db.database import Database
from farm.db.tables import batches, jobs, removed_jobs
from farm.errors import InputError
from farm.records.reports import BatchState, BatchSummary

# The first of these that any job is in gives the batch its state.
_STATES: dict[str, BatchState] = {
    "submitting": "running",
    "queued": "running",
    "running": "running",
    "failed": "failed",
    "missing": "incomplete",
    "cancelled": "cancelled",
}


def latest(database: Database, limit: int, offset: int = 0) -> list[BatchSummary]:
    return _summaries(database, select(batches).order_by(batches.c.number.desc()).limit(limit).offset(offset))


def summary(database: Database, batch_id: str) -> BatchSummary:
    for found in _summaries(database, select(batches).where(batches.c.id == batch_id)):
        return found
    raise InputError(f"{batch_id} was removed by `farm gc`", "submit it again; `farm pin` keeps a batch")


def _summaries(database: Database, chosen: Select[tuple[object, ...]]) -> list[BatchSummary]:
    with database.reading() as connection:
        rows = connection.execute(chosen).all()
        # Read before the jobs: a submitter that ends in between has then made all of its own.
        being_submitted = holds.batches_being_submitted(connection)
        tallies: dict[str, Counter[str]] = {row.id: Counter() for row in rows}
        removed: Counter[str] = Counter()
        each = union_all(
            *(
                select(
                    table.c.batch_id,
                    state.label("state"),
                    table.c.cached,
                    literal(table is jobs).label("kept"),
                ).where(table.c.batch_id.in_(tallies))
                for table, state in ((jobs, lapsed.JOB_STATE), (removed_jobs, removed_jobs.c.state))
            )
        ).subquery()
        counts: Any = select(*each.c, func.count()).group_by(*each.c)
        for batch_id, state, cached, is_kept, count in connection.execute(counts):
            tallies[batch_id]["cached" if cached else state] += count
            removed[batch_id] += 0 if is_kept else count
    found = []
    for row in rows:
        tally = tallies[row.id]
        if (lacking := row.size - tally.total()) > 0:
            tally["submitting" if row.id in being_submitted else "missing"] = lacking
        found.append(
            BatchSummary(
                id=row.id,
                name=row.name,
                created_at=row.created_at,
                state=next((state for kind, state in _STATES.items() if tally[kind]), "succeeded"),
                size=tally.total(),
                jobs=dict(tally),
                removed=removed[row.id],
                submitter=row.submitter,
            )
        )
    return found
