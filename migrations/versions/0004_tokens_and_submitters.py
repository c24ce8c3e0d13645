"""Tokens, whose each job is, what it asked for beyond its spec, and when it waited for a retry."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("read_only", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("revoked_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_tokens")),
        sa.UniqueConstraint("digest", name=op.f("uq_tokens_digest")),
    )
    op.create_table(
        "receipts",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_receipts")),
    )
    op.create_index(op.f("ix_receipts_created_at"), "receipts", ["created_at"])
    for table in ("jobs", "batches", "shape_sets"):
        op.add_column(table, sa.Column("submitter", sa.Text(), nullable=True))
    op.add_column("jobs", sa.Column("asked", sa.JSON(none_as_null=True), nullable=True))
    op.add_column("jobs", sa.Column("pauses", sa.JSON(none_as_null=True), nullable=True))
    op.add_column("jobs", sa.Column("paused_seconds", sa.Double(), nullable=False, server_default="0"))
    op.create_index(op.f("ix_jobs_submitter_number"), "jobs", ["submitter", "number"])
    op.create_index(op.f("ix_attempts_started_at"), "attempts", ["started_at"])
