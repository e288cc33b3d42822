"""Parses and checks the JSON options of a request."""

import json
from typing import Any

from converters.diagnostics import Code, ConversionError, error


def require_storable(options: Any) -> None:
    """Raises ValueError for NaN and lone surrogates, which JSON columns don't take."""
    json.dumps(options, ensure_ascii=False, allow_nan=False).encode()


def options_from_json(text: str) -> dict[str, Any]:
    hint = 'Send an object, such as {"dims": {"batch_size": 1}}.'
    try:
        options = json.loads(text.removeprefix("\ufeff").strip() or "{}")  # Windows saves JSON with a BOM.
        require_storable(options)
    except (ValueError, RecursionError) as invalid:
        raise ConversionError(error(Code.INVALID_OPTION, f"`options` is not valid JSON: {invalid}.", hint)) from None
    if not isinstance(options, dict):
        raise ConversionError(error(Code.INVALID_OPTION, "`options` is not a JSON object.", hint))
    return options
