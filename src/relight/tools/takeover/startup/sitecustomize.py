"""Runs first in every Python that a script starts under `relight run`.

Most are no workers, and some are of another environment or version. So this imports nothing until
a training library is imported, and does nothing where relight is not installed.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

LIBRARIES = (
    "torch",
    "transformers",
    "accelerate",
    "diffusers",
    "timm",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
)


def _join() -> None:
    try:
        from relight.tools.takeover import join
    except ImportError:
        return
    join()


class _Watch:
    done = False

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if self.done or name not in LIBRARIES:
            return None
        self.done = True
        _join()
        from importlib.util import find_spec

        return find_spec(name)  # from the start, since joining has put a finder ahead of this one


def _run_the_hidden_one() -> None:
    """The user's own `sitecustomize`, or the system's."""
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _here]
try:
    _run_the_hidden_one()  # first, so that an import hook of its own lies inside ours
finally:
    if "RELIGHT_RUN" in os.environ:
        _join() if "torch" in sys.modules else sys.meta_path.insert(0, _Watch())
