"""FSDP 1 and 2, which free a unit's weights by resizing their storage, and fill it again."""

from relight.compat import modules
from relight.store import engines
from relight.store.engines import Engine

engines.registered.append(
    Engine("torch.distributed", modules.is_fsdp_unit, modules.is_fsdp_managed)
)
