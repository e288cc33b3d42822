"""Turns texts into a model's token ids and masks."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from converters.formats.tokenizer import TOKENIZER, Tokenizer, tokenizer_files
from converters.importers.samples.given import Interface, invalid
from converters.ir import Array
from converters.manifest.language import TOKEN_IDS

# The first pattern that an input's name has says what it holds.
_ROLES = {"mask": "mask", "segments": "type|segment", "positions": "position", "ids": "ids|token|input"}
_LONGEST = 512  # Where nothing bounds the length, this is what most encoders have positions for.


def _role_of(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name, re.IGNORECASE)), None)


def encoded(texts: Sequence[str], interface: Interface) -> Iterator[dict[str, Array]]:
    """Yields a batch of one for each text. All have one length, unless they are prompts. Raises ConversionError."""
    if not any(path.name == TOKENIZER for path in tokenizer_files(interface.folder)):
        raise invalid(f"The samples are texts, and the model has no {TOKENIZER}.", "Put its own beside it.")
    tokenizer = Tokenizer(interface.folder)
    if interface.takes_prompts:
        yield from ({TOKEN_IDS: np.array([tokenizer.encode(text)])} for text in texts)
        return
    roles = {one.name: _role_of(one.name) if len(interface.inputs) > 1 else "ids" for one in interface.inputs}
    ids = [one for one in interface.inputs if roles[one.name] == "ids" and one.dtype.kind in "iu"]
    if len(ids) != 1 or None in roles.values() or any(len(one.dims or ()) != 2 for one in interface.inputs):
        hint = "Texts fill token ids, masks, segments and positions, as [batch, length]. Send others as .npz files."
        raise invalid(f"The samples are texts, and the model takes {interface.listing}.", hint)
    dim = (ids[0].dims or ())[-1]
    most = dim if isinstance(dim, int) else interface.bounds.get(str(dim), _LONGEST)
    rows = [tokenizer.encode_within(text, most) for text in texts]
    length = most if isinstance(dim, int) else max(map(len, rows))
    for row in rows:
        places, padding = np.arange(length), [tokenizer.pad_token] * (length - len(row))
        by_role = {"ids": [*row, *padding], "mask": places < len(row), "segments": 0 * places, "positions": places}
        yield {one.name: np.array([by_role[roles[one.name] or ""]], one.dtype) for one in interface.inputs}
