from app import schemas
from app.access import Caller
from app.operations import jobs
from app.problems import ProblemError
from converters.diagnostics import first_few
from converters.formats.artifacts import RUN_ON_A_DEVICE
from workers.store.tables import DeviceCheck


def store(caller: Caller, job_id: str, sent: schemas.NewDeviceCheck) -> DeviceCheck:
    own = {
        artifact.name: artifact.sha256
        for artifact in jobs.artifacts(caller, job_id)
        if RUN_ON_A_DEVICE.fullmatch(artifact.name)
    }
    if (run := sent.verification.device) is None:
        raise ProblemError(422, "invalid_request", "The verification has no `device`.")
    if not own:
        raise ProblemError(409, "other_bundle", "The job made nothing that runs on a device.")
    if differing := [name for name, digest in own.items() if sent.files.get(name) != digest]:
        raise ProblemError(
            409, "other_bundle", f"The bundle that ran differs from this job's in {first_few(differing)}."
        )
    if (check := caller.store.device_checks.put(job_id, run.name, sent.verification.model_dump(mode="json"))) is None:
        raise jobs.not_found()
    return check
