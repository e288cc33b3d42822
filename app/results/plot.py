"""Draws accuracy against cost as SVG. Each unit of cost has a panel of its own."""

from collections.abc import Callable, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from app.results.variants import Variant
from app.text import printable

_WIDTH, _LEFT, _RIGHT, _TOP, _FLOOR, _LINE = 340, 58, 316, 34, 164, 17
_COLUMNS, _MOST_POINTS, _RADIUS = 3, 12, 8
_HIGHEST_DB = 60  # Float targets reach any figure above it, or have no error at all.
_INK, _GRID, _POINT = "#1b2330", "#a9b1bd", "#1d5fbf"

_Measure = tuple[str, str, Callable[[Variant], float]]  # The title, the unit, and the value of a variant.


def _measure(variants: Sequence[Variant]) -> _Measure:
    if all(one.top1 is not None for one in variants):
        return "Top-1", "%", lambda one: 100 * (one.top1 or 0)
    if all(one.agreement is not None for one in variants):
        return "Agreement", "%", lambda one: 100 * (one.agreement or 0)
    return (
        f"SNR up to {_HIGHEST_DB} dB",
        " dB",
        lambda one: min(_HIGHEST_DB if one.snr_db is None else one.snr_db, _HIGHEST_DB),
    )


def _short(number: float) -> str:
    power = min((len(str(round(number))) - 1) // 3, 4)
    return f"{number / 1000**power:.4g}{['', ' k', ' M', ' G', ' T'][power]}"


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {
        name.rstrip("_").replace("_", "-"): f"{x:.1f}" if isinstance(x, float) else str(x)
        for name, x in attributes.items()
    }
    SubElement(parent, tag, named).text = text and printable(text)


def _panel(panel: Element, variants: Sequence[Variant], measure: _Measure, span: tuple[float, float]) -> None:
    (title, unit, value), (low, high), most = measure, span, max(one.cost or 0 for one in variants) or 1
    _add(panel, "text", f"{title} against {variants[0].cost_unit}", x=8, y=16, font_weight="bold")
    for share in (0, 0.5, 1):
        x, y = _LEFT + share * (_RIGHT - _LEFT), _FLOOR - share * (_FLOOR - _TOP)
        _add(panel, "line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=_GRID, stroke_width=0.5)
        _add(panel, "text", f"{low + share * (high - low):.3g}{unit}", x=_LEFT - 12, y=y + 4, text_anchor="end")
        _add(panel, "text", _short(float(f"{share * most:.3g}")), x=x, y=_FLOOR + 22, text_anchor="middle")
    taken: list[tuple[float, float]] = []
    for number, one in enumerate(variants, 1):
        x = _LEFT + (one.cost or 0) / most * (_RIGHT - _LEFT)
        y = _FLOOR - (value(one) - low) / (high - low) * (_FLOOR - _TOP)
        while any(abs(x - a) < _RADIUS and abs(y - b) < _RADIUS for a, b in taken):  # Each number must stay legible.
            x -= _RADIUS * 1.5
        taken.append((x, y))
        _add(panel, "circle", cx=x, cy=y, r=_RADIUS, fill=_POINT)
        _add(panel, "text", str(number), x=x, y=y + 4, text_anchor="middle", fill="white", class_="number")
        legend = f"{number}. {one.title[:30]}: {value(one):.3g}{unit}, {_short(float(f'{one.cost or 0:.3g}'))}"
        _add(panel, "text", legend, x=8, y=_FLOOR + 26 + number * _LINE)


def plot(models: Sequence[Sequence[Variant]]) -> str | None:
    """Takes the groups of `by_model`. Returns None if no model has two verified variants to choose from."""
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "aria-label": "Accuracy against cost"})
    _add(root, "rect", width="100%", height="100%", fill="white", class_="ground")
    top, width = 0, 0
    for own in ([x for x in own if x.verdict == "verified" and x.cost is not None] for own in models):
        if len(own) < 2:
            continue
        measure, panels = _measure(own), [[*alike][:_MOST_POINTS] for _, alike in groupby(own, lambda x: x.cost_unit)]
        values = list(map(measure[2], own))
        span = min(round(min(values) - 0.5), round(max(values) + 0.49) - 2), round(max(values) + 0.49)
        if len(models) > 1:
            _add(root, "text", own[0].model[-45:], x=8, y=(top := top + 22) - 4, font_size=14, font_weight="bold")
        for start in range(0, len(panels), _COLUMNS):
            for column, variants in enumerate(row := panels[start : start + _COLUMNS]):
                _panel(SubElement(root, "g", transform=f"translate({column * _WIDTH} {top})"), variants, measure, span)
            top, width = top + _FLOOR + 44 + _LINE * max(map(len, row)), max(width, len(row) * _WIDTH)
    root.attrib |= {"width": str(width), "height": str(top), "viewBox": f"0 0 {width} {top}"}
    root.attrib |= {"font-family": "sans-serif", "font-size": "12", "fill": _INK}
    return tostring(root, "unicode") if width else None
