"""Reads how a model's publisher wants it to generate. The names and their defaults are those of transformers."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, Field, ValidationError

from converters.formats.language_codes import language_code
from converters.formats.tokenizer import config_paths, reading, settings_in

_Task = Literal["transcribe", "translate"]
TASKS = get_args(_Task)
_DEFAULT_NEW_TOKENS = 128
# Settings that would change the text and that are not followed, with the value at which each has no effect.
_NOT_FOLLOWED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "watermarking_config", "top_h")),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")),
    "condition_on_prev_tokens": False,
}

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Share = Annotated[float, Field(ge=0, le=1)]


class Sampling(NamedTuple):
    """How a token is drawn. The defaults take the likeliest."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1


class GenerationConfig(BaseModel):
    do_sample: bool = False
    temperature: float = Field(1, ge=0, lt=1e30)
    top_k: int = Field(50, lt=2**31)  # Some publishers write -1 for no limit.
    top_p: _Share = 1
    min_p: _Share = 0
    repetition_penalty: float = Field(1, gt=0, lt=1e30)

    max_new_tokens: _Count | None = None
    max_length: _Count = 0
    min_new_tokens: _Count = 0
    min_length: _Count = 0
    no_repeat_ngram_size: _Count = 0
    forced_bos_token_id: _Count | None = None
    forced_eos_token_id: _Count | Annotated[list[_Count], Field(min_length=1)] | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []
    stop_strings: str | list[str] = []

    # Whisper's.
    lang_to_id: dict[Annotated[str, Field(pattern=r"^<\|[a-z]{2,3}\|>$")], _Count] = {}
    task_to_id: dict[Annotated[str, Field(pattern=f"^({'|'.join(TASKS)})$")], _Count] = {}
    language: str | None = Field(None, pattern=r"^(<\|)?[A-Za-z ]{2,20}(\|>)?$")
    task: _Task | None = None
    is_multilingual: bool = True
    forced_decoder_ids: list[tuple[int, int | None]] = []
    no_timestamps_token_id: _Count | None = None
    max_initial_timestamp_index: _Count | None = None

    not_followed: list[str] = []

    def sampling(self, **given: float | None) -> Sampling:
        """Returns the model's way to draw, with the fields that are given. Any filter among them turns drawing on."""
        own: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        idle = Sampling()._asdict()
        draws = self.do_sample or any(own.get(name, idle[name]) != idle[name] for name in ("top_k", "top_p", "min_p"))
        filters = max(self.top_k, 0), self.top_p, self.min_p
        return Sampling(self.temperature if draws else 0, *filters, self.repetition_penalty)._replace(**own)

    def most_new_tokens(self, prompt_length: int) -> int:
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        return self.max_length - prompt_length if self.max_length > prompt_length else _DEFAULT_NEW_TOKENS

    def never_chosen(self, stop_tokens: list[int]) -> list[int]:
        bad_words = [word[0] for word in self.bad_words_ids if len(word) == 1 and word[0] not in stop_tokens]
        return [*self.suppress_tokens, *bad_words]

    @property
    def forced_last_token(self) -> int | None:
        return min(ids) if isinstance(ids := self.forced_eos_token_id, list) else ids

    def is_whispers(self, vocabulary: int) -> bool:
        """True if it names Whisper's special tokens, and the vocabulary has them all."""
        if self.no_timestamps_token_id is None:
            return False
        return max([self.no_timestamps_token_id + 1, *self.languages.values(), *self.task_to_id.values()]) < vocabulary

    @property
    def languages(self) -> dict[str, int]:
        """The token of each language's code. A model that knows only English has none."""
        return {name[2:-2]: token for name, token in self.lang_to_id.items()} if self.is_multilingual else {}

    @property
    def default_language(self) -> str | None:
        """The language that the configuration fixes. None means that it is detected."""
        if not self.languages:
            return "en"
        forced = dict(self.forced_decoder_ids).get(1)
        named = language_code(self.language or "")
        return named or next((code for code, token in self.languages.items() if token == forced), None)

    @property
    def default_task(self) -> str:
        forced = dict(self.forced_decoder_ids).get(2)
        return self.task or next((name for name, token in self.task_to_id.items() if token == forced), TASKS[0])


def generation_config(folder: Path) -> GenerationConfig:
    """Reads the first of a model's configurations that exists. Raises ConversionError."""
    if not (paths := config_paths(folder)):
        return GenerationConfig()
    settings = settings_in(paths[0])
    with reading(paths[0].name):
        stated = {name: x for name, x in settings.get("search", settings).items() if x is not None}
        if "no_timestamps_token_id" not in stated:  # Other models use these two words for other things.
            stated |= {"language": None, "task": None}
        stated["not_followed"] = [name for name, idle in _NOT_FOLLOWED.items() if stated.get(name, idle) != idle]
        stated |= {"min_length": 0} if "min_new_tokens" in stated else {}  # The one replaces the other.
        try:
            config = GenerationConfig.model_validate(stated)
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            raise ValueError(f'"{problem["loc"][0]}": {problem["msg"]}') from None
    config.not_followed += ["bad_words_ids"] if any(len(word) > 1 for word in config.bad_words_ids) else []
    return config
