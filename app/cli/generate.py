import io
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress

from app.cli import Exit, UsageError
from app.cli.common import running_a_bundle, show_diagnostics
from app.text import printable
from converters.delivery.output_folder import reading
from converters.diagnostics import ConversionError
from converters.formats.generation_config import Sampling, generation_config
from converters.formats.tokenizer import Tokenizer
from converters.manifest.language import LanguageModel
from converters.pipeline.generation.context import language_of, open_context
from converters.pipeline.generation.conversation import Conversation, until_stop_string
from converters.pipeline.generation.sampler import Sampler
from converters.pipeline.generation.tokens import Generator

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These could drive a terminal. Tab and newline can't.
# By what a model takes: its description, and the flags that are for such models only.
_KINDS = {
    "tokens": ("text", ("prompt", "system", "raw")),
    "audio": ("speech", ("audio", "language", "task", "timestamps")),
    "tensor": ("an image", ("image",)),
}


@running_a_bundle
def main(arguments: Namespace) -> Exit:
    with reading(arguments.folder):
        _generate(arguments)
    return Exit.OK


def _generate(arguments: Namespace) -> None:
    folder = arguments.folder
    _require_fitting_flags(arguments, language := language_of(folder))
    tokenizer, config = Tokenizer(folder), generation_config(folder)
    sampler = Sampler(config.sampling(**{name: getattr(arguments, name) for name in Sampling._fields}), arguments.seed)
    own_stops = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings
    stop_strings = list(filter(None, arguments.stop or own_stops))
    for name in config.not_followed:
        instead = "beam search, and one sequence is decoded instead" if name == "num_beams" else "what is not supported"
        _note(f"the model's {name} asks for {instead}")
    with open_context(folder) as context:
        stops = {*language.stop_tokens, *tokenizer.end_tokens}
        generator = Generator(context, config, sampler, stops, arguments.max_new_tokens)
        if arguments.audio:
            _show(until_stop_string(_transcript(generator, tokenizer, arguments), stop_strings))
            return
        template = None if arguments.raw or language.encoder else tokenizer.chat_template
        conversation = Conversation(generator, tokenizer, template, arguments.system, stop_strings)
        if arguments.image:
            from converters.pipeline.generation.image import pixels_of

            _show(conversation.answer_to_source(pixels_of(arguments.image, folder, language)), conversation.notes)
        elif arguments.prompt is not None:
            _show(conversation.answer(arguments.prompt), conversation.notes)
        else:
            _take_turns(conversation)


def _require_fitting_flags(arguments: Namespace, language: LanguageModel) -> None:
    kind = language.encoder.kind if language.encoder else "tokens"
    takes, (main_flag, *_) = _KINDS[kind]
    others = [flag for other, (_, flags) in _KINDS.items() if other != kind for flag in flags]
    if wrong := next((flag for flag in others if getattr(arguments, flag) not in (None, False)), None):
        raise UsageError(f"--{wrong} is not for this model, which takes {takes}: give --{main_flag}")
    if kind != "tokens" and getattr(arguments, main_flag) is None:
        raise UsageError(f"this model takes {takes}: give --{main_flag} FILE")


def _take_turns(conversation: Conversation) -> None:
    """Answers each line of the standard input. At a terminal, a turn that is refused does not end the chat."""
    is_typed, turns = sys.stdin.isatty(), 0
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives `input` line editing and a history.
    with suppress(EOFError):
        while True:
            if not (line := input("> " if is_typed and sys.stdout.isatty() else "").strip()):
                continue
            turns += 1
            try:
                _show(conversation.answer(line), conversation.notes)
            except ConversionError as refusal:
                if not is_typed:
                    raise
                show_diagnostics(refusal.diagnostics)
    if not (turns or is_typed):
        raise UsageError("give --prompt, or one turn on each line of the standard input")


def _transcript(generator: Generator, tokenizer: Tokenizer, arguments: Namespace) -> Iterator[str]:
    from converters.pipeline.generation.speech import Transcriber, samples_of

    transcriber = Transcriber(generator, tokenizer, arguments.language, arguments.task)
    segments = transcriber.segments(samples_of(arguments.audio, generator.context.language), arguments.timestamps)
    for number, one in enumerate(segment for segment in segments if segment.text.strip()):
        if arguments.timestamps:
            yield "\n" * bool(number) + f"[{one.start:.2f} - {one.end:.2f}] {one.text.strip()}"
        else:
            yield one.text if number else one.text.lstrip()


def _show(pieces: Iterable[str], notes: Iterable[str] = ()) -> None:
    for text in pieces:
        print(_CONTROLS.sub(lambda found: printable(found[0]), text), end="", flush=True)
    print(flush=True)
    for note in notes:
        _note(note)


def _note(text: str) -> None:
    print(f"lowerdeck generate: {text}", file=sys.stderr)
