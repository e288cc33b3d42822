"""Finds the bytes that each token adds to a text, for code that has no tokenizer."""

import re
from typing import NamedTuple

from converters.formats.tokenizer import TOKENIZER, Tokenizer, reading

# A byte-level vocabulary spells these bytes as their Latin-1 characters, and the others as U+0100 and up, in order.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class TokenBytes(NamedTuple):
    pieces: list[bytes]  # By token id. A special token adds nothing, and neither does an id that has no token.
    drops_first_space: bool  # SentencePiece and WordPiece put a space before each word, even a text's first.


def _raw_bytes(spelling: str) -> bytes | None:
    """Reads a byte-fallback token, such as <0xE2>, or a token of a byte-level vocabulary."""
    if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", spelling):
        return bytes.fromhex(spelling[3:5])
    return bytes(_BYTE_OF[x] for x in spelling) if _BYTE_OF.keys() >= set(spelling) else None


def token_bytes(tokenizer: Tokenizer, vocabulary: int) -> TokenBytes:
    """Decodes each token between two plain ones, so the tokenizer's own rules apply. Raises ConversionError."""
    spellings = {token: spelling for token, spelling in tokenizer.spellings.items() if token < vocabulary}
    with reading(TOKENIZER):
        plain = (token for token, x in sorted(spellings.items()) if x.isascii() and x.isalnum())
        if (anchor := next((token for token in plain if tokenizer.text_of([token])), None)) is None:
            raise ValueError("no token is a plain letter or word")
    before = len(tokenizer.text_of([anchor]))
    after = len(tokenizer.text_of([anchor, anchor])) - before
    pieces = [b""] * vocabulary
    for token, spelling in spellings.items():
        text = tokenizer.text_of([anchor, token, anchor])[before:-after]
        is_partial = "\ufffd" in text and "\ufffd" not in spelling
        pieces[token] = (is_partial and _raw_bytes(spelling)) or text.encode()
    word = next((token for token, piece in enumerate(pieces) if re.fullmatch(rb" \S+", piece)), None)
    return TokenBytes(pieces, word is not None and not tokenizer.text_of([word]).startswith(" "))
