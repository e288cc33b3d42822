"""Renders a model's chat template in the Jinja environment that transformers gives it.

A template is a program from whoever published the model, so it runs in a process of its own, under limits.
"""

import json
import resource
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError, HelperProcess, time_limit

_MOST_SECONDS = 5
_MOST_BYTES = 1 << 31


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Implements transformers' `tojson`. Jinja's own filter would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def render_chat(template: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]) -> str:
    """Returns the prompt up to where the model's answer starts. Raises ConversionError."""
    try:
        with closing(HelperProcess()) as process:
            process(_limit_this_process)  # The process starts here, outside the time limit.
            with time_limit(_MOST_SECONDS):
                return process(_render, template, messages, special_tokens)
    except EngineError as failure:
        message = f"The chat template can't be used: {str(failure)[:300].rstrip('.')}."
        hint = "Copy the template from the model's repository again, or pass --raw to use none."
        raise ConversionError(error(Code.UNREADABLE_FILE, message, hint)) from None


def _limit_this_process() -> None:
    for limit, most in ((resource.RLIMIT_DATA, _MOST_BYTES), (resource.RLIMIT_CPU, 4 * _MOST_SECONDS)):
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(limit, (most, most))


def _render(template: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]) -> str:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(template).render(
        messages=messages, tools=None, documents=None, add_generation_prompt=True, **special_tokens
    )
