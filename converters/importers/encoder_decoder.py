"""An encoder-decoder's files as one decoder, which takes the encoder's input in place of the encoder's results.

Optimum's decoder has two forms, in two files or as the branches of one. The first starts a sequence, and computes the
keys and values for cross-attention. The other takes those, and a KV cache. The graph has only that much of the first.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from converters.diagnostics import first_few
from converters.engines.log_mel import LOG_MEL, LogMel
from converters.engines.reference import Arrays, Call
from converters.formats.model_config import PREPROCESSOR_CONFIG, config_file
from converters.formats.tokenizer import reading, settings_in
from converters.importers.builders.log_mel import log_mel
from converters.importers.decoder_inputs import (
    HAS_PAST,
    MASK,
    POSITIONS,
    SOURCE_INPUTS,
    computed_input,
    not_a_decoder,
    present_name,
)
from converters.importers.joined_source import ImportPart, JoinedSource, RunPart
from converters.importers.signature import DeclaredInput
from converters.importers.source import FileSource, Source
from converters.ir import Array, Origin, Value, ops
from converters.ir.builder import building
from converters.ir.symbols import Dim
from converters.ir.types import F32, is_float, is_integer

_HIDDEN_STATES, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"


def _is_cross_cache(one: DeclaredInput) -> bool:
    return is_float(one.dtype) and len(one.dims or ()) == 4 and ("encoder" in one.name or "cross" in one.name)


def reads_an_encoder(decoder: Source) -> bool:
    return any(one.name == _HIDDEN_STATES or _is_cross_cache(one) for one in decoder.inputs)


def front_end_in(folder: Path) -> LogMel | None:
    """Returns Whisper's front end, if the model's configuration describes one. Raises ConversionError."""
    config = settings_in(config_file(folder, PREPROCESSOR_CONFIG))
    if config.get("feature_extractor_type") != "WhisperFeatureExtractor":
        return None
    with reading(PREPROCESSOR_CONFIG):
        rate, seconds = int(config.get("sampling_rate", 16000)), int(config.get("chunk_length", 30))
        usual = {"n_fft": 400, "hop_length": 160, "feature_size": 80}
        mel = LogMel(rate, rate * seconds, *(int(config.get(key, size)) for key, size in usual.items()))
        if not (0 < mel.hop <= mel.frame <= min(mel.samples, 4096) and mel.bands > 0):
            raise ValueError("its frames do not fit its samples")
    return mel


def _fits(mel: LogMel, features: DeclaredInput) -> bool:
    dims = zip((features.dims or ())[1:], (mel.bands, mel.frames), strict=False)
    return len(features.dims or ()) == 3 and all(dim == size for dim, size in dims if isinstance(dim, int))


class EncoderDecoderSource(JoinedSource):
    def __init__(self, encoder: FileSource, first: FileSource | None, decoder: FileSource, folder: Path) -> None:
        own = [one for one in encoder.inputs if one.name != MASK]
        if len(own) != 1:
            raise not_a_decoder(f"its encoder takes {first_few(list(map(str, own)))}, and not one tensor and a mask")
        self._encoder, self._decoder, self._folder, (self._encoded,) = encoder, decoder, folder, own
        self._mel = front_end_in(folder) if is_float(self._encoded.dtype) else None
        if self._mel and not _fits(self._mel, self._encoded):
            hint = "Use the file from the model's own repository."
            raise not_a_decoder(f"{PREPROCESSOR_CONFIG} describes other features than {self._encoded}", hint)
        super().__init__([encoder, *filter(None, [first]), decoder], ", after NumPy's log-mel" if self._mel else "")

        self._cross = {one.name: present_name(one.name) for one in decoder.inputs if _is_cross_cache(one)}
        self._first = first or (decoder if any(one.name == HAS_PAST for one in decoder.inputs) else None)
        given = {*encoder.outputs, *(self._first.outputs if self._first else ())}
        if missing := [f'"{name}"' for name in self._cross.values() if name not in given]:
            hint = "Put decoder_model.onnx beside it, or use decoder_model_merged.onnx."
            raise not_a_decoder(f"no file gives {first_few(missing)}, which its decoder takes", hint)
        if self._mel:
            self._source = DeclaredInput(SOURCE_INPUTS["audio"], F32, (1, self._mel.samples))
        else:
            kind = "tokens" if is_integer(self._encoded.dtype) else "tensor"
            self._source = replace(self._encoded, name=SOURCE_INPUTS[kind])
        inner = {*self._cross, _HIDDEN_STATES, _ENCODER_MASK, HAS_PAST}
        self.inputs = [*(one for one in decoder.inputs if one.name not in inner), self._source]
        self.outputs = [name for name in decoder.outputs if name not in self._cross.values()]

    def with_fixed_inputs(self, values: Mapping[str, Array]) -> "EncoderDecoderSource":
        first = None if self._first is self._decoder else self._first
        first = first and first.with_fixed_inputs({x.name: values[x.name] for x in first.inputs if x.name in values})
        return EncoderDecoderSource(self._encoder, first, self._decoder.with_fixed_inputs(values), self._folder)

    def _starting(self, known: Mapping[str, object], tokens: int) -> dict[str, Value]:
        """Returns the inputs of the first decoder that are not known: token ids, positions, and empty caches."""
        assert self._first
        found = {}
        for one in (one for one in self._first.inputs if one.name not in known):
            if one.name in (MASK, HAS_PAST, *POSITIONS):
                found[one.name] = computed_input(one, 0, tokens)
            elif len(dims := one.dims or ()) == 4:
                found[one.name] = ops.full((1, _or_one(dims[1]), 0, _or_one(dims[3])), 0, one.dtype)
            else:
                found[one.name] = ops.full((1, tokens), 0, one.dtype)
        return found

    def _continuing(self) -> dict[str, Value]:
        return {one.name: computed_input(one, 1, 1) for one in self._decoder.inputs if one.name == HAS_PAST}

    def _masks(self, part: FileSource, name: str, length: Dim) -> dict[str, Value]:
        return {one.name: ops.full((1, length), 1, one.dtype) for one in part.inputs if one.name == name}

    def joined(self, inputs: Mapping[str, Value], imported: ImportPart) -> Mapping[str, Value]:
        x = inputs[self._source.name]
        if self._mel:
            with building() as builder:
                builder.origins = (Origin(self._encoded.name, LOG_MEL),)
                x = log_mel(x, self._mel).astype(self._encoded.dtype)
        feeds = {self._encoded.name: x} | self._masks(self._encoder, MASK, x.shape[1])
        known = dict(imported(self._encoder, feeds, "encoder:"))
        known[_HIDDEN_STATES] = hidden = known[self._encoder.outputs[0]]
        known |= self._masks(self._decoder, _ENCODER_MASK, hidden.shape[-2])
        if self._first and not known.keys() >= {*self._cross.values()}:
            known |= imported(self._first, known | self._starting(known, 1), "encoder:")
        memory = {name: known[present] for name, present in self._cross.items()}
        return imported(self._decoder, {**known, **inputs, **memory, **self._continuing()}, "")

    def caller(self, run: RunPart) -> Call:
        known: dict[str, Array] = {}  # What the start of the sequence left for the later calls.
        caches = [one.name for one in self.inputs[:-1] if len(one.dims or ()) == 4]

        def arrays(values: Mapping[str, Value]) -> dict[str, Array]:
            return {name: np.array(x.array) for name, x in values.items()}

        def call(inputs: Arrays) -> dict[str, Array]:
            if not any(inputs[name].size for name in caches):
                x = inputs[self._source.name]
                x = self._mel(x).astype(self._encoded.dtype) if self._mel else x
                known.clear()
                known.update(
                    run(self._encoder, {self._encoded.name: x} | arrays(self._masks(self._encoder, MASK, x.shape[1])))
                )
                known[_HIDDEN_STATES] = hidden = known[self._encoder.outputs[0]]
                known.update(arrays(self._masks(self._decoder, _ENCODER_MASK, hidden.shape[-2])))
                if self._first:
                    given = known | dict(inputs)
                    tokens = next(x.shape[1] for x in inputs.values() if x.ndim == 2 and is_integer(x.dtype))
                    known.update(outputs := run(self._first, given | arrays(self._starting(given, tokens))))
                    return outputs
            memory = {name: known[present] for name, present in self._cross.items()}
            return run(self._decoder, {**known, **inputs, **memory, **arrays(self._continuing())})

        return call


def _or_one(dim: object) -> int:
    return dim if isinstance(dim, int) else 1
