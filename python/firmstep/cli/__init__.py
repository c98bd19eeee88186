"""The `firmstep` command.

Each subcommand is a module with a one-line docstring, `add_arguments(parser)`, and `run(args)`,
which returns its result twice: as data for `--json`, and as text.
"""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import Error, __version__
from ._output import escaped, show

_COMMANDS: list[str] = ["compile", "train", "eval", "predict", "plan", "inspect", "convert"]
_EXTRAS = {  # by module; any other is in `executorch`
    "onnx": "onnx",
    "google": "onnx",
    "flatbuffers": "ort",
    "duckdb": "tables",
    "matplotlib": "plot",
    "tqdm": "progress",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # it may repeat the name of a file


def _parser(names: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="firmstep", description="Train inside a memory budget.")
    parser.add_argument("--version", action="version", version=f"firmstep {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    chosen = [word for word in words[:1] if word in _COMMANDS]  # the others need not be imported
    args = _parser(chosen or _COMMANDS).parse_args(words)
    try:
        data, text = args.run(args)
    except (Error, OSError, MemoryError, ModuleNotFoundError) as error:
        message = str(error) or "out of memory"
        if isinstance(error, ModuleNotFoundError):
            extra = _EXTRAS.get(str(error.name).partition(".")[0], "executorch")
            message += f"; install firmstep's `{extra}` extra"
        print(f"firmstep: {escaped(message)}", file=sys.stderr)
        if args.json:
            show(json.dumps({"error": type(error).__name__, "message": message}))
        return 1
    except KeyboardInterrupt:
        return 130
    show(json.dumps(data, indent=2) if args.json else text)
    return 0
