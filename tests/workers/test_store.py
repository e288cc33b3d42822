import hashlib
import io
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from converters.report import Report
from tests.support.servers import Postgres, Server, lowerdeck, until
from workers.recovery import recover_abandoned_jobs
from workers.results import cancel, publish
from workers.settings import Settings
from workers.store import Store, migrations
from workers.store.blobs import NewBlob
from workers.store.jobs import JobFilter
from workers.store.paging import PageRequest, Position
from workers.store.retention import delete_some_older_than
from workers.store.submission import NewJob, QueueFull
from workers.store.tables import Base, Batch, Job, UploadKind, new_id, now

TOSA = ["tosa"]
SUCCESS = Report(target="tosa", status="succeeded")


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    if request.param == "sqlite":
        return Settings(data_dir=tmp_path, database_url=f"sqlite:///{tmp_path}/jobs.sqlite")
    url, name = request.getfixturevalue("postgres").url.replace("postgresql:", "postgresql+psycopg:"), f"d{new_id()}"
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    return Settings(data_dir=tmp_path, database_url=url.removesuffix("postgres") + name)


@pytest.fixture
def store(settings):
    yield (store := Store(settings))
    store.database.engine.dispose()


def order(name="m", digest="0" * 64, owner="", **fields):
    return NewJob(owner, "tosa", {}, name, digest, **{"use_cache": False, **fields})


def add_batch(store, name, count, digest="0" * 64):
    batch = Batch(id=new_id(), owner="", name=name, request_sha256="", created_at=now())
    return store.submission.add_batch(batch, [order(name, digest, batch_id=batch.id)] * count, [])


def tables_at(connection, revision):
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(migrations.__file__).parent))
    command.upgrade(config, revision)
    (found := sa.MetaData()).reflect(connection)
    return found.tables


def test_migrations_make_the_tables_that_the_code_expects(store):
    with store.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def found_by(store, text):
    """Returns how many jobs, batches and models a search finds."""
    wanted = PageRequest(50)
    pages = (
        store.jobs.page("", JobFilter(name=text), wanted),
        store.batches.page("", text, wanted),
        store.uploads.page("", UploadKind.MODEL, text, wanted),
    )
    return [len(page.rows) for page in pages]


def test_a_search_ignores_case_in_every_script_and_how_accents_are_encoded(store):
    searches = {"Übersetzer": "übersetzer", "Cafe\u0301": "CAFÉ", "Größe": "GRÖSSE", "МОДЕЛЬ": "модель", "5%_": "%_"}
    for name in searches:
        add_batch(store, name, 1)
        for given in ("renamed", name):
            store.uploads.add("", UploadKind.MODEL, given, NewBlob.of(io.BytesIO(name.encode())))
    assert {text: found_by(store, text) for text in searches.values()} == {x: [1, 1, 1] for x in searches.values()}
    assert found_by(store, "renamed") == [0, 0, 0]


@pytest.mark.parametrize("limit", [3, 4])
def test_paging_back_gives_the_same_pages(store, limit):
    add_batch(store, "b", 9)
    with store.database.transaction() as session:  # Ids must break the ties.
        session.execute(sa.update(Job).values(created_at=now()))

    def page(**cursor):
        return store.jobs.page("", JobFilter(), PageRequest(limit, **{k: Position.parse(x) for k, x in cursor.items()}))

    down = [page()]
    while down[-1].next:
        down.append(page(after=down[-1].next))
    up = [down[-1]]
    while up[-1].previous:
        up.append(page(before=up[-1].previous))
    there, back = ([([job.id for job in x.rows], x.previous, x.next) for x in pages] for pages in (down, up[::-1]))
    assert (there, len({job for ids, _, _ in there for job in ids})) == (back, 9)


def test_stored_names_become_searchable_and_stored_retries_are_counted(settings):
    with sa.create_engine(settings.database_url, poolclass=sa.NullPool).begin() as connection:
        tables, name, digest = tables_at(connection, "0005"), "Übersetzer", "0" * 64
        row = {"target": "tosa", "options": {}, "model_name": name, "model_sha256": digest, "stages": []}
        row |= {"attempts": 0, "status": "failed", "batch_id": "b"}
        for number, folder in enumerate("abaa"):
            own = {"id": str(number), "folder": folder, "superseded": number in (0, 2), "created_at": now()}
            connection.execute(tables["jobs"].insert().values(row | own))
        named = {"owner": "", "name": name, "created_at": now()}
        connection.execute(tables["batches"].insert().values(id="b", request_sha256="", **named))
        upload = {"sha256": digest, "kind": "model", "bytes": 1, "used_at": now()}
        connection.execute(tables["uploads"].insert().values(upload | named))
    store = Store(settings)
    assert found_by(store, "übers") == [4, 1, 1]
    assert [store.jobs.get("", job).retry for job in "0123"] == [0, 0, 1, 2]
    store.database.engine.dispose()


