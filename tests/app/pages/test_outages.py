"""What the pages show while the service fails or hangs, and after it has recovered."""

import pytest
from playwright.sync_api import expect

from tests.app.pages.lists import rows
from tests.support.pages import button

API, LIST = "**/v1/**", "**/v1/jobs?*"
NO_DATABASE = {"status": 503, "json": {"code": "database_unavailable", "detail": "The database is unavailable."}}


@pytest.fixture
def job_id(page, api, example):
    """A queued job, which the page lists."""
    job_id = api.submit(example, "tosa")
    page.clock.install()
    page.goto(f"{api.url}/#/jobs")
    expect(rows(page)).to_contain_text("queued")
    return job_id


@pytest.mark.parametrize(
    ("answer", "reason"), [(NO_DATABASE, "The database is unavailable."), ({"status": 500}, "The server answered 500.")]
)
def test_a_list_warns_of_failures_and_goes_on_after_them(page, api, job_id, answer, reason):
    page.route(LIST, lambda route: route.fulfill(**answer))
    expect(page.get_by_role("alert")).to_contain_text(f"This page may be out of date. {reason}")
    expect(rows(page)).to_contain_text("queued")
    api.http.post(f"/v1/jobs/{job_id}/cancel")
    page.unroute(LIST)
    page.clock.fast_forward(8000)
    expect(rows(page)).to_contain_text("cancelled")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_list_whose_first_load_fails_is_loaded_again(page, api):
    page.route(LIST, lambda route: route.fulfill(status=500), times=1)
    page.goto(f"{api.url}/#/jobs")
    expect(page.get_by_role("alert")).to_have_text("The server answered 500.")
    expect(page.locator("main")).to_contain_text("No jobs.")


def test_a_request_that_is_never_answered_gets_a_warning_and_is_repeated(page, api, job_id):
    held = []
    page.route(LIST, lambda route: held.append(route), times=1)
    while not held:
        page.wait_for_timeout(50)
    api.http.post(f"/v1/jobs/{job_id}/cancel")
    page.clock.fast_forward(9000)
    expect(page.get_by_role("alert")).to_contain_text("may be out of date. The service does not answer.")
    page.clock.fast_forward(12_000)
    expect(rows(page)).to_contain_text("cancelled")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_failed_action_is_named_below_the_navigation_and_is_no_alarm_after_recovery(page, job_id):
    page.set_viewport_size({"width": 320, "height": 700})
    page.route(API, lambda route: route.fulfill(**NO_DATABASE))
    button(page, "Delete").click()
    failure = 'Could not delete the tosa job of "example.onnx" and its files.'
    expect(page.locator(".notices .bad")).to_contain_text(f"{failure} The database is unavailable.")
    header = page.locator("header").bounding_box()
    assert page.locator(".notices .card").first.bounding_box()["y"] >= header["y"] + header["height"]
    page.unroute(API)
    page.clock.fast_forward(8000)
    expect(page.locator(".notices").get_by_role("status")).to_contain_text(f"{failure} The service is back")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_any_other_action_is_named_by_its_button(page, api, example):
    page.goto(f"{api.url}/#/batches/{api.batch([example]).json()['id']}")
    page.route("**/cancel", lambda route: route.fulfill(status=500))
    button(page, "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("“Cancel” failed. The server answered 500.")
