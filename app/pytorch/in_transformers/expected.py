"""Saves what transformers computes, before anything is changed for tracing. The export must compute the same."""

import inspect
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .graphs import plain_outputs, takes_one_token
from .rope import long_rope_threshold
from .samples import encoder_inputs, most_tokens, text_config, token_ids

_SHORT, _LONG, _CHUNK = 9, 160, 32  # T5's position buckets end at 128.
_LONGEST = 8192  # A window beyond this is not reached, since that would take hours on a CPU.
_ENDING = [1, 1, 3]


def _long_calls(model: Any) -> list[int]:
    """Returns how many tokens each call takes, for a sequence that ends beyond any window or original context.

    Long rope chooses its table by the length so far, so there the first call must be long already.
    """
    config, threshold = text_config(model), long_rope_threshold(model)
    most = most_tokens(config) - sum(_ENDING)
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")]
    reached = [x for x in (*windows, threshold) if isinstance(x, int) and x < min(most, _LONGEST + 1)]
    length = min(max([_LONG, *(x + _CHUNK for x in reached)]), most)
    first = threshold + 1 if threshold and threshold in reached else min(_CHUNK, length)
    chunks, rest = divmod(length - first, _CHUNK)
    return [first, *[_CHUNK] * chunks, *filter(None, [rest]), *_ENDING]


def _sequence(model: Any, batch: int, calls: list[int], source_tokens: int) -> dict[str, Any]:
    """The logits come from one call without a cache, so they share no fault with the export's use of one."""
    ids, ends = token_ids(model, batch, sum(calls)), list(accumulate(calls))
    positions = torch.tensor(sorted({*(end - 1 for end in ends), 0, *ends[:-1]}))
    source = encoder_inputs(model, batch, source_tokens) if model.config.is_encoder_decoder else {}
    inputs = source | {"decoder_input_ids" if source else "input_ids": ids, "use_cache": False}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        logits = model(**inputs, logits_to_keep=positions).logits
    else:
        logits = model(**inputs).logits[:, positions]
    ends = list(range(1, ends[-1] + 1)) if takes_one_token(model) else ends
    arrays = {"ids": ids, "ends": ends, "positions": positions, "logits": logits}
    return arrays | {f"source.{name}": x for name, x in source.items()}


def save_expected(model: Any, folder: Path) -> None:
    """Writes sequence_N.npz for a generative model, and else inputs_N.npz and outputs_N.npz."""
    long_source = min(_LONG, most_tokens(getattr(model.config, "encoder", model.config)))
    for number, (batch, length) in enumerate([(2, _SHORT), (1, long_source)]):
        if model.can_generate():
            calls = _long_calls(model) if number else [1, 4, *_ENDING]
            np.savez(folder / f"sequence_{number}.npz", **_sequence(model, batch, calls, length))
        else:
            inputs = encoder_inputs(model, batch, length)
            np.savez(folder / f"inputs_{number}.npz", *inputs.values())
            np.savez(folder / f"outputs_{number}.npz", *plain_outputs(model, inputs).values())
