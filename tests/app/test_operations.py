import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import assert_problem, until


@pytest.fixture(scope="module")
def job(server, example):
    return server.convert(example, "tosa")


@pytest.fixture(scope="module", params=["artifacts/model.tosa", "bundle.zip"])
def download(request, server, job):
    return server.http.get(f"/v1/jobs/{job['id']}/{request.param}")


@given(st.data())
def test_any_range_is_that_part_of_the_whole(server, download, data):
    size = len(whole := download.content)
    first, length = data.draw(st.integers(0, size - 1)), data.draw(st.integers(1, size + 9))
    forms = {
        f"{first}-{first + length - 1}": whole[first:][:length],
        f"{first}-": whole[first:],
        f"-{length}": whole[-length:],
    }
    asked = data.draw(st.sampled_from(list(forms)))
    part = server.http.get(download.url, headers={"Range": f"bytes={asked}", "If-Range": download.headers["etag"]})
    assert (part.status_code, part.content) == (206, forms[asked])
    assert part.headers["content-range"].endswith(f"/{size}")


def test_conditional_and_impossible_downloads(server, download):
    def get(**headers):
        return server.http.get(download.url, headers={name.replace("_", "-"): x for name, x in headers.items()})

    assert get(if_none_match=f'"other", {download.headers["etag"]}').status_code == 304
    for whole in (get(if_none_match='"other"'), get(range="bytes=0-1", if_range='"other"'), get(range="lines=1-2")):
        assert (whole.status_code, whole.content) == (200, download.content)
    assert_problem(get(range=f"bytes={len(download.content)}-"), 416, "range_not_satisfiable")


def test_lists_filter_by_time_and_can_leave_reports_out(server, example, job):
    later = server.convert(example, "tosa", verify=False)

    def listed(**query):
        return [one["id"] for one in server.get("/v1/jobs", model_id=job["model_sha256"], **query)["jobs"]]

    assert later["id"] in listed(created_after=job["created_at"]) and job["id"] not in listed(
        created_after=job["created_at"]
    )
    assert job["id"] in listed(created_before=later["created_at"])
    assert listed(created_after=job["created_at"].replace("Z", "-01:00")) == []
    assert server.get("/v1/jobs", reports=False, limit=1)["jobs"] == [later | {"report": None}]


def test_metrics_and_logs_tell_of_a_job(server, example):
    labels = {"target": "tosa", "status": "succeeded"}
    names = "lowerdeck_jobs_ended_total", "lowerdeck_job_seconds_total"
    jobs, seconds = (server.metric(name, **labels) for name in names)
    job = server.convert(example, "tosa")
    assert server.metric(names[0], **labels) == jobs + 1 and server.metric(names[1], **labels) > seconds
    assert server.metric("lowerdeck_worker_slots", target="tosa") == 1

    def records():
        return [json.loads(line) for line in server.log.splitlines() if job["id"] in line]

    started, ended = until(lambda: len(records()) == 2 and records())
    assert (started["job_id"], ended["job_id"], ended["outcome"], ended["level"]) == (
        job["id"],
        job["id"],
        "succeeded",
        "INFO",
    )
