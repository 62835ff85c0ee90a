"""One model's settings."""

from dataclasses import dataclass

from relight.sizes import Budget


@dataclass(frozen=True)
class Options:
    budget: Budget = "auto"
    chunk_loss: bool = False
    offload: bool | None = None
    compile: bool = False
    tile: bool = False
