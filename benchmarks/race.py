"""Real training steps, which contenders take in turn: autocast, AdamW, and no timed length twice.

All contenders train one set of weights with one optimizer, so that they fit at once. Its learning
rate is zero, which is as much work as any other and lets their gradients be compared.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import contenders
import measure
import torch


@dataclass
class Entry:
    name: str
    backward: Callable
    first_seconds: float = 0.0
    peak: int = 0  # beyond weights, gradients and optimizer state
    flops: float = 0.0
    error: float = 0.0
    rounds: list[float] = field(default_factory=list)


class Race:
    def __init__(self, workload, lengths, prompt_share=0.0):
        self.workload, self.lengths, self.prompt_share = workload, lengths, prompt_share
        self.entries, self.reference = [], None
        self.owner = workload.model()
        self.ids = workload.batch(self.owner)
        self.trained = [weight for weight in self.owner.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=0.0, fused=True)
        self.step(contenders.plain(self.owner, workload.autocast), 8)  # allocates its state

    def step(self, backward, length, on_gradients=None):
        backward(self.ids[:, :length], max(1, int(self.prompt_share * length)))
        if on_gradients:
            on_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak(self, step):
        return measure.peak_bytes(step) - sum(weight.nbytes for weight in self.trained)

    def start(self, name, contender):
        """Two steps on the longest sample. The first may compile, so only its time counts."""
        model = self.workload.model()
        model.load_state_dict(self.owner.state_dict(keep_vars=True), assign=True)
        entry = Entry(name, contender(model, self.workload.autocast))
        step = partial(self.step, entry.backward, max(self.lengths))
        entry.first_seconds, entry.peak = measure.seconds(step), self.peak(step)
        return entry

    def enter(self, entry):
        """One step at each length, for the FLOPs, the highest peak and the gradient."""
        sums = [torch.zeros_like(x, dtype=torch.float32, device="cpu") for x in self.trained]

        def add_up():
            for total, weight in zip(sums, self.trained, strict=True):
                total += weight.grad.cpu()

        def counted(length):
            entry.flops += measure.flops(partial(self.step, entry.backward, length, add_up))

        entry.peak = max(entry.peak, *[self.peak(partial(counted, n)) for n in self.lengths])
        gradient = torch.nn.utils.parameters_to_vector(sums)
        self.reference = gradient if self.reference is None else self.reference
        entry.error = float((gradient - self.reference).norm() / self.reference.norm())
        self.entries.append(entry)
        return entry

    def run(self, rounds):
        """In each round, every sample is one token shorter than in the last."""
        for turn in range(1, rounds + 1):
            for entry in self.entries:
                entry.rounds.append(0.0)
            for length in self.lengths:
                for entry in self.entries[:: (-1) ** turn]:
                    step = partial(self.step, entry.backward, length - turn)
                    entry.rounds[-1] += measure.seconds(step)

    def time_of(self, entry):
        """The median ratio to the first entry within a round."""
        pairs = zip(entry.rounds, self.entries[0].rounds, strict=True)
        return statistics.median(own / first for own, first in pairs)

    def print(self):
        first = self.entries[0]
        print(f"A plain step takes {statistics.mean(first.rounds) / len(self.lengths):.3f} s.\n")
        print("| | Peak, MiB | FLOPs | Time | First step, s | Gradient error |")
        print("|---" * 6 + "|")
        for each in self.entries:
            print(
                f"| {each.name} | {each.peak / measure.MIB:.1f} | {each.flops / first.flops:.3f} "
                f"| {self.time_of(each):.2f} | {each.first_seconds:.1f} | {each.error:.0e} |"
            )
