import re
import sys
from argparse import Namespace
from collections.abc import Iterator

from app.cli import Exit
from app.cli.common import running_a_bundle
from app.text import printable
from converters.delivery.output_folder import reading
from converters.engines.chat_template import render_chat
from converters.formats.tokenizer import Tokenizer
from converters.pipeline.generation import chooser, generated_tokens, language_of

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These could drive a terminal. Tab and newline can't.


def _prompt(tokenizer: Tokenizer, arguments: Namespace) -> list[int]:
    if arguments.raw or (template := tokenizer.chat_template) is None:
        return tokenizer.encode("\n\n".join(filter(None, (arguments.system, arguments.prompt))))
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    text = render_chat(template, [*system, {"role": "user", "content": arguments.prompt}], tokenizer.special_tokens)
    return tokenizer.encode(text, with_markers=False)


@running_a_bundle
def main(arguments: Namespace) -> Exit:
    with reading(arguments.folder):
        return _answer(arguments)


def _answer(arguments: Namespace) -> Exit:
    language, tokenizer = language_of(arguments.folder), Tokenizer(arguments.folder)
    prompt, stops = _prompt(tokenizer, arguments), {*language.stop_tokens, *tokenizer.end_tokens}
    choose, answer = chooser(arguments.temperature, arguments.seed), []

    def without_stop_tokens() -> Iterator[int]:
        for token in generated_tokens(arguments.folder, prompt, arguments.max_new_tokens, choose, stops):
            answer.append(token)
            if token not in stops:
                yield token

    for text in tokenizer.decode(prompt, without_stop_tokens()):
        print(_CONTROLS.sub(lambda found: printable(found[0]), text), end="", flush=True)
    print()
    if answer and answer[-1] not in stops:
        limit = "--max-new-tokens" if len(answer) == arguments.max_new_tokens else "the end of the context"
        print(f"lowerdeck generate: stopped after {len(answer)} tokens, at {limit}", file=sys.stderr)
    return Exit.OK
