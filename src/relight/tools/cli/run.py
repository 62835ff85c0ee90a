"""Run a training script unedited, with relight behind its checkpointing switch."""

import argparse
import os
import runpy
import shutil
import sys
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from relight.sizes import parse_budget
from relight.tools.takeover import install


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "relight run [options] (SCRIPT | COMMAND | -m MODULE) [its arguments]"
    add = parser.add_argument
    add(
        "--budget",
        default="auto",
        help="what a step may take beyond weights, gradients and optimizer state, not the size "
        "of the card: a size such as 20GiB, a share such as 80%%, min, or auto (the default)",
    )
    add("--fast", action="store_true", help="allow all that changes only rounding: the next three")
    either = partial(add, action=argparse.BooleanOptionalAction)
    either("--chunk-loss", "--chunk_loss", help="never hold the full logits")
    either("--compile", help="fuse each block's work with torch's compiler")
    either("--tile", help="do row-wise work in tiles if a batch does not fit")
    either("--offload", help="allow more host memory, or none")
    add("--check", action="store_true", help="check a Trainer's first batch against plain training")
    add("--report", action="store_true", help="end with the whole report, not its summary")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="the script or command, and its own arguments")


def _can_run(module: str) -> bool:
    """Looks for a module without importing its packages, which must come after `install`."""
    top, *inner = parts = module.split(".")
    found = find_spec(top) if all(parts) else None
    for place, part in enumerate((*inner, "__main__")):
        if found is None or found.submodule_search_locations is None:
            return found is not None and place == len(inner)
        found = PathFinder.find_spec(part, list(found.submodule_search_locations))
    return found is not None


def execute(options: argparse.Namespace) -> int:
    try:
        parse_budget(options.budget)  # `install` gets the text, which shows a missing unit
    except ValueError as error:
        options.fail(f"argument --budget: {error}")
    is_module = options.module is not None
    # argparse ends a remainder at "--", which belongs to the script all the same.
    command = [*options.module, *options.script] if is_module else options.script
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        options.fail("name a script or -m MODULE, as in: relight run train.py")
    target, *arguments = command
    program = None
    if is_module:
        sys.path.insert(0, os.getcwd())
        if not _can_run(target):
            options.fail(f"no module named {target!r} that can be run: is it installed?")
    elif not (Path(target).is_file() or (Path(target) / "__main__.py").is_file()):
        if (program := shutil.which(target)) is None:
            options.fail(
                f"no such script or command: {target!r}. Give it after relight's own options"
            )
    else:
        sys.path.insert(0, str(Path(target).resolve().parent))
    if options.local_rank is not None:
        arguments.insert(0, f"--local_rank={options.local_rank}")

    install(
        options.budget,
        fast=options.fast,
        chunk_loss=options.chunk_loss,
        offload=options.offload,
        compile=options.compile,
        tile=options.tile,
        check=options.check,
        report=options.report,
    )
    if program is not None:  # every Python that it starts finds the settings in its environment
        os.execv(program, [target, *arguments])
    sys.argv = [target, *arguments]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
    return 0
