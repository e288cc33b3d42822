"""The Celery app. A message carries nothing: it wakes a worker, which then asks the job table for work."""

import logging
from typing import Any

from celery import Celery

from workers.settings import Settings

WAKE_TASK = "lowerdeck.convert_queued_jobs"

logger = logging.getLogger(__name__)


def _transport(settings: Settings) -> tuple[str, dict[str, Any]]:
    if settings.broker_url:
        return settings.broker_url, {"socket_connect_timeout": 2, "socket_timeout": 5}
    messages = str(settings.folder("queue/messages"))
    folders = {
        "data_folder_in": messages,
        "data_folder_out": messages,
        "control_folder": str(settings.folder("queue/control")),
    }
    return "filesystem://", {**folders, "polling_interval": 0.05}


def make_celery(settings: Settings) -> Celery:
    url, options = _transport(settings)
    celery = Celery("lowerdeck", set_as_current=False)
    celery.conf.update(
        broker_url=url,
        broker_transport_options=options,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_default_queue="lowerdeck",
        task_ignore_result=True,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    return celery


def wake_a_worker(celery: Celery) -> None:
    """A failure loses nothing: idle workers look for queued jobs and send the message again."""
    try:
        with celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            celery.send_task(WAKE_TASK, connection=connection, retry=False)
    except Exception as failure:
        logger.warning("The broker can't be reached, so jobs wait: %s", failure)


def check_broker(celery: Celery) -> None:
    with celery.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
