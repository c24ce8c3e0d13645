"""Builds whose lease has run out. Until a worker takes one back, its row still says that it runs."""

from sqlalchemy import case, exists

from farm.db.database import NOW
from farm.db.tables import builds, jobs
from farm.records.results import Failure

HAS_LAPSED = builds.c.lease_until < NOW
_its = builds.alias("its_build")
_IS_ADRIFT = exists().where(_its.c.id == jobs.c.build_id, _its.c.lease_until < NOW).correlate(jobs)
JOB_STATE = case((jobs.c.state != "running", jobs.c.state), (_IS_ADRIFT, "queued"), else_="running")


def worker_lost(worker: str) -> Failure:
    return Failure(
        code="worker-lost",
        message=f"worker {worker} stopped answering during the build",
        hint="see that worker's log, then `farm retry`",
    )
