"""The service's stored state: the tables and the blobs."""

from workers.settings import Settings
from workers.store.activity import Activity
from workers.store.batches import Batches
from workers.store.blob_backends import open_backend
from workers.store.blobs import Blobs
from workers.store.database import open_database
from workers.store.device_checks import DeviceChecks
from workers.store.jobs import Jobs
from workers.store.keys import Keys
from workers.store.leases import Leases
from workers.store.reserve import reserve_released
from workers.store.submission import Submission
from workers.store.uploads import Uploads


class Store:
    def __init__(self, settings: Settings) -> None:
        with reserve_released(settings.folder(".")):  # The service must start on a full disk, to take deletions.
            self.database = database = open_database(settings)
        self.blobs = Blobs(database, open_backend(settings))
        self.submission = Submission(database, settings.max_queued_jobs)
        self.leases = Leases(database)
        self.jobs = Jobs(database)
        self.device_checks = DeviceChecks(database)
        self.batches = Batches(database)
        self.uploads = Uploads(database)
        self.keys = Keys(database)
        self.activity = Activity(database)
