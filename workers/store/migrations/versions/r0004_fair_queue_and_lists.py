"""Keys take turns in the queue, lists show verdicts, and a batch remembers the jobs that were deleted from it."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_STEP = 200


def upgrade() -> None:
    op.add_column("jobs", sa.Column("inputs_name", sa.Text))
    op.add_column("jobs", sa.Column("verification", sa.String(16)))
    op.add_column("batches", sa.Column("deleted", sa.JSON))
    op.drop_index("ix_jobs_queue", "jobs")
    op.create_index("ix_jobs_queue", "jobs", ["status", "queue", "owner", "turn", "created_at"])
    _copy_verdicts()


def _copy_verdicts() -> None:
    """Fills the new column from the reports, in Python: PostgreSQL can't query JSON that has a zero character."""
    jobs = sa.table("jobs", sa.column("id"), sa.column("report", sa.JSON), sa.column("verification"))
    reports = sa.select(jobs.c.id, jobs.c.report).order_by(jobs.c.id).limit(_STEP)
    update = jobs.update().where(jobs.c.id == sa.bindparam("job")).values(verification=sa.bindparam("verdict"))
    connection, last = op.get_bind(), ""
    while rows := connection.execute(reports.where(jobs.c.id > last)).all():
        verdicts = [
            {"job": job, "verdict": report.get("verification", {}).get("status", "skipped") if report else None}
            for job, report in rows
        ]
        connection.execute(update, verdicts)
        last = rows[-1].id
