from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from converters.report import Report
from tests.support.servers import postgres_server
from workers.recovery import recover_abandoned_jobs
from workers.results import publish
from workers.settings import Settings
from workers.store import Store
from workers.store.tables import Base


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    if request.param == "sqlite":
        yield Settings(data_dir=tmp_path)
    else:
        with postgres_server() as url:
            yield Settings(data_dir=tmp_path, database_url=url)


def test_migrations_make_the_tables_that_the_code_expects(settings):
    with Store.open(settings).jobs.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_each_job_is_claimed_once(settings):
    jobs = Store.open(settings).jobs
    created = [jobs.create("tosa", {}, "m", "0" * 64, None).id for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        claims = list(pool.map(lambda _: list(iter(lambda: jobs.claim_next(30), None)), range(4)))
    assert sorted(job.id for mine in claims for job in mine) == sorted(created)


def test_a_worker_that_lost_its_lease_cannot_end_the_job(settings, tmp_path):
    store = Store.open(settings)
    store.jobs.create("tosa", {}, "m", "0" * 64, None)
    stale = store.jobs.claim_next(-1)
    recover_abandoned_jobs(settings, store)
    current = store.jobs.claim_next(30)
    assert not store.jobs.renew(stale, 30, [])
    assert not publish(store, stale, Report(target="tosa"), tmp_path)
    assert list(tmp_path.glob("blobs/*/*")) == []
    assert publish(store, current, Report(target="tosa", status="succeeded"), tmp_path)
    assert (store.jobs.get(current.id).status, current.attempts) == ("succeeded", 2)
