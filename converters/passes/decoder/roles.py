"""Says what each input and output of an imported decoder is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Roles:
    ids: str
    embeddings: str | None
    source: str | None  # The encoder's input.
    caches: Sequence[str]  # The past keys and values.
    recurrent: Mapping[str, str]  # For each state of a fixed shape, the output that is its next value.
    outputs: Sequence[str]  # The logits, and then any inner tensors that are watched.