def test_each_job_is_claimed_once(store):
    created = [store.submission.add_job(order()).id for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        claims = list(pool.map(lambda _: list(iter(lambda: store.leases.claim_next(TOSA, 30), None)), range(4)))
    assert sorted(job.id for mine in claims for job in mine) == sorted(created)


def test_a_worker_that_lost_its_lease_cannot_end_the_job(settings, store, tmp_path):
    store.submission.add_job(order())
    stale = store.leases.claim_next(TOSA, -1)
    recover_abandoned_jobs(settings, store)
    current = store.leases.claim_next(TOSA, 30)
    assert not store.leases.renew(stale, 30, [])
    assert not publish(store, stale, Report(target="tosa"), tmp_path)
    assert list(tmp_path.glob("blobs/*/*")) == []
    assert publish(store, current, SUCCESS, tmp_path)
    assert (store.jobs.get("", current.id).status, current.attempts) == ("succeeded", 2)
    assert [(total.status, total.jobs) for total in store.activity.totals()] == [("succeeded", 1)]


def next_names(store, count):
    return "".join(store.leases.claim_next(TOSA, 30).model_name for _ in range(count))


def test_single_jobs_go_first_and_batches_take_turns(store):
    add_batch(store, "a", 100)
    assert next_names(store, 30) == "a" * 30
    add_batch(store, "b", 3)
    store.submission.add_job(order("1"))
    store.submission.add_job(order("2"))
    assert next_names(store, 10) == "12abababaa"


def test_steady_single_jobs_do_not_starve_a_batch(store):
    add_batch(store, "b", 3)
    for _ in range(10):
        store.submission.add_job(order("1"))
    assert next_names(store, 13) == "111b111b111b1"


def test_one_key_neither_fills_the_queue_nor_holds_it_up_for_another(settings):
    store = Store(settings.model_copy(update={"max_queued_jobs": 5}))
    for _ in range(5):
        store.submission.add_job(order("a", owner="ann"))
    with pytest.raises(QueueFull):
        store.submission.add_job(order("a", owner="ann"))
    for _ in range(2):
        store.submission.add_job(order("b", owner="bob"))
    assert next_names(store, 7) == "ababaaa"


def test_a_slow_removal_holds_up_only_a_writer_of_that_blob(store, monkeypatch):
    has_started, may_end, remove = threading.Event(), threading.Event(), store.blobs.backend.remove

    def slow_remove(digest):
        has_started.set()
        assert may_end.wait(30)
        remove(digest)

    def store_for_a_job(text):
        with store.blobs.storing([content := NewBlob.of(text)]):
            return store.submission.add_job(order(digest=content.sha256))

    store.jobs.delete(store_for_a_job("old").id)
    monkeypatch.setattr(store.blobs.backend, "remove", slow_remove)
    with ThreadPoolExecutor(3) as pool:
        pool.submit(store.blobs.collect)
        assert has_started.wait(10)
        again = pool.submit(store_for_a_job, "old")
        pool.submit(store_for_a_job, "other").result(5)
        assert store.leases.renew(store.leases.claim_next(TOSA, 30), 30, [])
        assert not again.done()
        may_end.set()
    assert store.blobs.backend.has(again.result().model_sha256)


def test_racing_requests_share_one_job_and_never_overfill_the_queue(settings):
    submission = Store(settings.model_copy(update={"max_queued_jobs": 5})).submission

    def submit(key):
        try:
            return submission.add_job(order(idempotency_key=key)).id
        except QueueFull:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(submit, ["same"] * 8))) == 1
        assert len(list(filter(None, pool.map(submit, [None] * 12)))) == 4


def test_a_blob_in_use_is_never_removed(store, tmp_path):
    def churn(seed):
        choices = random.Random(seed)
        for _ in range(25):
            with store.blobs.storing([content := NewBlob.of(choices.choice("ab"))]):
                store.blobs.collect()
                job = store.submission.add_job(order(digest=content.sha256))
            store.blobs.collect()
            assert store.blobs.backend.has(content.sha256)
            store.jobs.delete(job.id)
            store.blobs.collect()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    store.blobs.collect()
    assert list(tmp_path.glob("blobs/*/*")) == []


