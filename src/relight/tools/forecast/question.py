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
    offload: bool | None
    method: str
    speeds: tuple[float, float] | None  # of a named card: FLOPs and bytes, each a second

    @property
    def offloads(self) -> bool:
        return self.device == "cuda" and self.offload is not False

    @property
    def tiles(self) -> bool:
        return self.tile and self.quantize != "8bit"

    @property
    def rows(self) -> int:
        """For each sample of the batch: DPO runs the chosen answer and the rejected one."""
        return 2 if self.method == "dpo" else 1

    @property
    def accumulates(self) -> bool:
        return (self.effective_batch or 0) > self.gpus * self.batch

    @property
    def is_old_card(self) -> bool:
        """Before Ampere, which has no flash attention, and no bfloat16 in any fused one."""
        return str(self.gpu).startswith(("T4 ", "V100 ", "P100 ", "RTX 20"))
