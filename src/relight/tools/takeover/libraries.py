"""Which libraries are patched, from which version on, and when."""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from relight.compat.checkpoints import intercept_checkpoint
from relight.tools.takeover import accelerate, scalers, trainers
from relight.tools.takeover.state import Takeover


def _patch_switches(takeover: Takeover, module: Any) -> None:
    from relight.integrations import switches

    switches.on_request = takeover.take
    switches.take_over(module.__name__)


def _patch_checkpoint(takeover: Takeover, _: Any) -> None:
    """Takes direct calls of torch's checkpoint, and so those of its wrappers."""
    if not intercept_checkpoint(takeover.take_call):
        takeover.decline(
            "torch.utils.checkpoint.checkpoint is not torch's own, so its calls are left to it."
        )


# Each module, and what patches it once it is imported. startup/sitecustomize.py lists the packages.
PATCHES = [
    ("transformers.modeling_utils", _patch_switches),
    ("transformers.trainer", trainers.patch_transformers),
    ("accelerate.accelerator", accelerate.patch),
    ("diffusers.models.modeling_utils", _patch_switches),
    ("timm.models", _patch_switches),
    ("torch", scalers.patch_torch),
    ("torch", _patch_checkpoint),
    ("deepspeed", scalers.patch_deepspeed),
    ("lightning.pytorch.trainer.trainer", trainers.patch_lightning),
    ("pytorch_lightning.trainer.trainer", trainers.patch_lightning),
]
# `make test-oldest` runs these.
OLDEST = {"transformers": (4, 51), "accelerate": (1, 6), "diffusers": (0, 33)}


def patch_on_import(takeover: Takeover) -> None:
    for module, patch in PATCHES:
        wrapt.register_post_import_hook(partial(_try_to, patch, takeover), module)
    # A script may use relight by itself, too.
    wrapt.register_post_import_hook(
        lambda api: setattr(api, "on_use", takeover.note_use), "relight.api"
    )


def _try_to(patch: Callable[[Takeover, Any], None], takeover: Takeover, module: Any) -> None:
    library = module.__name__.partition(".")[0]
    version = str(getattr(sys.modules[library], "__version__", ""))
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if numbers and numbers < (oldest := OLDEST.get(library, numbers)):
        least = ".".join(map(str, oldest))
        takeover.decline(
            f"{library} {version} is older than {least}, the oldest that relight supports, so its "
            f"checkpointing switch is left as it is. Upgrade it: pip install '{library}>={least}'"
        )
        return
    try:
        patch(takeover, module)
    except (AttributeError, ImportError) as error:
        # The script's own import must not fail for our sake.
        takeover.decline(
            f"{module.__name__} {version} is not as expected, and is left as it is: {error}"
        )
