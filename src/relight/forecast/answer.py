"""What `relight plan` is asked, and how it answers."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.text import Text

from relight.plan.frontier import Point
from relight.reporting.picture import draw_frontier
from relight.reporting.text import as_text, table
from relight.sizes import format_size

_POINTS_SHOWN = 7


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


@dataclass
class Answer:
    question: Question
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    plain_peak_bytes: int
    floor_peak_bytes: int
    frontier: list[Point]
    position_limit: int | None
    budget_bytes: int | None = None
    fits: bool | None = None
    extra_compute: float | None = None
    longest_sequence: int | None = None
    largest_micro_batch: int | None = None
    micro_batch: int | None = None
    accumulation_steps: int | None = None

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "question"}
        return asdict(self.question) | own | {"frontier": [p._asdict() for p in self.frontier]}

    def plot(self, path: Path) -> None:
        chosen = None
        if self.budget_bytes is not None and self.extra_compute is not None:
            chosen = Point(min(self.budget_bytes, self.frontier[-1].peak_bytes), self.extra_compute)
        draw_frontier(self.frontier, chosen, self._title(), path)

    def _title(self) -> str:
        asked = self.question
        tuning = f"LoRA rank {asked.lora}" if asked.lora else "full tuning"
        words = filter(None, (tuning, asked.quantize, asked.dtype, asked.device))
        return f"{asked.model}: {asked.batch} x {asked.tokens} tokens, {', '.join(words)}"

    def __str__(self) -> str:
        parts = {
            "Weights": self.weights_bytes,
            "Gradients": self.gradients_bytes,
            "Optimizer state (AdamW)": self.optimizer_bytes,
            "Activations, no checkpointing": self.plain_peak_bytes,
            "Activations, relight's floor": self.floor_peak_bytes,
        }
        low, high = self.frontier[1].peak_bytes, self.frontier[-1].peak_bytes
        steps = _POINTS_SHOWN - 2
        budgets = [round(low * (high / low) ** (k / steps)) for k in range(steps + 1)]
        rows = [
            (format_size(budget), f"{self._extra_at(budget):.0%}")
            for budget in dict.fromkeys((self.floor_peak_bytes, *budgets))
        ]
        return as_text(
            Group(
                Text(self._title()),
                table(("Memory", "Size"), [(k, format_size(v)) for k, v in parts.items()]),
                table(("Budget, with chunk_loss=True", "Extra compute"), rows),
                *map(Text, self._verdicts()),
            )
        )

    def _extra_at(self, budget: int) -> float:
        within = [point.extra_compute for point in self.frontier if point.peak_bytes <= budget]
        return min(within, default=self.frontier[0].extra_compute)

    def _verdicts(self) -> list[str]:
        asked, lines = self.question, []
        if asked.memory is not None:
            memory, budget = format_size(asked.memory), format_size(self.budget_bytes or 0)
            if self.fits:
                extra = f"{self.extra_compute:.0%} extra compute"
                lines.append(f"It fits in {memory}, with a budget of {budget} and {extra}.")
            elif self.budget_bytes:
                lines.append(f"It does not fit in {memory}, which leaves a budget of {budget}.")
            else:
                lines.append(
                    f"It does not fit in {memory}: weights, gradients and optimizer state fill it. "
                    "Try --lora, --quantize, or sharding over several devices."
                )
            if self.budget_bytes:
                beyond = (self.longest_sequence or 0) > (self.position_limit or float("inf"))
                limit = f" (the model's own limit is {self.position_limit})" if beyond else ""
                lines += [
                    f"Longest sequence at batch {asked.batch}: {self.longest_sequence}{limit}.",
                    f"Largest micro-batch at {asked.tokens} tokens: {self.largest_micro_batch}.",
                ]
        if self.accumulation_steps:
            lines.append(
                f"For an effective batch of {asked.effective_batch} on one device: micro-batch "
                f"{self.micro_batch}, {self.accumulation_steps} accumulation steps."
            )
        return lines
