"""Names are searched in a case-folded copy, and a job knows which retry it is."""

import unicodedata
from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    for table, key, name in (("jobs", "id", "model_name"), ("batches", "id", "name"), ("uploads", "sha256", "name")):
        op.add_column(table, sa.Column("folded_name", sa.Text, nullable=False, server_default=""))
        _fold_names(table, key, name)
    op.add_column("jobs", sa.Column("retry", sa.Integer, nullable=False, server_default="0"))
    _count_retries()


def _fold_names(table: str, key: str, name: str) -> None:
    rows = op.get_bind().execute(sa.text(f"SELECT {key}, {name} FROM {table}"))
    values = [
        {"key": one, "name": text, "folded": unicodedata.normalize("NFKC", text).casefold()} for one, text in rows
    ]
    if values:
        update = f"UPDATE {table} SET folded_name = :folded WHERE {key} = :key AND {name} = :name"
        op.get_bind().execute(sa.text(update), values)


def _count_retries() -> None:
    """Numbers the jobs that share a folder of a batch, since a retry takes the folder of the job that it replaces."""
    retried = "batch_id IN (SELECT batch_id FROM jobs WHERE superseded)"
    rows = op.get_bind().execute(sa.text(f"SELECT id, batch_id, folder FROM jobs WHERE {retried} ORDER BY created_at"))
    earlier, values = Counter[tuple[str, str]](), []
    for job, batch, folder in rows:
        values.append({"job": job, "retry": earlier[batch, folder]})
        earlier[batch, folder] += 1
    if values:
        op.get_bind().execute(sa.text("UPDATE jobs SET retry = :retry WHERE id = :job"), values)
