"""The `lowerdeck` command. Each subcommand is a module that loads only when it runs, to keep start-up quick."""

import argparse
import importlib
import io
import re
import sys
from collections.abc import Sequence
from enum import IntEnum
from importlib.util import find_spec
from pathlib import Path

from app.cli.termination import Terminated, unwinding_on_termination
from converters import __version__

_SAMPLES = "an .npz file, or a folder or an archive of images, WAV files, texts or .npy files"
_ONLY_A_CLIENT = (
    "this needs the whole of Lowerdeck, and only its client is installed. "
    "The client has `convert --server`, `batch --server` and `compare`"
)


class Exit(IntEnum):
    OK = 0
    REFUSED = 1
    USAGE = 2
    MISMATCH = 3
    INTERNAL = 4
    NOT_VERIFIED = 5


class UsageError(Exception):
    pass


def require_whole_install() -> None:
    if not find_spec("onnx"):
        raise UsageError(_ONLY_A_CLIENT)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number')
    return int(text)


def _threshold(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+%?", text):
        raise argparse.ArgumentTypeError(f'"{text}" is not a number of 0 or more')
    return float(text.removesuffix("%"))


def _add_generate_flags(generate: argparse.ArgumentParser) -> None:
    generate.add_argument("folder", type=Path, metavar="DIR")
    generate.add_argument("--prompt", metavar="TEXT", help="without it, each line of the standard input is a turn")
    generate.add_argument("--system", metavar="TEXT", help="the system prompt")
    generate.add_argument("--raw", action="store_true", help="continue the prompt without the chat template")
    generate.add_argument("--image", type=Path, metavar="FILE", help="for a model whose encoder takes one")
    speech = generate.add_argument_group("speech")
    speech.add_argument("--audio", type=Path, metavar="FILE", help="a WAV file of any rate and length")
    speech.add_argument("--language", metavar="CODE", help="such as en or de; default: detect it")
    speech.add_argument("--task", choices=("transcribe", "translate"), help="translate gives English")
    speech.add_argument("--timestamps", action="store_true", help="print each segment with its times")
    decoding = generate.add_argument_group("decoding", "The defaults come from the model's generation config.")
    decoding.add_argument("--max-new-tokens", type=_count, metavar="N")
    decoding.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    decoding.add_argument("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    decoding.add_argument("--top-k", type=_count, metavar="K", help="0 keeps all tokens")
    decoding.add_argument("--top-p", type=float, metavar="P", help="1 keeps all tokens")
    decoding.add_argument("--min-p", type=float, metavar="P", help="0 keeps all tokens")
    decoding.add_argument("--repetition-penalty", type=float, metavar="R", help="1 has no effect")
    decoding.add_argument("--seed", type=_count, metavar="N", help="make sampling repeatable")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lowerdeck", description="Converts ML models, and checks every result.")
    parser.add_argument("--version", action="version", version=f"lowerdeck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="start the HTTP API, and a worker")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=_count, default=8000, help="default: %(default)s; 0 picks a free one")
    serve.add_argument("--root-path", metavar="PREFIX", help="the path prefix that a proxy strips, such as /lowerdeck")
    serve.add_argument(
        "--require-keys", action="store_true", default=None, help="require an API key even before the first is created"
    )
    serve.add_argument(
        "--allow-no-keys",
        action="store_true",
        default=None,
        help="allow a non-loopback --host although no API key exists",
    )
    worker = commands.add_parser("worker", help="start a worker without the API")
    for command, note in ((serve, "; 0 starts only the API"), (worker, "")):
        command.add_argument("--data-dir", type=Path, metavar="DIR", help="default: ./lowerdeck-data")
        command.add_argument("--workers", type=_count, metavar="N", help=f"jobs at a time (default: 1){note}")
        command.add_argument(
            "--target",
            action="append",
            dest="targets",
            metavar="T",
            help="take jobs for this target; repeatable (default: all)",
        )

    keys = commands.add_parser("keys", help="manage API keys; needs the service's database")
    actions = keys.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, text in {
        "create": "print a new key; from then on every request needs one",
        "list": "show the keys' names",
        "revoke": "disable a key",
        "rotate": "print a new secret for a key, which keeps its jobs",
        "adopt": "give a key the jobs, batches and uploads from before the first key",
    }.items():
        action = actions.add_parser(name, help=text)
        action.add_argument("--data-dir", type=Path, metavar="DIR", help="default: ./lowerdeck-data")
        if name != "list":
            action.add_argument("name", metavar="NAME")

    convert = commands.add_parser(
        "convert",
        help="convert a model, locally or on a server",
        epilog="exit status: 0 converted, 1 refused, 2 wrong usage, 3 mismatch, 4 internal or server error, "
        "5 converted but not verified",
    )
    convert.add_argument(
        "model", type=Path, metavar="MODEL", help="a file, an archive, a folder, or OWNER/NAME on the Hugging Face hub"
    )
    convert.add_argument("--target", required=True, help="what to convert for; `lowerdeck doctor` lists the targets")
    convert.add_argument("--out", required=True, type=Path, metavar="DIR")
    convert.add_argument(
        "--dim", action="append", default=[], metavar="NAME=N", help="set the size of a named dimension"
    )
    convert.add_argument(
        "--input-shape", action="append", default=[], metavar="NAME=1,3,224,224", help="set an input's whole shape"
    )
    convert.add_argument(
        "--option", action="append", default=[], metavar="KEY=VALUE", help="set an option; VALUE is JSON or plain text"
    )
    convert.add_argument("--inputs", type=Path, metavar="SAMPLES", help=f"calibrate and verify on {_SAMPLES}")
    convert.add_argument(
        "--no-verify", action="store_true", help="don't run the artifact and compare it with the source"
    )
    convert.add_argument("--json", action="store_true", help="print the report instead of a summary")
    convert.add_argument("--server", metavar="URL", help="convert on this server; the key comes from LOWERDECK_API_KEY")

    batch = commands.add_parser(
        "batch",
        help="convert the models of a manifest, locally or on a server; run it again to resume",
        epilog="exit status: that of convert, for the job with the worst result",
    )
    batch.add_argument("manifest", type=Path, metavar="MANIFEST", help="YAML or JSON")
    batch.add_argument("--out", required=True, type=Path, metavar="DIR")
    batch.add_argument("--server", metavar="URL", help="convert on this server; the key comes from LOWERDECK_API_KEY")
    batch.add_argument("--retry-failed", action="store_true", help="when resuming, run failed and cancelled jobs again")
    for command in (convert, batch):
        command.add_argument("--no-cache", action="store_true", help="convert again, even if nothing has changed")

    compare = commands.add_parser(
        "compare",
        help="show what changed between two bundles, two batch folders or two jobs",
        epilog="exit status: 0 within the thresholds, 2 wrong usage, 3 past a threshold, 4 server error",
    )
    compare.add_argument("old", metavar="OLD", help="a folder, or with --server a job's id")
    compare.add_argument("new", metavar="NEW")
    compare.add_argument("--max-cost-increase", type=_threshold, metavar="PERCENT")
    compare.add_argument("--max-size-increase", type=_threshold, metavar="PERCENT")
    compare.add_argument(
        "--max-accuracy-drop", type=_threshold, metavar="POINTS", help="of top-1, or else of agreement"
    )
    compare.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    compare.add_argument("--server", metavar="URL", help="where the jobs are; the key comes from LOWERDECK_API_KEY")

    run = commands.add_parser("run", help="run a converted model, with the source's tensor names and types")
    run.add_argument("folder", type=Path, metavar="DIR")
    run.add_argument("--inputs", required=True, type=Path, metavar="SAMPLES", help=_SAMPLES)
    run.add_argument("--entry", metavar="NAME", help="the entry point to call, if the bundle has several")
    run.add_argument("--outputs", required=True, type=Path, metavar="OUT.npz")

    _add_generate_flags(commands.add_parser("generate", help="chat, translate or transcribe with a bundle of llm=true"))

    verify = commands.add_parser(
        "verify",
        help="check a converted model against its source, without changing DIR",
        epilog="exit status: 0 passed, 1 refused, 2 wrong usage, 3 mismatch, 4 internal, device or server error, "
        "5 not verified",
    )
    verify.add_argument("model", type=Path, metavar="MODEL")
    verify.add_argument("folder", type=Path, metavar="DIR")
    verify.add_argument("--inputs", type=Path, metavar="SAMPLES", help=f"verify on {_SAMPLES}")
    verify.add_argument("--device", metavar="adb[:SERIAL]|ssh:HOST", help="run and time it on your phone or board")
    verify.add_argument(
        "--device-libraries",
        action="append",
        default=[],
        metavar="FOLDER",
        help="a folder on the device with ONNX Runtime's or QNN's libraries; may be repeated",
    )
    verify.add_argument(
        "--server", metavar="URL", help="store the device's result on this server; uses LOWERDECK_API_KEY"
    )
    verify.add_argument("--job", metavar="ID", help="the job on that server which made DIR")
    verify.add_argument("--json", action="store_true", help="print the report instead of a summary")

    example = commands.add_parser("example", help="write a small ONNX model to try things on")
    example.add_argument("path", type=Path, nargs="?", default=Path("example.onnx"), help="default: %(default)s")

    commands.add_parser("doctor", help="show which engines work here, and how to get the rest")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold any character, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    arguments = _parser().parse_args(argv)
    try:
        is_remote = arguments.command in ("convert", "batch") and arguments.server
        if not (is_remote or arguments.command == "compare"):
            require_whole_install()
        with unwinding_on_termination():
            return int(importlib.import_module(f"{__name__}.{arguments.command}").main(arguments))
    except UsageError as wrong:
        print(f"lowerdeck {arguments.command}: {wrong}", file=sys.stderr)
        return Exit.USAGE
    except OSError as failure:
        print(f"lowerdeck {arguments.command}: {failure}", file=sys.stderr)
        return Exit.INTERNAL
    except Terminated as stop:
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 130
