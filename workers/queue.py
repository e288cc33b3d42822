"""The Celery app. A message carries nothing: it wakes a worker, which then asks the job table for work."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu import Connection

from workers.settings import Settings

WAKE_TASK = "lowerdeck.convert_queued_jobs"
_MOST_MESSAGES = 16  # More are needless: a worker that was woken runs jobs until the queue is empty.

logger = logging.getLogger(__name__)


def broker_queue(queue: str) -> str:
    return f"lowerdeck.{queue}"


def _with_certificate_check(url: str) -> str:
    """Turns on certificate checks for a rediss:// URL, which kombu omits by default. The URL's own parameters win."""
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return url
    query = {"ssl_cert_reqs": "required", **dict(parse_qsl(parts.query))}
    return parts._replace(query=urlencode(query)).geturl()


def _transport(settings: Settings) -> tuple[str, dict[str, Any]]:
    if settings.broker_url:
        # Without emulated acknowledgements there is no visibility timeout, and no failed one can stall a worker.
        options = {"socket_connect_timeout": 2, "socket_timeout": 5, "ack_emulation": False}
        return _with_certificate_check(settings.broker_url), options
    messages = str(settings.folder("queue/messages"))
    folders = {
        "data_folder_in": messages,
        "data_folder_out": messages,
        "control_folder": str(settings.folder("queue/control")),
    }
    return "filesystem://localhost", {**folders, "polling_interval": 0.05}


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


@contextmanager
def _sending_connection(celery: Celery) -> Iterator[Connection]:
    """Yields a connection on which each message appears atomically.

    kombu's folder transport writes a message in place, and a worker that reads it half written stops. So messages are
    written to a folder of their own, and then renamed.
    """
    options = celery.conf.broker_transport_options
    if "data_folder_out" not in options:
        with celery.connection_for_write() as connection:
            yield connection
        return
    messages = Path(options["data_folder_out"])
    with tempfile.TemporaryDirectory(dir=messages.parent) as outbox:
        with celery.connection_for_write(transport_options={"data_folder_out": outbox}) as connection:
            yield connection
        for message in Path(outbox).iterdir():
            message.rename(messages / message.name)


def wake_workers(celery: Celery, queues: Iterable[str]) -> None:
    """Sends a message to each new job's queue. A failure loses nothing: idle workers resend it while jobs wait."""
    try:
        with _sending_connection(celery) as connection:
            connection.ensure_connection(max_retries=0)
            producer = celery.amqp.Producer(connection)
            for queue, jobs in Counter(queues).items():
                for _ in range(min(jobs, _MOST_MESSAGES)):
                    celery.send_task(WAKE_TASK, queue=broker_queue(queue), producer=producer, retry=False)
    except Exception as failure:
        logger.warning("The broker can't be reached, so jobs wait: %s", failure)


def check_broker(celery: Celery) -> None:
    with celery.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
