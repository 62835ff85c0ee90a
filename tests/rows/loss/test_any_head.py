"""The chunked loss on a model of one's own, in evaluation, and on shifted logits."""

import copy
import io
from functools import partial, reduce

import pytest
import torch
import torch.nn.functional as F
from support import WIDTH, assert_same_as_plain, causal_model, peak, stack, tokens
from torch import nn

import relight

WORDS, ROWS = 4096, 128
LOGITS = 4 * WORDS * 2 * ROWS  # bytes


class OwnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Parameter(torch.randn(WORDS, WIDTH) / 4), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return F.linear(self.norm(x), self.table)


class GPT(nn.Module):
    def __init__(self, head=None):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(WORDS, WIDTH), stack(depth=3)
        self.out = head() if head else nn.Linear(WIDTH, WORDS, bias=False)
        if not head:
            self.out.weight = self.embedding.weight

    def forward(self, ids):
        return self.out(self.blocks(self.embedding(ids))) / 4


def shifted(logits):
    return torch.cat([logits[:, :1], logits[:, :-1]], dim=1)


def loss_of(model, move=lambda logits: logits):
    ids = torch.randint(WORDS, (2, ROWS))
    return F.cross_entropy(move(model(ids)).flatten(0, 1), ids.flatten())


def step(model, **options):
    (loss := loss_of(model, **options)).backward()
    return loss


MOVES = {
    "as they are": lambda x: x,
    "shifted": shifted,
    "shifted twice and scaled": lambda x: shifted(shifted(x).float() * 2),
    "rows swapped": lambda x: torch.concat((x[1:], x[:1])),
    "masked and joined": lambda x: torch.cat([x[torch.tensor([False, True])], shifted(x)[:1]]),
    "in parts": lambda x: torch.cat(x.chunk(4, 1)[::-1], -2),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_wide_layer_after_the_last_block_is_the_head(move):
    own = partial(step, move=MOVES[move])
    assert_same_as_plain(GPT, own, ["min"], 2, 2e-5, chunk_loss=True)
    model = relight.enable(GPT(), "min", chunk_loss=True)
    assert max(peak(partial(own, model)) for _ in range(2)) < LOGITS / 2


@pytest.mark.filterwarnings("ignore:.*cannot chunk this loss")
@pytest.mark.parametrize(
    "move",
    [
        lambda x: torch.cat([x[:, :1].detach(), x[:, :-1]], 1),
        lambda x: torch.cat([2 * x[:, :1], x[:, :-1]], 1),
        lambda x: torch.cat([torch.zeros(2, 1, WORDS), x[:, :-1]], 1),
        lambda x: torch.cat([x, x], -1),
        lambda x: reduce(lambda x, _: torch.cat([x]), range(1100), x),
        lambda x: (shifted(x), x.mul_(3))[0],
    ],
)
def test_other_joins_give_the_same_gradients(move):
    assert_same_as_plain(GPT, partial(step, move=move), ["min"], 2, 2e-5, chunk_loss=True)


def test_a_head_that_is_named_stays_one_in_a_saved_model():
    plain = GPT(OwnHead)
    with pytest.warns(relight.RelightWarning, match="chunk_loss=model.head"):
        model = relight.enable(copy.deepcopy(plain), "min", chunk_loss=True)
    torch.save(relight.enable(model, "min", chunk_loss=model.out), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (plain, model):
        torch.manual_seed(0)
        used = peak(partial(step, each))
    assert used < LOGITS / 2
    torch.testing.assert_close(model.out.table.grad, plain.out.table.grad)


def test_a_head_must_lie_in_the_model_and_outside_its_blocks():
    model = GPT()
    for wrong in (nn.Linear(2, 4), model.blocks[0].up, model):
        with pytest.raises(ValueError, match="chunk_loss names"):
            relight.enable(model, chunk_loss=wrong)
    assert "forward" not in vars(model.out)


def test_by_default_a_cpu_chunks_nothing():
    assert_same_as_plain(GPT, step, ["auto"])


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["own", "transformers"])
def test_evaluation_is_inside_the_budget_and_metrics_get_the_logits(kind, without_gradients):
    def run(model):
        ids = tokens(2, ROWS)["input_ids"]
        if kind == "transformers":
            return (result := model(input_ids=ids, labels=ids)).loss, result.logits
        return F.cross_entropy((logits := model(ids)).flatten(0, 1), ids.flatten()), logits

    plain = GPT() if kind == "own" else causal_model(vocab_size=WORDS)
    model = relight.enable(copy.deepcopy(plain), LOGITS, chunk_loss=True)
    run(model)[0].backward()
    found = []
    with without_gradients():
        assert peak(lambda: run(model.eval())) < LOGITS
        for each in (plain.eval(), model):
            torch.manual_seed(0)
            loss, logits = run(each)
            found.append((loss, logits.argmax(-1), logits.numpy()))
    torch.testing.assert_close(*found)


def test_a_criterion_and_a_part_that_never_runs_do_not_stop_the_chunks():
    class Whole(GPT):
        def __init__(self):
            super().__init__()
            self.images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3))
            self.criterion = nn.CrossEntropyLoss()

        def forward(self, ids):
            return self.criterion(super().forward(ids).flatten(0, 1), ids.flatten())

    model = relight.enable(Whole(), "min", chunk_loss=True, tile=True)
    model(torch.randint(WORDS, (2, ROWS))).backward()
    facts = relight.report(model).to_dict()
    assert facts["loss_chunks"] > 1 and facts["tiled"]
