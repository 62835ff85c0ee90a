"""How `relight plan` answers: as text, as JSON and as a picture."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from relight.plan.frontier import Point
from relight.sizes import format_size
from relight.tools.forecast.question import Question
from relight.tools.report.picture import draw_frontier
from relight.tools.report.text import Table

_POINTS_SHOWN = 6
_LONG_RUN = 1000  # steps


@dataclass
class Stock:
    """Stock checkpointing of every block."""

    peak_bytes: int
    extra_compute: float
    fits: bool | None = None
    longest_sequence: int | None = None
    largest_micro_batch: int | None = None
    tokens_per_second: int | None = None


@dataclass
class Answer:
    """Sizes are per device."""

    question: Question
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    master_bytes: int
    engine_bytes: int
    plain_peak_bytes: int
    floor_peak_bytes: int
    frontier: list[Point]
    position_limit: int | None
    stock: Stock  # with the model's own loss
    stock_in_trl: Stock | None  # for a causal language model
    counts_tokens: bool
    notes: list[str]
    host_bytes: int | None = None
    context_bytes: int | None = None
    budget_bytes: int | None = None
    fits: bool | None = None
    extra_compute: float | None = None
    longest_sequence: int | None = None
    largest_micro_batch: int | None = None
    tokens_per_second: int | None = None
    micro_batch: int | None = None
    accumulation_steps: int | None = None
    command: str | None = None

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "question"}
        nested = {name: asdict(each) for name, each in own.items() if type(each) is Stock}
        own["frontier"] = [each._asdict() for each in self.frontier]
        asked = {name: x for name, x in asdict(self.question).items() if name != "speeds"}
        return asked | own | nested

    def extra_at(self, budget: int) -> float:
        return self._plan_at(budget).extra_compute

    def _plan_at(self, budget: int) -> Point:
        within = [point for point in self.frontier if point.peak_bytes <= budget]
        return min(within, key=lambda point: point[::-1], default=self.frontier[0])

    def plot(self, path: Path) -> None:
        marks = {
            "floor": self.frontier[0],
            "current plan": self._plan_at(self.budget_bytes or 0) if self.fits else None,
            "stock checkpointing": Point(self.stock.peak_bytes, self.stock.extra_compute),
            "no checkpointing": self.frontier[-1],
        }
        draw_frontier(self.frontier, marks, self.budget_bytes or 0, self._title(), path)

    def _title(self) -> str:
        asked = self.question
        tuning = f"LoRA rank {asked.lora}" if asked.lora else "full tuning"
        devices = f"{asked.gpus} x " * (asked.gpus > 1) + (asked.gpu or asked.device)
        each = " on each device" * (asked.gpus > 1)
        words = filter(
            None,
            (
                asked.method.upper() * (asked.method != "sft"),
                tuning,
                asked.quantize,
                asked.dtype,
                devices,
                asked.shard,
            ),
        )
        batch = (
            f"{asked.batch} x {asked.tokens} tokens"
            if self.counts_tokens
            else f"{asked.batch} images"
        )
        return f"{asked.model}: {batch}{each}, {', '.join(words)}"

    def __str__(self) -> str:
        parts = self._title(), self._memory(), self._budgets(), self._beside_stock()
        return "\n".join([*map(str, parts), *self.notes, *self._verdicts()])

    def _memory(self) -> Table:
        asked = self.question
        context = "CUDA context" + " and NCCL" * (asked.gpus > 1) if asked.gpu else "Set aside"
        always = {
            "Weights": self.weights_bytes,
            "Gradients": self.gradients_bytes,
            f"Optimizer state ({asked.optimizer})": self.optimizer_bytes,
        }
        if_any = {
            "Master copies in float32": self.master_bytes,
            "The engine's buffers": self.engine_bytes,
            context: self.context_bytes,
        }
        rows = always | {name: size for name, size in if_any.items() if size}
        if asked.memory and self.budget_bytes:
            if asked.gpu:
                unused = asked.memory - sum(rows.values()) - self.budget_bytes
                rows["Gaps between tensors, in CUDA's allocator"] = unused
            rows["Left as a budget"] = self.budget_bytes
        size = f"Of {format_size(asked.memory)}" if asked.memory else "Size"
        return Table(("Per device", size), [(k, format_size(v)) for k, v in rows.items()])

    def _budgets(self) -> Table:
        low = self.floor_peak_bytes
        high = max(low, self._plan_at(self.plain_peak_bytes).peak_bytes)
        steps = _POINTS_SHOWN - 1
        budgets = [round(low * (high / low) ** (k / steps)) for k in range(steps + 1)]
        rows = {format_size(each): f"{self.extra_at(each):.0%}" for each in budgets}
        return Table(("Budget", "Extra compute"), rows.items())

    def _beside_stock(self) -> Table:
        asked, stock = self.question, self.stock_in_trl or self.stock
        peers = {"Stock checkpointing": self.stock}
        if self.stock_in_trl:  # which has no other loss for DPO and GRPO
            peers = {"Stock, in Trainer": self.stock} if asked.method == "sft" else {}
            peers["Stock, in TRL"] = self.stock_in_trl
        sides: list[Stock | Answer] = [*peers.values(), self]
        peaks = *[each.peak_bytes for each in peers.values()], self.floor_peak_bytes
        extras = [f"{each.extra_compute:.0%}" for each in peers.values()]
        rows = [("Least memory for a step", *map(format_size, peaks))]
        if asked.memory is None:
            rows.append(("Extra compute in that", *extras, f"{self.frontier[0].extra_compute:.0%}"))
        else:
            rows.append(("Fits", *("yes" if each.fits else "no" for each in sides)))
            rows.append(
                ("Extra compute", *extras, f"{self.extra_compute:.0%}" if self.fits else "-")
            )
            if self.stock.tokens_per_second:
                speeds = [f"{x.tokens_per_second}" if x.fits else "-" for x in sides]
                rows.append((f"{'Tokens' if self.counts_tokens else 'Images'} a second", *speeds))
            if self.counts_tokens:
                longest = [f"{each.longest_sequence}" for each in sides]
                rows.append((f"Longest sequence at batch {asked.batch}", *longest))
            at = f" at {asked.tokens} tokens" * self.counts_tokens
            rows.append((f"Largest micro-batch{at}", *(f"{x.largest_micro_batch}" for x in sides)))
        legend = f"Without checkpointing, a step takes {format_size(self.plain_peak_bytes)}."
        if stock.fits and stock.peak_bytes > (self.budget_bytes or 0):
            legend += " Stock checkpointing fits in more than the budget, as it leaves fewer gaps."
        if (limit := self.position_limit) and max(self.longest_sequence or 0, asked.tokens) > limit:
            legend += f" The model's own limit is {limit} tokens."
        return Table(("Estimates", *peers, "relight"), rows, legend)

    def _verdicts(self) -> list[str]:
        asked, lines = self.question, []
        if self.accumulation_steps:
            devices = f"{asked.gpus} devices" if asked.gpus > 1 else "one device"
            lines.append(
                f"For an effective batch of {asked.effective_batch} on {devices}: micro-batch "
                f"{self.micro_batch}, {self.accumulation_steps} accumulation steps."
            )
        if asked.memory is not None:
            memory, budget = format_size(asked.memory), format_size(self.budget_bytes or 0)
            if self.fits:
                extra = f"{self.extra_compute:.0%} extra compute"
                lines.append(f"It fits in {memory}, with a budget of {budget} and {extra}.")
            elif self.budget_bytes:
                lines.append(
                    f"It does not fit in {memory}, which leaves a budget of {budget}. Try "
                    f"{self._ways_to_shrink()}."
                )
            else:
                lines.append(
                    f"It does not fit in {memory}: weights, gradients and optimizer state fill it. "
                    f"Try {self._ways_to_shrink()}."
                )
        if self.command:
            if asked.shard != "zero3" and asked.quantize != "8bit" and not asked.tile:
                lines.append(f"For a run of {_LONG_RUN} steps or more, add --fast.")
            lines += ["With checkpointing turned on in train.py, run:", self.command]
        return lines

    def _ways_to_shrink(self) -> str:
        asked = self.question
        state = self.weights_bytes + self.gradients_bytes + self.optimizer_bytes
        short = self.floor_peak_bytes - (self.budget_bytes or 0)
        in_state = not self.budget_bytes or state > short  # or even none of it would not help
        is_adam = asked.optimizer in ("adamw", "adamw-fused")
        ways = {
            "--dtype float16": asked.is_old_card and asked.dtype == "bfloat16",
            "--tile": self.budget_bytes and not asked.tile,
            "fewer tokens or a smaller batch": self.budget_bytes,
            "--lora": in_state and not asked.lora,
            "--quantize": in_state and asked.lora and not asked.quantize,
            "--optimizer adamw-8bit": in_state and is_adam and not asked.lora,
            "more --gpus" + " with --shard fsdp" * (asked.shard not in ("fsdp", "zero3")): in_state,
        }
        return ", ".join(way for way, helps in ways.items() if helps)
