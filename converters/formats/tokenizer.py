"""Reads the files that accompany a language model: its tokenizer, its chat template, and its stop tokens."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, error

TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_CONFIGS = "generation_config.json", "genai_config.json", "config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
TOKENIZER_FILES = TOKENIZER, _SETTINGS, _SPECIAL_TOKENS, _TEMPLATE, *_CONFIGS, "preprocessor_config.json"


def _home(folder: Path) -> Path:
    """Returns the tokenizer's folder. Repositories on the Hugging Face hub keep their ONNX files one level below it."""
    return folder.parent if folder.name == "onnx" and not (folder / TOKENIZER).is_file() else folder


def tokenizer_files(folder: Path, with_configs: bool = True) -> list[Path]:
    """Returns the tokenizer's files for the model in this folder. `with_configs` adds those that generating needs."""
    names = TOKENIZER_FILES if with_configs else (TOKENIZER, _SETTINGS, _SPECIAL_TOKENS)
    return [path for name in names if (path := _home(folder) / name).is_file()]


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # Neither `tokenizers` nor the template code raises a narrower type.
        message = f"{name} can't be used: {str(failure)[:300].rstrip('.')}."
        raise ConversionError(error(Code.UNREADABLE_FILE, message, "Take it from the model's repository.")) from None


def settings_in(path: Path) -> dict[str, Any]:
    with reading(path.name):
        return {**json.loads(path.read_bytes())} if path.is_file() else {}


def config_paths(folder: Path) -> list[Path]:
    """Returns the model's files that may say how it generates, with the one that counts most first."""
    return [path for name in _CONFIGS if (path := _home(folder) / name).is_file()]


def stop_tokens(folder: Path) -> list[int]:
    """Returns the end-of-sequence token ids from the first configuration that has any. Raises ConversionError."""
    for path in config_paths(folder):
        settings = settings_in(path)
        with reading(path.name):
            if (ids := settings.get("model", settings).get("eos_token_id")) is not None:
                return list(map(int, ids if isinstance(ids, list) else [ids]))
    return []


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class Tokenizer:
    """A model's tokenizer. Any method may raise ConversionError."""

    def __init__(self, folder: Path) -> None:
        import tokenizers

        self._folder = _home(folder)
        if not (path := self._folder / TOKENIZER).is_file():
            hint = "Put the model's own there, or call converters.generate with token ids."
            raise ConversionError(error(Code.NO_TOKENIZER, f"{folder} has no {TOKENIZER}.", hint))
        with reading(path.name):
            self._compiled = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")).compile()
        self._settings = settings_in(self._folder / _SETTINGS)

    def encode(self, text: str, with_markers: bool = True) -> list[int]:
        """Returns the token ids.

        `with_markers` adds the tokenizer's special tokens, such as the beginning of a sequence.
        """
        with reading(TOKENIZER):
            encoded = self._compiled.encode(text, add_special_tokens=with_markers, padding=None, truncation=None)
        return list(encoded.ids)

    def encode_within(self, text: str, most: int) -> list[int]:
        """Returns at most so many ids. A longer text loses its end, but not the special token after it."""
        if len(ids := self.encode(text)) <= most:
            return ids
        return [*ids[: most - 1], ids[-1]] if ids[-1] != self.encode(text, with_markers=False)[-1] else ids[:most]

    def _ids_of(self, special: str) -> list[int]:
        text = self.special_tokens.get(special)
        return [number for number, token in self._compiled.added_tokens.items() if token.content == text]

    @property
    def pad_token(self) -> int:
        return next(iter(self._ids_of("pad_token")), 0)

    @property
    def spellings(self) -> dict[int, str]:
        """How the vocabulary writes each token, by its id."""
        return {token: spelling for spelling, token in self._compiled.get_vocab().items()}

    def text_of(self, tokens: Sequence[int]) -> str:
        """Returns the text of a whole sequence, without its special tokens."""
        try:
            return self._compiled.decode(tokens)
        except Exception:  # This runs for each token of a vocabulary, where entering `reading` would take most time.
            with reading(TOKENIZER):
                raise

    def decode(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yields the text of the tokens as it becomes complete. Bytes that are no UTF-8 become U+FFFD."""
        stream, pending = self._compiled.decode_stream(prompt, skip_special_tokens=True), []
        for token in tokens:
            pending.append(token)
            try:
                text = stream.step(token)
            except Exception:  # A stray byte token would change text that was already given out.
                text, stream = self._compiled.decode(pending), self._compiled.decode_stream([token], True)
            if text:
                pending.clear()
                yield text
        yield self._compiled.decode(pending)

    @property
    def special_tokens(self) -> dict[str, str]:
        """The named special tokens, such as `bos_token`.

        As in transformers, special_tokens_map.json counts only if the settings are in the older form.
        """
        named = dict(self._settings)
        if "added_tokens_decoder" not in named:
            named |= settings_in(self._folder / _SPECIAL_TOKENS)
        extra = named.get("extra_special_tokens")
        named = {name: x for name, x in named.items() if name.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        return {name: text for name, token in named.items() if isinstance(text := _text_of(token), str)}

    @property
    def end_tokens(self) -> list[int]:
        """The ids of the token that ends a chat model's turn, which its other files may not name."""
        return self._ids_of("eos_token")

    @property
    def chat_template(self) -> str | None:
        path, template = self._folder / _TEMPLATE, self._settings.get("chat_template")
        with reading("The chat template"):
            if path.is_file():
                return path.read_text(encoding="utf-8-sig")
            if isinstance(template, list):
                return next((one["template"] for one in template if one["name"] == "default"), None)
        return template
