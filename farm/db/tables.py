"""The schema. Times are seconds since the epoch, by the database's clock.

A job is what a user asked for; a build is the work. Identical jobs point at one build.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)

LIVE = ("queued", "running")
_STATES = "state IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')"
_Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite only numbers an INTEGER key by itself
_Json = JSON(none_as_null=True)


def _required(name: str, kind: Any, *more: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *more, nullable=False, **options)


def _build_id(**options: Any) -> Column[Any]:
    return _required("build_id", _Serial, ForeignKey("builds.id", ondelete="CASCADE"), **options)


builds = Table(
    "builds",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("request_key", Text, index=True),
    Column("live_key", Text, unique=True),  # set while in flight, so that identical requests merge
    _required("route", Text),
    Column("pool", Text),  # the local pool that it is meant for
    _required("state", Text),
    _required("priority", Integer),
    _required("force", Boolean),
    _required("timeout", Double),
    _required("tries", Integer),
    _required("memory", BigInteger),  # expected peak, in bytes
    _required("attempt", Integer),  # fences every write of a worker
    Column("worker", Text),
    Column("stage", Text),
    Column("lease_until", Double),
    _required("not_before", Double),
    Column("sent_at", Double),
    _required("created_at", Double),
    Column("finished_at", Double),
    Column("seconds", Double),  # what making the engine took
    Column("engine_key", Text, index=True),
    _required("reusable", Boolean),
    _required("source", Text),
    Column("result", _Json),
    _required("spec", _Json),  # with the collected shapes; late, because it can be large
    _required("excused", Integer, server_default="0"),  # attempts that cost no try
    CheckConstraint(_STATES, name="state"),
    CheckConstraint("(live_key IS NOT NULL) = (state IN ('queued', 'running'))", name="live_key"),
    CheckConstraint("(lease_until IS NOT NULL) = (state = 'running')", name="lease"),
    CheckConstraint("state = 'succeeded' OR NOT reusable", name="reusable"),
    Index(None, "state", "route", "priority", "id"),
    sqlite_autoincrement=True,
)

batches = Table(
    "batches",
    metadata,
    Column("number", _Serial, primary_key=True),
    _required("id", Text, unique=True),
    _required("name", Text),
    _required("created_at", Double),
    _required("size", Integer, server_default="1"),  # how many jobs were asked for
    Column("submitter", Text),
)

# How the jobs of a batch ended that `farm gc` has removed.
removed_jobs = Table(
    "removed_jobs",
    metadata,
    Column("batch_id", Text, ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("id", Text, primary_key=True),
    _required("state", Text),
    _required("cached", Boolean),
)

# One for each client that submits a batch or waits for jobs.
holds = Table(
    "holds",
    metadata,
    Column("id", Text, primary_key=True),
    _required("held_until", Double),
    Column("submitting", Text),  # a batch's id
    _required("job_ids", _Json),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", _Serial, primary_key=True),
    _required("id", Text, unique=True),
    _required("name", Text),
    _required("target", Text),
    _required("state", Text),
    _required("cached", Boolean),
    _required("pinned", Boolean),
    _required("priority", Integer),
    _required("build_id", _Serial, ForeignKey("builds.id"), index=True),
    _required("earlier_builds", _Json),  # before a retry
    Column("batch_id", Text, ForeignKey("batches.id"), index=True),
    _required("place", Integer),  # in its batch
    _required("source", Text),
    _required("shape_flags", _Json),
    Column("error", _Json),
    Column("timings", _Json),
    _required("created_at", Double),
    Column("finished_at", Double),
    Column("submitter", Text),  # a token's name, or "local:USER" for a client that has the database
    Column("asked", _Json),  # what repeating it takes, beyond its build's spec
    Column("pauses", _Json),  # for each retry, when the job had ended and when it was queued again
    _required("paused_seconds", Double, server_default="0"),
    CheckConstraint(_STATES, name="state"),
    CheckConstraint("(finished_at IS NULL) = (state IN ('queued', 'running'))", name="finished"),
    CheckConstraint("(error IS NOT NULL) = (state = 'failed')", name="error"),
    Index(None, "state", "number"),
    Index(None, "name", "number"),
    Index(None, "target", "number"),
    Index(None, "submitter", "number"),
    sqlite_autoincrement=True,
)

attempts = Table(
    "attempts",
    metadata,
    _build_id(primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    _required("worker", Text),
    _required("started_at", Double, index=True),
    Column("finished_at", Double),
    Column("outcome", Text),
    Column("error", _Json),
    _required("stages", _Json),
)

logs = Table(
    "logs",
    metadata,
    Column("id", _Serial, primary_key=True),
    _build_id(),
    _required("attempt", Integer),
    _required("text", Text),
    Index(None, "build_id", "id"),
    sqlite_autoincrement=True,
)

store = Table(
    "store",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    _required("id", Text),
    Column("location", Text),  # where the store was when it was marked with the id; null until then
    CheckConstraint("number = 1", name="one_row"),
)

blobs = Table(
    "blobs",
    metadata,
    Column("sha256", Text, primary_key=True),
    _required("bytes", BigInteger),
    Column("stamp", Text),  # the store's version of the blob when its content was last known to be right
    _required("held_until", Double),  # keeps a blob between its upload and the row that names it
)

# What a build made, and also what it needs: the kinds "model", "sample" and "borrowed".
artifacts = Table(
    "artifacts",
    metadata,
    _build_id(primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _required("sha256", Text, ForeignKey("blobs.sha256"), index=True),
    _required("bytes", BigInteger),
)

conversions = Table(
    "conversions",
    metadata,
    Column("key", Text, primary_key=True),
    _build_id(index=True),
    _required("attempt", Integer),
    Column("result", _Json),  # null while that attempt is converting
)

timing_caches = Table(
    "timing_caches",
    metadata,
    Column("key", Text, primary_key=True),
    Column("sha256", Text, ForeignKey("blobs.sha256"), primary_key=True),
    _required("bytes", BigInteger),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("pool", Text),
    _required("offer", _Json),
    _required("slots", Integer),
    _required("draining", Boolean),
    _required("started_at", Double),
    _required("alive_until", Double),
    Column("fault", Text),  # why it has stepped out
)

# Totals since the farm began, which outlive the jobs that `farm gc` removes.
counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("label", Text, primary_key=True),
    _required("value", Double),
)

shape_sets = Table(
    "shape_sets",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("name", Text, unique=True),
    _required("created_at", Double),
    Column("submitter", Text),  # who made it
)

shape_counts = Table(
    "shape_counts",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("set_id", _Serial, ForeignKey("shape_sets.id", ondelete="CASCADE")),
    _required("digest", Text),
    _required("shapes", _Json),
    _required("tensor_values", _Json),
    _required("count", BigInteger),
    UniqueConstraint("set_id", "digest"),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    _required("digest", Text, unique=True),  # of the secret
    _required("read_only", Boolean),
    _required("created_at", Double),
    Column("expires_at", Double),
    Column("revoked_at", Double),
)

receipts = Table(
    "receipts",
    metadata,
    Column("key", Text, primary_key=True),
    _required("created_at", Double, index=True),
)
