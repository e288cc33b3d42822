"""Says what is wrong with a request or a manifest, in the terms of its JSON."""

from collections.abc import Mapping
from typing import Any

_TAGS = "<object>", "<list>", "<id>"  # Pydantic puts these union tags into a location, but the JSON has no such keys.
_REASONS = {
    "missing": "it is missing",
    "extra_forbidden": "there is no such field",
    "too_short": "it is empty",
    "string_pattern_mismatch": "it has characters that are not allowed, or too many",
    "list_type": "it must be a list",
    "string_type": "it must be a string",
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "it must be an object"),
}


def describe_mistake(location: tuple[str | int, ...], mistake: Mapping[str, Any]) -> str:
    """Turns one of pydantic's errors into a JSON path and a reason."""
    if mistake["type"] == "json_invalid":
        return f"The body is not valid JSON: {mistake['ctx']['error']}, at character {location[0]}"
    steps = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in location if x not in _TAGS)
    place = "".join(steps).removeprefix(".") or "The body"
    if mistake["type"] == "value_error" and "UploadFile" in mistake["msg"]:
        return f"{place}: it must be a file (with curl, -F {place}=@PATH)"
    said = mistake["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{place}: {_REASONS.get(mistake['type'], said)}"
