"""How a run's settings reach the Python processes that it starts, and how they answer."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from relight.sizes import Budget

_VARIABLE = "RELIGHT_RUN"
_STARTUP = str(Path(__file__).resolve().with_name("startup"))
_PLACE_OF_ENV = 11  # among the arguments of `Popen.__init__`


@dataclass(frozen=True)
class RunSettings:
    budget: Budget
    check: bool
    report: bool
    flags: dict[str, bool | None]  # the other options of `enable`, by name


@dataclass
class Board:
    """Notes that the processes of one run leave for each other, as empty files.

    Training must go on where they cannot be written, as on another machine.
    """

    folders: list[str]  # this run's, then those of the runs that started it
    owner: int | None = None  # the process that began the run, also after an `exec`
    posted: dict[tuple[int, str], bool] = field(default_factory=dict)  # by process, for forks

    @classmethod
    def new(cls) -> "Board":
        above = inherited()
        folders = list(above[1].folders) if above else []
        with suppress(OSError):  # made with the first note, so that most helpers never touch it
            folders.insert(
                0, os.path.join(tempfile.gettempdir(), f"relight-{os.urandom(12).hex()}")
            )
        return cls(folders, os.getpid())

    @property
    def is_owner(self) -> bool:
        return self.owner == os.getpid()

    def post(self, note: str) -> bool:
        """False if another process of this run has posted it already."""
        if (key := (os.getpid(), note)) not in self.posted:
            firsts = [_create(Path(folder), _name(note)) for folder in self.folders]
            self.posted[key] = all(firsts[:1])
        return self.posted[key]

    def has(self, note: str) -> bool:
        if (os.getpid(), note) in self.posted:
            return True
        return any(os.path.exists(Path(folder, _name(note))) for folder in self.folders[:1])

    def remove(self) -> None:
        for folder in self.folders[:1]:
            shutil.rmtree(folder, ignore_errors=True)


def _name(note: str) -> str:
    return hashlib.sha256(note.encode()).hexdigest()


def _create(folder: Path, name: str) -> bool:
    try:
        folder.mkdir(0o700, exist_ok=True)
        (folder / name).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def hand_down(settings: RunSettings, board: Board) -> None:
    """Puts the settings in the environment, and our `sitecustomize` first on Python's path."""
    given = {"settings": asdict(settings), "folders": board.folders, "owner": board.owner}
    os.environ[_VARIABLE] = json.dumps(given)
    os.environ["PYTHONPATH"] = _path_with_startup(os.environ)


def _path_with_startup(env: Mapping[str, Any]) -> str:
    paths = os.fsdecode(env["PYTHONPATH"]).split(os.pathsep) if env.get("PYTHONPATH") else []
    return os.pathsep.join([_STARTUP, *(each for each in paths if each != _STARTUP)])


def start_with_startup(popen: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for `Popen.__init__`: launchers often replace the PYTHONPATH that they pass on."""
    env = os.environ if kwargs.get("env") is None else kwargs["env"]
    may_set_env = len(args) <= _PLACE_OF_ENV
    if may_set_env and _VARIABLE in env:
        path = _path_with_startup(env)
        if path != env.get("PYTHONPATH"):
            kwargs["env"] = {**env, "PYTHONPATH": path}
    popen(*args, **kwargs)


def inherited() -> tuple[RunSettings, Board] | None:
    try:
        given = json.loads(os.environ[_VARIABLE])
        return RunSettings(**given["settings"]), Board(list(given["folders"]), given["owner"])
    except (KeyError, TypeError, ValueError):  # none, or that of another version
        return None
