"""Answers in text, turn by turn."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from converters.engines.chat_template import render_chat
from converters.formats.tokenizer import Tokenizer
from converters.importers.samples.given import invalid
from converters.ir import Array
from converters.pipeline.generation.tokens import Generator

_ANSWER_SHARE = 4  # Earlier turns are dropped to leave an answer a quarter of the context, if it may be so long.


def until_stop_string(pieces: Iterable[str], stop_strings: Sequence[str]) -> Iterator[str]:
    """Yields a text up to its first stop string. What may be the beginning of one is held back until that is known."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stop_strings if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        begins = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stop_strings))
        safe = next(begins, len(held))
        yield held[:safe]
        held = held[safe:]
    yield held


@dataclass
class Conversation:
    """With a chat template, each turn follows the earlier ones. Without one, each text stands alone."""

    generator: Generator
    tokenizer: Tokenizer
    template: str | None
    system: str | None = None
    stop_strings: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)  # What the user should know about the last answer.
    _turns: list[dict[str, str]] = field(default_factory=list)

    def answer(self, text: str) -> Iterator[str]:
        """Yields the answer as it comes. Raises ConversionError."""
        self.notes.clear()
        if re.search("[\ud800-\udfff]", text + (self.system or "")):  # Python keeps undecodable bytes as these.
            raise invalid("The prompt is not UTF-8.")
        if self.generator.context.language.encoder:
            yield from self.answer_to_source(self._prompt([{"role": "user", "content": text}]))
            return
        turns, pieces = [*self._turns, {"role": "user", "content": text}], []
        while not self._leaves_room(prompt := self._prompt(turns)) and len(turns) > 1:
            turns = turns[2:]
            self.notes[:] = ["the context was full, so the earliest turns were left out"]
        for piece in self._text_after(prompt):
            pieces.append(piece)
            yield piece
        self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}] if self.template else []

    def answer_to_source(self, source: Sequence[int] | Array) -> Iterator[str]:
        """Yields the decoder's text for what the encoder takes. Raises ConversionError."""
        (context := self.generator.context).encode(source)
        assert context.language.encoder
        return self._text_after([context.language.encoder.start_token], is_continuation=False)

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        if self.template is None:
            return self.tokenizer.encode("\n\n".join(filter(None, (self.system, turns[-1]["content"]))))
        system = [{"role": "system", "content": self.system}] if self.system else []
        text = render_chat(self.template, [*system, *turns], self.tokenizer.special_tokens)
        return self.tokenizer.encode(text, with_markers=False)

    def _leaves_room(self, prompt: Sequence[int]) -> bool:
        length = self.generator.context.language.context_length
        return len(prompt) + min(self.generator.limit(len(prompt)), length // _ANSWER_SHARE) <= length

    def _text_after(self, prompt: Sequence[int], is_continuation: bool = True) -> Iterator[str]:
        def without_stop_tokens() -> Iterator[int]:
            count = 0
            for token in self.generator.tokens(prompt):
                if token in self.generator.stops:
                    return
                count += 1
                yield token
            if count:
                limit = "--max-new-tokens" if count == self.generator.limit(len(prompt)) else "the end of the context"
                self.notes.append(f"stopped after {count} tokens, at {limit}")

        pieces = self.tokenizer.decode(prompt if is_continuation else [], without_stop_tokens())
        return until_stop_string(pieces, self.stop_strings)
