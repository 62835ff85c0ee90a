"""Which libraries are patched, from which version on, and when."""

import re
import sys
from functools import partial
from importlib import import_module
from typing import Any

import wrapt

from relight.tools.takeover.state import Takeover

# Each module, and the integration that patches it once it is imported.
# startup/sitecustomize.py lists their packages.
PATCHES = [
    ("transformers.modeling_utils", "transformers_switch"),
    ("transformers.trainer", "trainer"),
    ("accelerate.accelerator", "accelerate"),
    ("diffusers.models.modeling_utils", "diffusers"),
    ("timm.models", "timm"),
    ("torch", "scalers"),
    ("torch", "torch_checkpoint"),
    ("deepspeed", "deepspeed"),
    ("lightning.pytorch.trainer.trainer", "lightning"),
    ("pytorch_lightning.trainer.trainer", "lightning"),
]
# `make test-oldest` runs these.
OLDEST = {"transformers": (4, 51), "accelerate": (1, 6), "diffusers": (0, 33)}


def patch_on_import(takeover: Takeover) -> None:
    for module, integration in PATCHES:
        wrapt.register_post_import_hook(partial(_patch, integration, takeover), module)
    # A script may use relight by itself, too.
    wrapt.register_post_import_hook(
        lambda api: setattr(api, "on_use", takeover.note_use), "relight.api"
    )


def _patch(integration: str, takeover: Takeover, module: Any) -> None:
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
        import_module(f"relight.integrations.{integration}").patch(module, takeover)
    except (AttributeError, ImportError) as error:
        # The script's own import must not fail for our sake.
        takeover.decline(
            f"{module.__name__} {version} is not as expected, and is left as it is: {error}"
        )
