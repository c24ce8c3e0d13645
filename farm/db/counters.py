"""Running totals, changed in the transaction of the event that they count."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from farm.db.database import Database
from farm.db.tables import counters

JOBS = "jobs"  # finished, by outcome: built, cached, failed or cancelled
RETRIES = "retries"  # of those, the ones that were queued again, by the same outcomes
FAILURES = "failures"  # failed attempts, by error code
SECONDS_SAVED = "seconds_saved"  # build time that cached jobs did not spend; no label
STAGE_SECONDS = "stage_seconds"  # by stage
STAGE_RUNS = "stage_runs"  # by stage


def add(database: Database, connection: Connection, amounts: Mapping[tuple[str, str], float]) -> None:
    # Last in its transaction and in one order, since every worker wants these rows.
    rows = [{"name": n, "label": label, "value": v} for (n, label), v in sorted(amounts.items()) if v]
    if rows:
        insert = database.insert(counters)
        total = {"value": counters.c.value + insert.excluded.value}
        connection.execute(insert.on_conflict_do_update(index_elements=["name", "label"], set_=total), rows)


def read(database: Database) -> dict[str, dict[str, float]]:
    totals: dict[str, dict[str, float]] = {}
    for name, label, value in database.rows(select(counters)):
        totals.setdefault(name, {})[label] = value
    return totals
