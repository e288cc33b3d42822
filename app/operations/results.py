"""Sums up a batch, and compares two jobs."""

from app import schemas
from app.access import Caller
from app.operations import batches, jobs
from app.results.comparison import Comparison, compare
from app.results.plot import plot
from app.results.variants import Variant, accuracy_text, by_model
from converters.report import Report
from converters.targets.released import with_cost
from workers.store.jobs import JobFilter
from workers.store.paging import PageRequest
from workers.store.tables import Job

_MOST_JOBS = 200  # Each report is read whole.


def _report(job: Job) -> Report:
    return with_cost(Report.model_validate(job.report))


def batch_summary(caller: Caller, batch_id: str) -> schemas.BatchSummary:
    only = JobFilter(batch_id=batches.find(caller, batch_id).id)
    page = caller.store.jobs.page(caller.owner, only, PageRequest(_MOST_JOBS))
    models = by_model(
        Variant.of(_report(job), model=job.model_name, option_set=job.option_set, folder=job.folder, job_id=job.id)
        for job in page.rows
        if jobs.has_ended(job)
    )
    summaries = [
        schemas.ModelSummary(
            name=own[0].model,
            variants=[schemas.ShownVariant(**one.model_dump(), accuracy=accuracy_text(one)) for one in own],
            plot=plot([own]),
        )
        for own in models
    ]
    return schemas.BatchSummary(models=summaries, is_complete=page.next is None)


def comparison(caller: Caller, old_id: str, new_id: str) -> Comparison:
    return compare(*(_report(jobs.find_ended(caller, job_id)) for job_id in (old_id, new_id)))
