"""The service behind nginx, which strips a path prefix and answers 404 outside it."""

from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from app.cli import main
from tests.support.pages import button, region, shown_job
from tests.support.servers import Client, Server, lowerdeck, prefix_stripping_proxy
from workers.settings import Settings

PREFIX = "/v1/lowerdeck"  # It begins as the API's own paths do.


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data"), "--root-path", f"{PREFIX}/", targets="tosa") as server:
        yield server


@pytest.fixture(scope="module")
def proxy(behind, tmp_path_factory):
    with prefix_stripping_proxy(behind.url, PREFIX, tmp_path_factory.mktemp("nginx")) as url:
        yield Client(url)


def test_the_urls_in_answers_lead_through_the_proxy(proxy, example):
    def follow(url):
        return proxy.http.get(urljoin(proxy.url, url), follow_redirects=True).raise_for_status()

    stored = proxy.http.post("/v1/models", params={"describe": False}, files={"model": example.read_bytes()})
    for created in (stored, proxy.batch([example]), job := proxy.post(example, "tosa")):
        assert follow(created.headers["location"]).json()["id"] == created.json()["id"]
    assert follow(f"{job.headers['location']}/?wait=120").json()["status"] == "succeeded"  # The slash is redirected.
    artifacts = follow(f"{job.headers['location']}/artifacts").json()["artifacts"]
    assert [len(follow(one["url"]).content) for one in artifacts] == [one["bytes"] for one in artifacts] != []


def test_a_probe_reaches_the_health_check_under_any_host_name(behind):
    answers = [behind.http.get(path, headers={"Host": "pod.example"}) for path in ("/healthz", "/v1/jobs")]
    assert [answer.status_code for answer in answers] == [200, 403]


def test_the_command_line_converts_through_the_proxy(proxy, example, tmp_path):
    assert lowerdeck("convert", example, "--target", "tosa", "--out", tmp_path, "--server", proxy.url).returncode == 0
    assert (tmp_path / "model.tosa").read_bytes()[4:8] == b"TOSA"


def test_the_pages_and_swagger_ui_work_through_the_proxy(page, proxy, example):
    failed = []
    page.on("response", lambda response: response.status >= 400 and failed.append(response.url))
    page.goto(proxy.url)
    with page.expect_response("**/v1/models?*"):
        page.locator(".drop input").set_input_files(example)
    expect(region(page, "Targets")).to_be_visible()
    page.locator("input[value=tosa]").check()
    button(page, "Convert").click()
    assert shown_job(page, proxy)["status"] == "succeeded"
    with page.expect_download() as download:
        page.get_by_role("link", name="model.tosa", exact=True).click()
    assert download.value.path().read_bytes()[4:8] == b"TOSA"

    page.get_by_role("link", name="Swagger").click()
    operation = page.locator(".opblock-get", has_text="/healthz")
    operation.locator(".opblock-summary").click()
    with page.expect_response(f"{proxy.url}/healthz"):
        operation.get_by_role("button", name="Execute").click()
    assert failed == []


@pytest.mark.parametrize(("given", "prefix"), [("/", ""), ("a", "/a"), ("//a/b.c/", "/a/b.c")])
def test_a_prefix_is_taken_with_or_without_slashes(given, prefix):
    assert Settings(root_path=given).root_path == prefix


@pytest.mark.parametrize("prefix", ["https://example.org/a", "/a b", "/a/..", "/a?b", "/'<a>", "/a\n", "/ü"])
def test_what_is_no_plain_path_is_refused(prefix, capsys):
    assert main(["serve", "--root-path", prefix]) == 2
    assert "such as /lowerdeck" in capsys.readouterr().err
