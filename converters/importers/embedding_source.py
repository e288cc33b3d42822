"""A decoder that takes embeddings, as in a vision-language model, with its embedding table in front of it."""

from collections.abc import Mapping

import numpy as np

from converters.diagnostics import first_few
from converters.engines.reference import Arrays, Call
from converters.importers.decoder_inputs import EMBEDDINGS_INPUT, not_a_decoder
from converters.importers.joined_source import ImportPart, JoinedSource, RunPart
from converters.importers.signature import DeclaredInput
from converters.importers.source import FileSource
from converters.ir import Array, Value, ops
from converters.ir.types import I64

_IDS = "input_ids"


class EmbeddingSource(JoinedSource):
    """Takes token ids and embeddings. A token with a negative id, or any if there is no table, is its embedding."""

    def __init__(self, embedder: FileSource | None, decoder: FileSource) -> None:
        super().__init__([*filter(None, [embedder]), decoder])
        self._embedder, self._decoder = embedder, decoder
        if embedder and len(embedder.inputs) != 1:
            listing = first_few(list(map(str, embedder.inputs)))
            raise not_a_decoder(f"its embedding model takes {listing}", "Leave that file out, and give embeddings.")
        declared = {one.name: one for one in decoder.inputs}
        ids = declared.pop(_IDS, DeclaredInput(_IDS, I64, (declared[EMBEDDINGS_INPUT].dims or (None, None))[:2]))
        self.inputs, self.outputs = [ids, *declared.values()], decoder.outputs

    def with_fixed_inputs(self, values: Mapping[str, Array]) -> "EmbeddingSource":
        return EmbeddingSource(self._embedder, self._decoder.with_fixed_inputs(values))

    def joined(self, inputs: Mapping[str, Value], imported: ImportPart) -> Mapping[str, Value]:
        ids, given = inputs[_IDS], inputs[EMBEDDINGS_INPUT]
        if embedder := self._embedder:
            (own,) = embedder.inputs
            rows = imported(embedder, {own.name: ops.maximum(ids, 0).astype(own.dtype)}, "embedder:")
            given = ops.select(ids.reshape((*ids.shape, 1)) < 0, given, rows[embedder.outputs[0]].astype(given.dtype))
        return imported(self._decoder, {**inputs, EMBEDDINGS_INPUT: given}, "")

    def caller(self, run: RunPart) -> Call:
        def call(inputs: Arrays) -> dict[str, Array]:
            ids, given = inputs[_IDS], inputs[EMBEDDINGS_INPUT]
            if embedder := self._embedder:
                (own,) = embedder.inputs
                rows = run(embedder, {own.name: np.maximum(ids, 0).astype(own.dtype)})[embedder.outputs[0]]
                given = np.where(ids[..., None] < 0, given, rows.astype(given.dtype))
            return run(self._decoder, {**inputs, EMBEDDINGS_INPUT: given})

        return call
