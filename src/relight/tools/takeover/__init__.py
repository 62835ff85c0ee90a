"""Puts relight behind the checkpointing switches of a script that knows nothing of it.

Nothing heavy is imported here: each library is patched when the script imports it, so that the
environment variables that a script sets first still take effect.
"""

import atexit
import subprocess

from relight.integrations.intercept import intercept
from relight.sizes import parse_budget, warn_of_missing_unit
from relight.tools.takeover import libraries, workers
from relight.tools.takeover.state import Takeover
from relight.tools.takeover.workers import Board, RunSettings

_takeover: Takeover | None = None


def install(
    budget: int | str = "auto",
    *,
    fast: bool | None = None,
    chunk_loss: bool | None = None,
    offload: bool | None = None,
    check: bool = False,
    report: bool = False,
    compile: bool | None = None,
    tile: bool | None = None,
) -> None:
    """From now on, use relight wherever checkpointing is turned on, here and in new workers.

    This is `relight run` as one call, for notebooks. `check` runs `relight.check` on a Trainer's
    first batch, and `report` adds its table to the summary at exit. The rest is as for `enable`.
    Calling it again changes the settings, except for a model that you have enabled yourself.
    """
    given = {"fast": fast, "chunk_loss": chunk_loss, "offload": offload}
    given |= {"compile": compile, "tile": tile}
    flags = {name: None if flag is None else bool(flag) for name, flag in given.items()}
    settings = RunSettings(parse_budget(budget), bool(check), bool(report), flags)
    warn_of_missing_unit(budget)
    if _takeover is not None:
        _takeover.change(settings)
    takeover = _takeover or _begin(settings, Board.new())
    workers.hand_down(settings, takeover.board)


def join() -> None:
    """Takes over in a worker, with the settings of the process that started it."""
    if _takeover is None and (inherited := workers.inherited()) is not None:
        _begin(*inherited)


def _begin(settings: RunSettings, board: Board) -> Takeover:
    global _takeover
    takeover = _takeover = Takeover(settings, board)
    atexit.register(takeover.finish)
    libraries.patch_on_import(takeover)
    intercept(subprocess.Popen, "__init__", workers.start_with_startup)
    return takeover
