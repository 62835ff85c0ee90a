"""Each rung of a compiled block has a graph of its own. These tests have all of them compiled."""

import pytest
import torch
from support import WIDE, WIDTH, causal_model, loss_of, stack, tokens, with_lora
from torch import nn

import relight
from relight.compat import inductor
from relight.compiled import refill
from relight.model.forward import blocks_in, manager_of

pytestmark = pytest.mark.filterwarnings("ignore::relight.RelightWarning")


@pytest.fixture
def refilled(monkeypatch):
    """The refills that have run. Every block is taped, and keeps all until it steps down."""
    found, run = [], refill.Replay._run_refill
    monkeypatch.setattr(refill, "SECONDS_TO_COMPILE", -1)
    monkeypatch.setattr(refill.Replay, "_run_refill", lambda *x: found.append(x[2]) or run(*x))
    monkeypatch.setattr("relight.model.blocks.BlockVisit._may_run_plainly", lambda *_: False)
    return found


def gradients(model, loss, rung=None):
    torch.manual_seed(1)
    value = loss(model)
    for _, wrapper in blocks_in(model) if rung is not None else ():
        booking = wrapper.history.tape().owner
        while booking.rung > rung:
            booking.step_down()
    found = torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad])
    return torch.cat([each.flatten() for each in found])


def assert_every_rung_agrees(model, losses, tolerance):
    wanted = [gradients(model, loss) for loss in losses]
    relight.enable(model, "1GiB", compile=True)
    gradients(model, losses[0])
    for loss, want in zip(losses, wanted, strict=True):
        for rung in (4, 3, 2, 1, 0, 5):
            assert (gradients(model, loss, rung) - want).norm() <= tolerance * want.norm(), rung


def test_a_language_model_at_every_rung_and_on_new_lengths(refilled):
    def loss_at(length):
        def loss(model):
            with torch.autocast("cpu", torch.bfloat16):
                return model(**tokens(length=length)).loss

        return loss

    model = with_lora(causal_model(num_hidden_layers=2), lora_dropout=0.0)
    assert_every_rung_agrees(model, [loss_at(24), loss_at(37)], 0.03)
    assert len(set(map(id, refilled))) == 5


class Routed(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE)
        self.down, self.middle = nn.Linear(WIDE, WIDTH), middle

    def forward(self, x):
        scores = self.middle(self.gate(x.sin()))
        chosen = scores >= scores.topk(4).values[:, -1:]
        return x + self.down(self.up(x.cos()).tanh() * chosen * scores / scores.max())


def test_no_refill_chooses_or_draws_again(refilled, monkeypatch):
    graphs, compile_graph = [], inductor.compile_graph
    monkeypatch.setattr(
        inductor, "compile_graph", lambda x: graphs.append(x.code) or compile_graph(x)
    )
    assert_every_rung_agrees(stack(nn.Dropout(0.1), 2, Routed), [loss_of], 1e-5)
    forward, *others = graphs
    assert refilled and all(name in forward for name in ("topk", "dropout", "aten.max"))
    assert not any(name in code for name in ("topk", "dropout", "aten.max") for code in others)


def test_a_dropped_input_is_rebuilt_by_the_code_that_made_it(refilled, monkeypatch):
    class SavesItsResult(Routed):
        def forward(self, x):
            return (x + self.down(self.up(x))).tanh()

    wholes, run = [], refill.Replay._run_whole
    monkeypatch.setattr(refill.Replay, "_run_whole", lambda *x: wholes.append(x[2]) or run(*x))
    model = relight.enable(stack(None, 8, SavesItsResult), "min", compile=True)
    for _ in range(3):
        wholes.clear()
        loss_of(model).backward()
    entries = manager_of(model).books.logbook.last.entries
    assert refilled and len(wholes) == sum(each.input_dropped for each in entries) > 0


def test_a_refill_serves_only_the_sizes_that_its_compiler_allowed(refilled, monkeypatch):
    class Guarded(Routed):
        def forward(self, x):
            return self.down(self.up(x).tanh())

    def with_a_guard(graph):
        rows = graph.graph.find_nodes(op="placeholder")[0].meta["val"]
        assert graphs.append(graph) or not graphs[1:] or rows < 100
        return compile_graph(graph)

    graphs, compile_graph = [], inductor.compile_graph
    monkeypatch.setattr(inductor, "compile_graph", with_a_guard)
    model, counts = relight.enable(stack(None, 2, Guarded), "min", compile=True), []
    for rows in (64, 99, 100, 64):
        refilled.clear()
        loss_of(model, rows).backward()
        counts.append(len(refilled))
    assert counts == [2, 2, 0, 2]
