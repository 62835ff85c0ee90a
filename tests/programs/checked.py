"""Each trainer runs without `--check` and with it, and the two runs must be the same."""

import random
import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy
import torch
import transformers
from trainers import build

import relight

TIMINGS = ("runtime", "per_second", "time")


@dataclass(slots=True)
class Average:
    value: float = 0.0


class Restless(transformers.Trainer):
    """Its loss reads and moves every kind of state, so a trace of an extra call shows in it."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls, self.first, self.average = 0, None, Average()
        self.metrics = {"train": defaultdict(list), "seen": (set(), Counter(), deque(maxlen=64))}
        self.alias = self.metrics["train"]
        self.total, self.counts = torch.zeros(()), numpy.zeros(2)
        self.spread = self.total.expand(3)
        self.draws = random.Random(0), numpy.random.default_rng(0), torch.Generator()
        self.critic = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
        self.layer = self.model.get_decoder().layers[0]
        self.layer.loads = {"experts": [torch.zeros(2, dtype=torch.int64)]}
        self.layer.register_forward_hook(count_load)

    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs["input_ids"].copy_(inputs["input_ids"].roll(1, 1))
        inputs["labels"] = inputs.pop("labels").roll(1, 1)
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        self.calls += 1
        self.first = self.first or random.random() + self.calls
        self.average.value += 1
        self.metrics["train"]["loss"].append(loss.detach())
        members, counter, queue = self.metrics["seen"]
        members.add(len(members)), counter.update("a"), queue.append(0)
        self.total += 1
        self.counts += 1
        self.state.num_input_tokens_seen += 1
        python_draws, numpy_draws, torch_draws = self.draws
        state = {
            "calls": self.calls,
            "first": self.first,
            "average": self.average.value,
            "stored": len(self.alias["loss"]),
            "seen": len(members) + counter["a"] + len(queue),
            "arrays": float(self.spread.sum() + self.counts.sum()),
            "tokens": self.state.num_input_tokens_seen,
            "draws": python_draws.random() + numpy_draws.random(),
            "torch draws": torch.rand((), generator=torch_draws).item(),
            "critic": self.critic[1].num_batches_tracked.item(),
            "critic's gradient": float(0 if (g := self.critic[1].bias.grad) is None else g),
            "layer": self.layer.visits + self.layer.loads["experts"][0].sum().item(),
        }
        self.log(state)
        return loss * (1 + sum(state.values()) / 100) + self.critic(torch.rand(4, 1)).sum()


def count_load(layer, *_):
    layer.visits = getattr(layer, "visits", 0) + 1
    layer.loads["experts"][0] += 1


def is_cost(name):
    """The check's step has measured the memory already, so the first real one is planned better."""
    return name.endswith(TIMINGS) or name.startswith("relight/")


def run(kind, check):
    relight.install("min", check=check)
    trainer = build("trainer" if kind == "restless" else kind, True, logging_steps=1, max_steps=2)
    if kind == "restless":
        trainer = Restless(trainer.model, trainer.args, train_dataset=trainer.train_dataset)
    heard = []

    class Listener(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            heard.append(dict(logs))

    trainer.add_callback(Listener)
    trainer.train()
    logs = [
        {name: value for name, value in entry.items() if not is_cost(name)}
        for entry in (*trainer.state.log_history, *heard)
    ]
    assert sum("loss" in entry for entry in logs) == 4
    return logs, trainer.model.state_dict()


for kind in sys.argv[2:]:
    (want_logs, want), (got_logs, got) = run(kind, False), run(kind, True)
    assert got_logs == want_logs, (kind, got_logs, want_logs)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    print(f"{kind} passed", flush=True)
