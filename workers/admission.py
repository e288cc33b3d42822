"""Decides whether a worker may run the service's jobs."""

from workers.confinement import gaps
from workers.settings import Settings
from workers.store import Store


def why_not_to_serve(settings: Settings, store: Store) -> str | None:
    """Returns a reason if the service has API keys and jobs can't be confined, since a job could read others' data."""
    if not settings.confine_jobs or settings.allow_confinement_gaps or not (missing := gaps()):
        return None
    if not (settings.require_keys or store.keys.exist()):
        return None
    return (
        f"The service has keys, and this machine can't confine jobs. {' '.join(missing)} "
        "If every key's holder may run code here, set LOWERDECK_ALLOW_CONFINEMENT_GAPS=true."
    )
