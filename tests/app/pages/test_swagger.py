import pytest
from playwright.sync_api import expect


@pytest.mark.extended
def test_swagger_ui_converts_a_model_with_no_internet(page, server, example):
    page.goto(f"{server.url}/docs")
    page.locator("button.authorize").click()
    page.locator(".auth-container input").fill("a-key")
    page.get_by_role("button", name="Apply credentials").click()
    page.locator(".auth-btn-wrapper .btn-done").click()
    operation = page.locator(".opblock-post", has_text="Convert a model").first
    operation.locator(".opblock-summary").click()
    expect(operation).to_contain_text("input_shapes")
    expect(operation).to_contain_text("unknown_option")
    operation.locator("tr[data-property-name=model] input[type=file]").set_input_files(example)
    expect(operation.locator("tr[data-property-name=inputs] input[type=file]")).to_be_visible()
    operation.locator("tr[data-property-name=target] select").select_option("stablehlo")
    operation.locator("tr[data-param-name=wait] input").fill("120")
    with page.expect_request("**/v1/jobs?*") as sent:
        operation.get_by_role("button", name="Execute").click()
    assert sent.value.headers["authorization"] == "Bearer a-key"
    answer = operation.locator(".live-responses-table")
    expect(answer).to_contain_text('"status": "succeeded"', timeout=120_000)
    expect(answer).to_contain_text("model.stablehlo.mlirbc")
    expect(page.locator("section.models")).to_contain_text("StablehloOptions")

    batch = page.locator(".opblock-post", has_text="option sets").first  # The example body is sent unchanged.
    batch.locator(".opblock-summary").click()
    batch.locator("tr[data-param-name=wait] input").fill("120")
    batch.get_by_role("button", name="Execute").click()
    expect(batch.locator(".live-responses-table")).to_contain_text('"succeeded": 4', timeout=120_000)
