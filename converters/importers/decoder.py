"""Imports a decoder with its lengths open, and feeds the source's runtime in the same way."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from converters.diagnostics import ConversionError, Diagnostic, first_few
from converters.importers.decoder_inputs import DecoderInputs, computed_input, not_a_decoder, present_name
from converters.importers.source import Source
from converters.ir import Array, Graph, Trait, Value, ops, parameter
from converters.ir.builder import building
from converters.ir.graph import in_order
from converters.ir.types import F32, I32, I64, is_float
from converters.manifest.language import GIVEN_EMBEDDING
from converters.passes.decoder.lengths import Lengths
from converters.passes.decoder.roles import Roles
from converters.passes.poison import poisoned_unless

_EMBEDDING_SIZE = 0.1  # The standard deviation of seeded embeddings.


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Sequence[int]  # A negative one is given as an embedding, which is seeded by its number.
    source: Array | None = None  # What the encoder takes, without the batch axis.
    embeddings: Array | None = None  # A row for each token, in place of the seeded ones.

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> "Prompt":
        return Prompt(self.tokens[span], self.source, None if self.embeddings is None else self.embeddings[span])

    def followed_by(self, token: int) -> "Prompt":
        """Returns the next call's prompt, which is that one token."""
        return Prompt([token], self.source)


@dataclass(frozen=True)
class Decoder:
    inputs: DecoderInputs
    logits: str
    presents: Mapping[str, str]  # For each cache or state among the inputs, the output that is its next value.
    lengths: Lengths
    takes_tokens: bool = True  # False if it has no embedding table.
    watched: Mapping[str, int] = field(default_factory=dict)  # Inner tensors that are outputs too, by token axis.

    @property
    def roles(self) -> Roles:
        inputs = self.inputs
        return Roles(
            ids=inputs.ids.name,
            embeddings=inputs.embeddings.name if inputs.embeddings else None,
            source=inputs.source.name if inputs.source else None,
            caches=list(inputs.caches),
            recurrent={name: self.presents[name] for name in inputs.recurrent},
            outputs=[self.logits, *self.watched],
        )

    def without_computed_inputs(self) -> "Decoder":
        """The imported graph computes the mask and the positions itself, so its export does not take them."""
        return replace(self, inputs=replace(self.inputs, computed=()))

    def with_computed_inputs(self, graph: Graph) -> Graph:
        """Takes the mask and the positions as the source does. The logits are NaN unless they are one sequence's."""
        inputs, logits = dict(graph.inputs), graph.outputs[self.logits]
        with building():
            for one in self.inputs.computed:
                wanted = computed_input(one, self.lengths.past, self.lengths.tokens)
                inputs[one.name] = parameter(wanted.type)
                agrees = ops.equal(inputs[one.name].astype(I64), wanted.astype(I64)).astype(I32)
                logits = poisoned_unless(
                    ops.reduce(agrees, kind="min", axes=range(agrees.rank)).reshape(()) > 0, logits, math.nan
                )
        return Graph(inputs, {**graph.outputs, self.logits: logits})

    def embedded(self, prompt: Prompt) -> tuple[list[int], Array | None]:
        """Returns the token ids and the embeddings that a call takes for the prompt."""
        ids = [token if token >= 0 and self.takes_tokens else GIVEN_EMBEDDING for token in prompt.tokens]
        if (width := self.inputs.embedding_width) is None or prompt.embeddings is not None:
            return ids, prompt.embeddings
        rows = [np.random.default_rng(abs(token)).normal(0, _EMBEDDING_SIZE, width) for token in prompt.tokens]
        return ids, np.array(rows, F32)

    def feeds(self, prompt: Prompt, past: int, earlier: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the inputs for the source's runtime. `earlier` has the previous call's outputs, if any."""
        inputs, (ids, embeddings) = self.inputs, self.embedded(prompt)
        feeds = {one.name: np.array(computed_input(one, past, len(prompt)).array) for one in inputs.computed}
        for name, empty in ({name: x.type(0) for name, x in inputs.caches.items()} | dict(inputs.recurrent)).items():
            feeds[name] = earlier[self.presents[name]] if past else np.zeros(empty.static_shape, empty.dtype)
        given = (inputs.ids, ids), (inputs.embeddings, embeddings), (inputs.source, prompt.source)
        return feeds | {one.name: np.array([x], one.dtype) for one, x in given if one}


def _presents(graph: Graph, caches: Sequence[str]) -> dict[str, str]:
    def computes(op: Value) -> bool:
        return Trait.MOVEMENT not in op.prim.traits and op.prim not in (ops.concat, ops.convert)

    names = {graph.inputs[name]: name for name in caches}
    found = {names[x]: name for name, y in graph.outputs.items() for x in in_order([y], computes) if x in names}
    if missing := [f'"{name}"' for name in caches if name not in found]:
        raise not_a_decoder(f"no output gives {first_few(missing)} with the new tokens appended")
    return found


def import_decoder(source: Source, inputs: DecoderInputs, lengths: Lengths) -> tuple[Decoder, Graph, list[Diagnostic]]:
    """Imports a decoder with its lengths open. Raises ConversionError if the model is not one."""
    graph, found = source.import_from(inputs.values(lengths.past, lengths.tokens, lengths.source))
    if graph is None or any(one.severity == "error" for one in found):
        raise ConversionError(*found)
    presents = _presents(graph, list(inputs.caches)) | {name: present_name(name) for name in inputs.recurrent}
    if grown := next((x for x, type in inputs.recurrent.items() if graph.outputs[presents[x]].type != type), None):
        raise not_a_decoder(f'its state "{grown}" changes from {inputs.recurrent[grown]} to another type')
    others = [name for name in graph.outputs if name not in presents.values()]
    logits = "logits" if "logits" in others else next(iter(others), None)
    if logits is None or not is_float((scores := graph.outputs[logits]).dtype) or not isinstance(scores.shape[-1], int):
        raise not_a_decoder("no output gives logits, as floats [batch, tokens, vocabulary]")
    return Decoder(inputs, logits, presents, lengths, bool(graph.users[graph.inputs[inputs.ids.name]])), graph, found
