import pytest
from playwright.sync_api import expect

from tests.app.pages.lists import choice, rows
from tests.support.pages import field, look


@pytest.fixture(autouse=True)
def _opened(page, api):
    page.goto(f"{api.url}/#/operators")


def cell(page, operator, target):
    return rows(page).filter(has=page.get_by_text(operator, exact=True)).locator(f"[data-heading={target}]")


def test_every_source_has_an_answer_for_each_target(page):
    field(page, "Search").fill("maxp")
    expect(page.locator("tbody td:first-child")).to_have_text(["GlobalMaxPool", "MaxPool"])
    field(page, "Search").fill(" cast")
    expect(cell(page, "CastLike", "tosa")).to_have_text("6 of 6")
    for operator in ("BitCast", "tflite.BITCAST", "stablehlo.bitcast_convert"):
        expect(cell(page, operator, "tosa")).to_contain_text("bitcast of float32 does not exist on TOSA")
        expect(cell(page, operator, "qnn")).to_contain_text("Qualcomm's HTP")
        expect(cell(page, operator, "stablehlo").locator(".good")).to_have_count(1)
    expect(cell(page, "tosa.cast", "hexagon").locator(".good")).to_have_count(1)
    look(page, "operators")
    field(page, "Search").fill("nbits")
    page.reload()
    expect(rows(page)).to_contain_text("com.microsoft.MatMulNBits")


def test_refused_operators_have_rows_under_a_header_that_stays(page):
    choice(page, "Refused on").select_option("hexagon")
    for operator in ("StringSplit", "tflite.WHERE", "stablehlo.cholesky", "tosa.fft2d"):
        expect(cell(page, operator, "hexagon")).to_have_text("refused")
    expect(cell(page, "Abs", "hexagon")).to_have_count(0)
    rows(page).last.scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 1000
    expect(page.get_by_role("columnheader", name="qnn")).to_be_in_viewport()
