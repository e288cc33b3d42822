"""Opens the database, and brings its schema up to date."""

import fcntl
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, Engine, create_engine, make_url, text

from workers.settings import Settings

_MIGRATION_LOCK = 0x4C4F5752  # Any number that all processes agree on.


def open_database(settings: Settings) -> Engine:
    default = URL.create("sqlite", database=str(settings.folder(".") / "jobs.sqlite"))
    url = make_url(settings.database_url or default)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    is_sqlite = url.get_backend_name() == "sqlite"
    engine = create_engine(
        url, pool_pre_ping=not is_sqlite, connect_args={"timeout" if is_sqlite else "connect_timeout": 30}
    )

    # The API and the workers start together; one migrates while the others wait.
    with (settings.data_dir / ".migration.lock").open("a") as lock, engine.connect() as connection:
        if is_sqlite:
            fcntl.flock(lock, fcntl.LOCK_EX)
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # The driver would leave DDL outside a transaction.
        else:
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(config, "head")
        connection.commit()
    return engine
