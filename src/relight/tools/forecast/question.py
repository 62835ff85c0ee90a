"""What `relight plan` is asked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    model: str
    tokens: int
    batch: int
    lora: int | None
    quantize: str | None
    dtype: str
    device: str
    memory: int | None
    effective_batch: int | None
    gpu: str | None
    gpus: int
    shard: str | None
    optimizer: str
    tile: bool