def test_retention_keeps_what_is_recent_or_in_use(store, tmp_path):
    def stored(text):
        with store.blobs.storing([content := NewBlob.of(text)]):
            return store.uploads.add("", UploadKind.MODEL, text, content)[0].sha256

    def finished(job):
        publish(store, store.leases.claim_next(TOSA, 30), SUCCESS, tmp_path)
        return job

    unused, of_old, of_waiting = map(stored, "abc")
    old = finished(store.submission.add_job(order(digest=of_old)))
    old_batch, half_done = add_batch(store, "old", 2, of_old), add_batch(store, "half", 2, of_waiting)
    cancel(store, [*store.batches.jobs(old_batch.id), store.batches.jobs(half_done.id)[0]])
    cutoff = now()
    recent = store.submission.add_job(order(digest=of_old, use_cache=True))
    assert recent.cached

    while delete_some_older_than(store.database, cutoff):
        pass
    store.blobs.collect()
    assert (store.jobs.get("", old.id), store.batches.get("", old_batch.id)) == (None, None)
    assert store.batches.counts(half_done.id) == {"cancelled": 1, "queued": 1}
    assert [store.blobs.backend.has(digest) for digest in (unused, of_old, of_waiting)] == [False, True, True]
    assert [store.blobs.backend.has(artifact.sha256) for artifact in store.jobs.artifacts(recent.id)] == [True]


def test_a_key_adopts_only_what_has_no_owner(store):
    unowned, bobs = (store.submission.add_job(order(owner=owner)) for owner in ("", "bob"))
    ann = store.keys.find(store.keys.create("ann")).id
    store.keys.adopt("ann")
    assert [bool(store.jobs.get(ann, job.id)) for job in (unowned, bobs)] == [True, False]


@pytest.mark.extended
def test_a_worker_applies_retention_and_clears_up_after_crashes(tmp_path, example):
    store = Store(Settings(data_dir=tmp_path))
    with store.database.transaction() as session:  # What a process leaves that dies while it stores.
        orphan = NewBlob.of("orphan")
        session.execute(sa.insert(Base.metadata.tables["blob_holds"]).values((orphan.sha256, "dead", now())))
        with orphan.open() as source:
            store.blobs.backend.put(orphan.sha256, source)
    with Server(tmp_path, targets="tosa", retention_days=timedelta(seconds=2) / timedelta(days=1)) as server:
        server.assert_whole(job := server.convert(example, "tosa"))
        server.store(example)
        until(lambda: not list(tmp_path.glob("blobs/*/*")))
        assert server.http.get(f"/v1/jobs/{job['id']}").status_code == 404


@pytest.mark.extended
def test_a_database_of_revision_0001_opens_whole(settings, tmp_path, example):
    report = {"format_version": 1, "converter_version": "0.1.0", "status": "succeeded", "target": "tosa"}
    blobs = {"model": example.read_bytes(), "report": json.dumps(report).encode()}
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in blobs.items()}
    for name, digest in digests.items():
        (tmp_path / "blobs" / digest[:2]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "blobs" / digest[:2] / digest).write_bytes(blobs[name])
    with sa.create_engine(settings.database_url, poolclass=sa.NullPool).begin() as connection:
        old = tables_at(connection, "0001")
        row = {"target": "tosa", "options": {}, "model_name": "m", "model_sha256": digests["model"], "stages": []}
        row |= {"attempts": 0, "created_at": datetime(2020, 1, 1, tzinfo=UTC)}
        connection.execute(old["jobs"].insert().values(id="done", status="succeeded", report=report, **row))
        connection.execute(old["jobs"].insert().values(id="waiting", status="queued", **row))
        connection.execute(
            old["artifacts"].insert().values(("done", "report.json", len(blobs["report"]), digests["report"]))
        )

    with Server(tmp_path, targets="tosa", database_url=settings.database_url) as server:
        server.assert_whole(server.job("waiting", wait=60))
        assert report.items() <= server.job("done")["report"].items()
        key = [lowerdeck("keys", x, "ci", env=server.process.environ(), cwd=tmp_path) for x in ("create", "adopt")][0]  # noqa: RUF015
        server.http.headers["Authorization"] = f"Bearer {key.stdout.strip()}"
        assert {job["id"] for job in server.get("/v1/jobs")["jobs"]} == {"done", "waiting"}
        assert server.http.get("/v1/jobs/done/artifacts/report.json").content == blobs["report"]


def test_cancelling_takes_few_statements_and_spares_a_job_that_ended_meanwhile(store, tmp_path):
    batch = add_batch(store, "large", 300)
    jobs, statements = store.batches.jobs(batch.id), []
    publish(store, done := store.leases.claim_next(TOSA, 30), SUCCESS, tmp_path)
    sa.event.listen(store.database.engine, "before_cursor_execute", lambda *event: statements.append(event[2]))
    cancel(store, jobs)
    assert len(statements) < 60
    assert store.batches.counts(batch.id) == {"cancelled": 299, "succeeded": 1}
    assert store.jobs.get("", done.id).report["status"] == "succeeded"
    last = store.jobs.get("", next(job.id for job in reversed(jobs) if job.id != done.id))
    assert (last.report["diagnostics"][0]["code"], last.finished_at is None) == ("cancelled", False)
    assert [len(own) for own in store.batches.artifacts(batch.id).values()] == [1] * 300
