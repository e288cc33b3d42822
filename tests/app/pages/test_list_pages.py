import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from app.cli import main
from tests.app.pages.lists import choice, rows
from tests.support.pages import button, expect_heading, field, look
from tests.support.servers import Client, Process, Server, create_key, free_port


def large_batch(api, example):
    sets = [{"tolerance": n} for n in range(70)]
    return api.batch([example], ["tosa", "adreno"], name="large", option_sets=sets).json()


def test_filters_and_paging_outlast_back_reload_and_deletions(page, api, example, tmp_path):
    api.submit(shutil.copy(example, tmp_path / "needle.onnx"), "tosa")
    large_batch(api, example)
    page.goto(f"{api.url}/#/jobs")
    choice(page, "Target").select_option("tosa")
    expect(rows(page).filter(has_text="tosa")).to_have_count(50)
    api.http.delete(f"/v1/{rows(page).last.locator('a').first.get_attribute('href').removeprefix('#/')}")
    page.get_by_role("link", name="Older").dblclick()
    expect(rows(page).last).to_contain_text("needle.onnx")
    count = rows(page).count()
    assert count in (20, 21)  # The first page may have been refreshed since the deletion.
    rows(page).last.get_by_role("link").click()
    expect_heading(page, "Waiting for a worker")
    page.go_back()
    page.reload()
    expect(rows(page)).to_have_count(count)
    expect(choice(page, "Target")).to_have_value("tosa")
    field(page, "Name").press_sequentially("NEED")
    expect(rows(page)).to_have_count(1)


@pytest.mark.extended
def test_newer_leads_back_and_back_returns_to_the_scroll_position(page, api, example):
    large_batch(api, example)
    page.goto(f"{api.url}/#/jobs")
    seen = []
    for step in ("Older", "Older", "Newer", "Newer"):
        seen.append(rows(page).first.get_by_role("link").first.get_attribute("href"))
        page.get_by_role("link", name=step).click()
        expect(rows(page).first.get_by_role("link").first).not_to_have_attribute("href", seen[-1])
    assert (seen[3], rows(page).first.get_by_role("link").first.get_attribute("href")) == (seen[1], seen[0])
    expect(page.get_by_role("link", name="Newer")).to_have_count(0)

    (link := rows(page).nth(40).get_by_role("link").first).scroll_into_view_if_needed()
    assert (position := page.evaluate("new Promise((done) => requestAnimationFrame(() => done(scrollY)))")) > 500
    link.click()
    expect_heading(page, "Waiting for a worker")
    assert page.evaluate("scrollY") == 0
    for way_back in (page.go_back, page.reload):
        way_back()
        expect(link).to_be_in_viewport()
        assert page.evaluate("scrollY") == position


def test_jobs_show_their_options_batch_and_retry(page, api, example):
    api.submit(example, "tosa", profile="int")
    batch = api.batch([example], name="nightly", option_sets={"loose": {"tolerance": 0.5}}).json()
    api.http.post(f"/v1/batches/{batch['id']}/cancel")
    api.http.post(f"/v1/batches/{batch['id']}/retry?cancelled=true")
    page.goto(f"{api.url}/#/jobs")
    expect(page.locator("[data-heading=Options]")).to_have_text(["loose: tolerance=0.5"] * 2 + ["profile=int"])
    expect(page.locator("[data-heading=Status]")).to_contain_text(["retry 1", "replaced by a retry", "queued"])
    expect(page.locator("[data-heading=Batch]")).to_have_text(["nightly", "nightly", ""])
    look(page, "jobs")
    page.get_by_role("link", name="nightly").first.click()
    expect_heading(page, "Batch nightly")


def test_long_names_leave_delete_in_sight_and_are_found_in_any_case(page, api, example, tmp_path):
    name = f"Übersetzer{'x' * 200}"
    api.batch([Path(shutil.copy(example, tmp_path / name))], name=name, option_sets={name: {}})
    for kind in ("jobs", "batches", "models"):
        page.goto(f"{api.url}/#/{kind}?name=+übersetzer")
        expect_heading(page, kind.title())
        for width in (380, 720, 1100):
            page.set_viewport_size({"width": width, "height": 1200})
            expect(button(page, "Delete")).to_be_in_viewport(ratio=1)
        look(page, f"long-{kind}")


def test_the_list_of_batches_names_the_deleted_jobs_that_decide_a_status(page, api, example):
    batch = api.batch([example], ["tosa", "adreno"]).json()
    api.http.post(f"/v1/batches/{batch['id']}/cancel")
    api.http.delete(f"/v1/jobs/{api.get('/v1/jobs')['jobs'][0]['id']}")
    page.goto(f"{api.url}/#/batches")
    expect(page.locator("[data-heading=Jobs]")).to_have_text("1 cancelled; 1 deleted that had been cancelled")


def test_a_slow_answer_does_not_replace_a_newer_one(page, api, example):
    held = []
    api.submit(example, "tosa")
    page.route("**/v1/jobs?status=queued*", lambda route: held.append((route, route.fetch())))
    page.goto(f"{api.url}/#/jobs")
    with page.expect_request("**/v1/jobs?status=queued*"):
        choice(page, "Status").select_option("queued")
    choice(page, "Status").select_option("failed")
    expect(page.locator("main")).to_contain_text("No jobs match")
    route, answer = held[0]
    route.fulfill(response=answer)
    page.wait_for_timeout(300)
    assert rows(page).count() == 0


