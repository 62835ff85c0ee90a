"""Finding and wrapping a model's blocks, and the course of a step."""

import sys

from relight.runtime import format1

sys.modules.update({f"{__name__}.{name}": format1 for name in format1.MODULES})
