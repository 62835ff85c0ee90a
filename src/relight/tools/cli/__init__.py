"""The command line. Parsing imports nothing heavy."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NoReturn

from relight.tools.cli import plan, run


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def _version() -> str:
    try:
        return version("relight")
    except PackageNotFoundError:
        return "(a source tree that is not installed)"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="relight",
        description="Activation checkpointing with the same numbers, in a budget of bytes.",
    )
    parser.add_argument("--version", action="version", version=f"relight {_version()}")
    # The deepspeed launcher puts this before everything else. It is meant for the script.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="{run,plan}")
    for name, command in (("run", run), ("plan", plan)):
        summary = command.__doc__ or ""
        own = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(own)
        own.set_defaults(execute=command.execute, fail=own.error)
    options = parser.parse_args(sys.argv[1:] if arguments is None else arguments)
    execute: Callable[[argparse.Namespace], int] = options.execute
    return execute(options)
