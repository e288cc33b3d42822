"""Opens the database, and brings its schema up to date."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, Engine, create_engine, exc, func, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, sessionmaker

from workers.settings import Settings

UNAVAILABLE = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)

# Without these timeouts, a call to a server that vanished silently would hang for 15 minutes.
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}


class Lock(IntEnum):
    """The ids of the advisory locks. The values are arbitrary, but all processes must agree on them."""

    MIGRATION = 0x4C4F5752
    SUBMISSION = 0x4C4F5753
    BLOBS = 0x4C4F5754


class Database:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._is_sqlite = engine, engine.dialect.name == "sqlite"
        self._sessions = sessionmaker(engine, expire_on_commit=False)

    @contextmanager
    def transaction(self, lock: Lock | None = None) -> Iterator[Session]:
        """Opens a transaction. Transactions with the same lock are serialized, across all machines."""
        with self._sessions.begin() as session:
            if lock and self._is_sqlite:
                session.connection().exec_driver_sql("BEGIN IMMEDIATE")
            elif lock:
                session.execute(select(func.pg_advisory_xact_lock(lock.value)))
            yield session

    def has_room_for_bulk_deletion(self) -> bool:
        """False if the disk might not hold SQLite's log of a large deletion, which can be the database's size."""
        file = Path(self.engine.url.database or "")
        return not self._is_sqlite or shutil.disk_usage(file).free > 2 * file.stat().st_size

    def insert(self, table: Any) -> sqlite.Insert | postgresql.Insert:
        """Returns the dialect's own INSERT, which supports ON CONFLICT."""
        return sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)


def open_database(settings: Settings) -> Database:
    default = URL.create("sqlite", database=str(settings.folder(".") / "jobs.sqlite"))
    url = make_url(settings.database_url or default)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    is_sqlite = url.get_backend_name() == "sqlite"
    arguments = {"timeout": 30} if is_sqlite else {k: x for k, x in _POSTGRES_TIMEOUTS.items() if k not in url.query}
    database = Database(create_engine(url, pool_pre_ping=not is_sqlite, connect_args=arguments, hide_parameters=True))

    # The API and the workers start together; one migrates while the others wait.
    with (settings.data_dir / ".migration.lock").open("a") as lock:
        if is_sqlite:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with database.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        with database.transaction(Lock.MIGRATION) as session:
            config = Config(attributes={"connection": session.connection()})
            config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(config, "head")
    return database
