"""Continues a prompt of token ids."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.reference import Arrays
from converters.formats.generation_config import GenerationConfig
from converters.importers.samples.given import invalid
from converters.ir import Array
from converters.manifest.language import GIVEN_EMBEDDING, SOURCE, TOKEN_IDS, LanguageModel
from converters.pipeline.generation.context import Context, open_context
from converters.pipeline.generation.sampler import Sampler, constrained

# Changes the scores of the next token, given the tokens that were generated so far.
Rule = Callable[[Array, Sequence[int]], Array]


@dataclass(frozen=True)
class Generator:
    context: Context
    config: GenerationConfig
    sampler: Sampler
    stops: Collection[int]
    most: int | None = None  # The most new tokens. None means the model's own limit.

    def limit(self, prompt_length: int) -> int:
        if self.most is not None and self.most < 0:
            raise invalid("The number of new tokens must be 0 or more.")
        return self.config.most_new_tokens(prompt_length) if self.most is None else self.most

    def tokens(self, prompt: Sequence[int], embeddings: Array | None = None, rule: Rule | None = None) -> Iterator[int]:
        """Yields tokens up to and including a stop token, or until the limit or the end of the context."""
        context, new = self.context, list[int]()
        most = min(self.limit(len(prompt)), context.language.context_length - len(prompt) + 1)
        logits = context.start(prompt, embeddings)
        for left in range(most, 0, -1):
            scores = constrained(logits, context.tokens, len(new), left == 1, self.config, self.stops)
            new.append(self.sampler.choose(rule(scores, new) if rule else scores, context.tokens))
            yield new[-1]
            if left == 1 or new[-1] in self.stops:
                return
            logits = context.prefill(new[-1:])


def _prompts(sample: Arrays, language: LanguageModel) -> list[tuple[Array | None, list[int], Array | None]]:
    """Returns the source, the tokens and the embeddings of each row of a sample."""
    ids = np.asarray(sample.get(language.token_input, sample.get(TOKEN_IDS, ())))
    if encoder := language.encoder:
        if (given := sample.get(encoder.input, sample.get(SOURCE))) is None:
            raise invalid(f'The model takes "{encoder.input}", for its encoder.')
        rows = np.asarray(given)
        sources = list(rows if rows.ndim > sum(size > 1 for size in encoder.shape) else rows[None])
        ids = ids if ids.size else np.full((len(sources), 1), encoder.start_token)
        if ids.ndim == 2 and len(ids) == len(sources):
            return [(source, row, None) for source, row in zip(sources, ids.tolist(), strict=True)]
    elif language.embedding_width and ids.ndim == 3:
        return [(None, [GIVEN_EMBEDDING] * len(rows), rows) for rows in ids]
    elif ids.ndim == 2 and ids.size:
        return [(None, row, None) for row in ids.tolist()]
    raise invalid(f'A language model takes "{language.token_input}", as [prompts, tokens].')


def last_logits(folder: Path, samples: Sequence[Arrays]) -> dict[str, Array]:
    """Implements `run` for a language model: returns the logits after each prompt, as [prompts, 1, vocabulary]."""
    with open_context(folder) as context:
        rows = []
        for source, tokens, embeddings in [x for sample in samples for x in _prompts(sample, context.language)]:
            context.rewind(0)
            if source is not None:
                context.encode(source)
            rows.append([context.prefill(tokens, embeddings)])
        return {context.language.logits_output: np.array(rows)}
