"""A job has a kind and a queue. Describing a model was a job for the target "inspect"."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("kind", sa.String(16), nullable=False, server_default="conversion"))
    op.add_column("jobs", sa.Column("queue", sa.String(32), nullable=False, server_default=""))
    op.execute("UPDATE jobs SET queue = target")
    op.execute("UPDATE jobs SET kind = 'inspection', target = '' WHERE target = 'inspect'")
    op.drop_index("ix_jobs_queue", "jobs")
    op.create_index("ix_jobs_queue", "jobs", ["status", "queue", "turn", "created_at"])
