"""From a folder of photographs to a choice among variants, and a comparison of two jobs."""

import json
import re

from playwright.sync_api import expect

from tests.support.pages import HOSTILE, button, expect_heading, field, look, region, shown_job
from tests.support.photographs import RGBA, colour_classifier, folder_by_colour

MIDDLE_PIXEL = "canvas => [...canvas.getContext('2d').getImageData(32, 24, 1, 1).data]"


def test_photographs_give_accuracy_a_summary_and_a_comparison(page, server, tmp_path):
    photos = folder_by_colour(tmp_path / "photos")
    (photos / "red/IMG_0.JPG").rename(photos / f"red/{HOSTILE}.jpg")
    page.goto(server.url)
    page.locator(".drop input").set_input_files(colour_classifier(tmp_path / "colours.onnx"))
    field(page, "or a folder").set_input_files(photos)
    expect(button(page, "Remove")).to_be_visible()
    field(page, "preprocess").fill(json.dumps(RGBA))
    field(page, "quantize").select_option("int8")
    for target in ("tosa", "stablehlo", "hexagon", "adreno"):
        page.get_by_role("checkbox", name=target).set_checked(target in ("tosa", "stablehlo"))
    look(page, "form-with-photographs")
    button(page, "Convert").click()

    variants = region(page, "Which target and precision?")
    expect(variants.get_by_text("top-1 100.0% (source 100.0%)")).to_have_count(2, timeout=120_000)
    expect(variants.locator("svg circle")).to_have_count(2)
    look(page, "variants")
    expect(page.locator(".list [data-heading=Options]").first).to_have_text(re.compile("^preprocess="))
    assert page.locator(".list a").first.evaluate("link => link.getClientRects().length") == 1  # It is not broken.
    variants.get_by_role("link", name="tosa, default").click()

    accuracy = region(page, "Accuracy")
    expect(accuracy).to_contain_text("same best class for 100% of 12 samples")
    picture = accuracy.get_by_role("img", name=f"photos/red/{HOSTILE}.jpg")
    expect(picture).to_have_attribute("width", "64")
    red, green, *_ = picture.evaluate(MIDDLE_PIXEL)
    assert red > green + 50
    look(page, "accuracy")
    nodes = server.get(f"/v1/jobs/{shown_job(page, server)['id']}/artifacts/nodes.json")["nodes"]
    assert [(node["op"], node["reads"]) for node in nodes[:2]] == [("Preprocess", []), ("Conv", [0])]

    dearer = server.convert(colour_classifier(tmp_path / "dearer.onnx", further_layers=1), "tosa", preprocess=RGBA)
    page.get_by_role("link", name="Compare with another job").click()
    expect_heading(page, "Compare two jobs")
    page.get_by_role("combobox").first.select_option(dearer["id"])
    expect(page.locator("main table")).to_contain_text('Conv "added0": -589,824 (gone)')
    look(page, "compare")