@pytest.mark.extended
def test_rows_follow_their_jobs_and_say_what_was_verified(page, api, example):
    api.submit(example, "tosa")
    api.submit(example, "tosa", verify=False)
    page.goto(f"{api.url}/#/jobs")
    expect(page.locator("tbody .badge")).to_have_text(["queued", "queued"])
    with Process("worker", data_dir=api.data_dir, targets="tosa"):
        expect(rows(page).locator(".badge")).to_have_text(["succeeded, not verified", "succeeded, verified"])
    look(page, "verified-or-not")


def test_a_batch_keeps_its_page_and_can_be_retried_after_a_cancel(page, api, example):
    batch = large_batch(api, example)
    page.goto(f"{api.url}/#/batches/{batch['id']}")
    for _ in range(2):
        with page.expect_response("**/v1/jobs?*after=*"):
            page.get_by_role("link", name="Older").click()
    expect(rows(page)).to_have_count(40)
    button(page, "Cancel").click()
    expect(rows(page).filter(has_text="cancelled")).to_have_count(40)
    button(page, "Retry 140 jobs").click()
    expect(page.locator(".notices")).to_contain_text("Started 140 jobs again")
    expect(page.locator("main").get_by_role("status")).to_contain_text("140 queued")
    expect(rows(page).first).to_contain_text("queued")


@pytest.mark.extended
def test_a_quick_retry_shows_and_a_deleted_failure_still_counts(page, server, example, refused_model):
    page.goto(f"{server.url}/#/batches/{server.batch([example, refused_model], wait=120).json()['id']}")
    link = rows(page).filter(has_text="refused.onnx").get_by_role("link")
    before = link.get_attribute("href")
    button(page, "Retry 1 job").click()
    expect(page.locator(".notices")).to_contain_text("Started 1 job again")
    expect(link).not_to_have_attribute("href", before)
    rows(page).filter(has_text="failed").get_by_role("button", name="Delete").click()
    expect(page.locator("main").get_by_role("status")).to_have_text("failed: 1 succeeded; 1 deleted that had failed")
    page.get_by_role("link", name="Batches").click()
    expect(rows(page).first).to_contain_text("1 succeeded; 1 deleted that had failed")


def test_jobs_batches_and_models_can_be_deleted(page, api, example):
    api.submit(example, "tosa")
    api.batch([example], name="mine")
    for kind in ("batches", "jobs", "models"):
        page.goto(f"{api.url}/#/{kind}")
        expect_heading(page, kind.title())
        button(page, "Delete").click()
        expect(page.locator("main")).to_contain_text(f"No {kind}.")
        assert api.get(f"/v1/{kind}")[kind] == []


@pytest.mark.extended
def test_a_lost_connection_is_shown_until_it_is_back(page, tmp_path, example):
    arguments = tmp_path, "--workers", 0, "--port", free_port()
    with Server(*arguments) as api:
        job_id = api.submit(example, "tosa")
        page.goto(f"{api.url}/#/jobs")
        expect(rows(page)).to_have_count(1)
    expect(page.get_by_role("alert")).to_contain_text("may be out of date. The service can't be reached.")
    expect(rows(page)).to_have_count(1)
    with Server(*arguments) as api:
        api.http.post(f"/v1/jobs/{job_id}/cancel")
        expect(rows(page)).to_contain_text("cancelled")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_signing_in_and_out(page, api):
    key = create_key(api.data_dir, "ann")
    page.goto(f"{api.url}/#/batches")
    expect_heading(page, "Sign in")
    look(page, "sign-in")
    field(page, "API key").fill("wrong")
    button(page, "Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    assert "wrong" not in page.evaluate("JSON.stringify(localStorage)")

    def revoke():
        assert main(["keys", "revoke", "ann", "--data-dir", str(api.data_dir)]) == 0
        page.get_by_role("link", name="Jobs").click()  # Saves waiting for the list's next refresh.

    for way_out in (button(page, "Sign out").click, revoke):
        field(page, "API key").fill(key)
        button(page, "Sign in").click()
        expect_heading(page, "Batches")
        expect(page.locator("header")).to_contain_text("Signed in as ann")
        way_out()
        expect_heading(page, "Sign in")
        expect(page.locator("header")).not_to_contain_text("ann")


@pytest.mark.extended
def test_signing_out_holds_for_every_tab(browser, api, example):
    key = create_key(api.data_dir, "ann")
    Client(api.url, key).submit(example, "tosa")
    with browser.new_context() as context:
        first, second = context.new_page(), context.new_page()
        for tab in (first, second):
            tab.goto(f"{api.url}/#/jobs")
        field(first, "API key").fill(key)
        button(first, "Sign in").click()
        expect(rows(second)).to_have_count(1)
        button(first, "Sign out").click()
        expect_heading(second, "Sign in")
        expect(button(second, "Delete")).to_have_count(0)
