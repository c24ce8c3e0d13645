"""Whose each job, batch and shape set is."""

from sqlalchemy import func, select

from farm.db.database import Database
from farm.db.tables import LIVE, batches, jobs, shape_sets


def of_job(database: Database, job_id: str) -> list[str | None]:
    """Empty if there is no such job. A job of release 0.1.0 has None."""
    return database.column(select(jobs.c.submitter).where(jobs.c.id == job_id))


def of_batch(database: Database, batch_id: str) -> list[str | None]:
    return database.column(select(batches.c.submitter).where(batches.c.id == batch_id))


def of_shape_set(database: Database, name: str) -> list[str | None]:
    return database.column(select(shape_sets.c.submitter).where(shape_sets.c.name == name))


def unfinished_jobs(database: Database, submitter: str) -> int:
    # The name is not in the WHERE, or its index would lead through all of that person's history.
    counts = select(jobs.c.submitter, func.count()).where(jobs.c.state.in_(LIVE))
    found = database.rows(counts.group_by(jobs.c.state, jobs.c.submitter))
    return sum(count for name, count in found if name == submitter)
