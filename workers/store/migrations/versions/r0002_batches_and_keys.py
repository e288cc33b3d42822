"""Batches, stored models, API keys, the cache, and what workers and metrics need."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _extend_jobs()
    op.create_table(
        "batches",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("owner", sa.String(32), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("request_sha256", sa.String(64), nullable=False),
        sa.Column("idempotency_key", sa.String(255)),
        sa.Column("created_at", _TIME, nullable=False),
    )
    op.create_index("ix_batches_list", "batches", ["owner", "created_at", "id"])
    op.create_index("ix_batches_idempotency", "batches", ["idempotency_key", "owner"], unique=True)
    op.create_table(
        "uploads",
        sa.Column("sha256", sa.String(64), primary_key=True),
        sa.Column("owner", sa.String(32), primary_key=True),
        sa.Column("kind", sa.String(16), primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("bytes", sa.BigInteger, nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("used_at", _TIME, nullable=False),
    )
    op.create_table(
        "blob_holds",
        sa.Column("sha256", sa.String(64), primary_key=True),
        sa.Column("holder", sa.String(32), primary_key=True),
        sa.Column("expires_at", _TIME, nullable=False, index=True),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("name", sa.String(255), nullable=False, unique=True),
        sa.Column("sha256", sa.String(64), nullable=False, unique=True),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("revoked_at", _TIME),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("targets", sa.JSON, nullable=False),
        sa.Column("slots", sa.Integer, nullable=False),
        sa.Column("expires_at", _TIME, nullable=False),
    )
    op.create_table(
        "totals",
        sa.Column("target", sa.String(32), primary_key=True),
        sa.Column("status", sa.String(16), primary_key=True),
        sa.Column("jobs", sa.BigInteger, nullable=False),
        sa.Column("cached", sa.BigInteger, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
    )


def _extend_jobs() -> None:
    op.add_column("jobs", sa.Column("owner", sa.String(32), nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("turn", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("idempotency_key", sa.String(255)))
    op.add_column("jobs", sa.Column("use_cache", sa.Boolean, nullable=False, server_default=sa.true()))
    op.add_column("jobs", sa.Column("cache_key", sa.String(64)))
    op.add_column("jobs", sa.Column("cached", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("batch_id", sa.String(32)))
    op.add_column("jobs", sa.Column("option_set", sa.Text))
    op.add_column("jobs", sa.Column("folder", sa.Text))
    op.add_column("jobs", sa.Column("superseded", sa.Boolean, nullable=False, server_default=sa.false()))
    op.drop_index("ix_jobs_status_created_at", "jobs")
    op.create_index("ix_jobs_queue", "jobs", ["status", "target", "turn", "created_at"])
    op.create_index("ix_jobs_list", "jobs", ["owner", "created_at", "id"])
    op.create_index("ix_jobs_list_by_status", "jobs", ["owner", "status", "created_at", "id"])
    op.create_index("ix_jobs_list_by_target", "jobs", ["owner", "target", "created_at", "id"])
    op.create_index("ix_jobs_list_by_model", "jobs", ["owner", "model_sha256", "created_at", "id"])
    op.create_index("ix_jobs_batch", "jobs", ["batch_id", "superseded", "status"])
    op.create_index("ix_jobs_cache", "jobs", ["cache_key", "owner", "created_at"])
    op.create_index("ix_jobs_idempotency", "jobs", ["idempotency_key", "owner"], unique=True)
    op.create_index("ix_jobs_finished_at", "jobs", ["finished_at"])
