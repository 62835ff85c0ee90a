"""Any row-wise function of lazy logits runs in chunks, with gradients and without."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_plain, causal_model, tokens

import relight
from relight.rows.loss.family import LogitsState
from relight.rows.loss.logits import LazyLogits

WORDS = 1500


def small():
    model = causal_model(vocab_size=WORDS, num_hidden_layers=1)
    model.shift, model.scale = (torch.nn.Parameter(x) for x in (torch.randn(WORDS), torch.ones(())))
    return model


def logits_of(model):
    return model(input_ids=tokens()["input_ids"]).logits


@pytest.fixture
def never_whole(monkeypatch):
    monkeypatch.setattr(
        LogitsState, "made_real", lambda _, __, cause: pytest.fail(f"whole for {cause}")
    )


def assert_matches(use):
    def step(model):
        (loss := use(logits_of(model), model)).backward()
        return loss

    assert_same_as_plain(small, step, ["min"], 1, 1e-4, chunk_loss=True)


def teacher(rows=24):
    return torch.randn(2, rows, WORDS)


def cooled_in_place(logits, _):
    logits = logits[:, :-1]
    logits.div_(0.7)
    logits *= 1.1
    return (logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)).mean()


def against_a_reference_pass(logits, model):
    with torch.no_grad():
        reference = logits_of(model)[:, 1:].log_softmax(-1)
    own = logits[:, :-1].log_softmax(-1)
    return F.kl_div(own, reference, log_target=True, reduction="batchmean")


def against_a_teacher_in_inference_mode(logits, _):
    with torch.inference_mode():
        theirs = teacher()
    return (logits - theirs).square().mean()


def by_hand(_, model):
    logits = model.lm_head(model.model.embed_tokens(tokens()["input_ids"]))
    return F.cross_entropy(logits.flatten(0, 1), torch.arange(48))


def against_rows_moved_without_gradients(logits, _):
    with torch.no_grad():
        moved = torch.cat([logits[:, 1:], logits[:, :1]], 1)[torch.tensor([True, False])]
    return (moved.transpose(0, 1) * logits[1, :, None].tanh()).mean()


def of_the_best(logits, _):
    values, places = logits.topk(3)
    return (values * places).mean() / WORDS + logits.max(-1).values.sum()


USES = {
    "a temperature in place, and an entropy": cooled_in_place,
    "a learnt temperature": lambda x, model: (x / model.scale).logsumexp(-1).mean(),
    "a learnt one on detached logits": lambda x, m: (x.detach() * m.scale + m.shift).sin().mean(),
    "a mask of words": lambda x, m: x.masked_fill(m.shift > 0, -torch.inf).logsumexp(-1).sum(),
    "a mask of rows": lambda x, _: torch.where(teacher()[..., :1] > 0, x, 0.0).square().mean(),
    "its own logsumexp": lambda x, _: (x - x.logsumexp(-1, keepdim=True)).amax(-1).mean(),
    "a detached factor": lambda x, _: (x.detach().softmax(-1) * x.log_softmax(-1)).sum(),
    "time first": lambda x, _: F.gelu(x.transpose(0, 1)[1:]).logsumexp(-1).cumsum(0).mean(),
    "another's dtype": lambda x, _: x.detach().type_as(x.double()).sum() * x.logsumexp(-1).mean(),
    "its neighbours": lambda x, _: F.mse_loss(x[:, 1:], x[:, :-1]),
    "a teacher's slice": lambda x, _: (teacher(25)[:, 1:].softmax(-1) * x.log_softmax(-1)).sum(),
    "soft labels": lambda x, _: F.cross_entropy(
        x.flatten(0, 1), teacher().flatten(0, 1).softmax(1)
    ),
    "nll": lambda x, _: F.nll_loss(x.log_softmax(-1)[0], torch.arange(24), ignore_index=3),
    "a second forward": lambda x, model: F.smooth_l1_loss(x, logits_of(model), reduction="sum"),
    "a reference pass": against_a_reference_pass,
    "a teacher in inference mode": against_a_teacher_in_inference_mode,
    "rows moved without gradients": against_rows_moved_without_gradients,
    "the head by hand": by_hand,
    "the best words": of_the_best,
    "a single row": lambda x, _: x[:1, -1].softmax(-1).amax(-1).sum(),
    "a second forward, in place": lambda x, m: x.add_(logits_of(m)).logsumexp(-1).mean(),
}


@pytest.mark.parametrize("name", USES)
def test_it_never_holds_whole_logits(name, never_whole):
    assert_matches(USES[name])


def read_through_another_view(logits, _):
    before, part = logits * 2, logits[:, 1:]
    part.mul_(3)
    return logits.cumsum(0).square().mean() + before.square().mean() + part.square().mean()


def operand_that_changes(logits, _):
    scaled = logits * (factor := teacher())
    total = logits + (shift := teacher())
    shift.zero_()
    return total.square().mean() + scaled.mean() + factor.mean()


def written_after_it_was_combined(logits, model):
    other = logits_of(model)
    total = logits + other
    other.mul_(3)
    return other.cumsum(0).mean() + total.cumsum(0).square().mean()


def hooked_after_a_view_of_others_took_it_in(logits, model):
    other = logits_of(model)
    other[:, 1:].add_(logits[:, 1:])
    logits.register_hook(lambda gradient: 3 * gradient)
    return other.square().mean()


@pytest.mark.filterwarnings("ignore:.*cannot chunk this loss")
@pytest.mark.parametrize(
    "use",
    [
        lambda x, _: F.binary_cross_entropy_with_logits(x[0, 1], torch.rand(WORDS)),
        lambda x, _: F.cross_entropy(x[0], torch.arange(24, dtype=torch.uint8)),
    ],
    ids=["one row", "narrow labels"],
)
def test_losses_that_chunks_cannot_take(use):
    assert_matches(use)


@pytest.mark.filterwarnings("ignore:.*cannot chunk this loss")
@pytest.mark.parametrize(
    "use",
    [
        read_through_another_view,
        operand_that_changes,
        written_after_it_was_combined,
        hooked_after_a_view_of_others_took_it_in,
    ],
)
def test_writes_keep_their_order(use):
    assert_matches(use)


@pytest.mark.parametrize("fused", [False, True])
def test_logits_of_a_pass_without_gradients_outlast_the_optimizers_step(fused):
    def step(model):
        with torch.no_grad():
            old = logits_of(model)
        model(**tokens()).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1, fused=fused).step()
        return old.logsumexp(-1), old.cumsum(0)[1, :, :8]

    assert_same_as_plain(small, step, ["min"], 1, 1e-4, chunk_loss=True)


def test_generation_and_evaluation_without_labels_get_real_logits():
    model, ids = relight.enable(small(), "min", chunk_loss=True), tokens()["input_ids"]
    with torch.no_grad():
        assert type(model(input_ids=ids).logits) is LazyLogits
        assert type(model(input_ids=ids, use_cache=True).logits) is torch.Tensor
        assert type(model.eval()(input_ids=ids).logits) is torch.Tensor
        assert type(model(input_ids=ids, labels=ids).logits) is LazyLogits


def test_logits_in_inference_mode_keep_the_values_that_they_read():
    def shifted(model):
        with torch.inference_mode():
            bias = torch.ones(WORDS)
            logits = model.eval()(**batch).logits + bias
            bias.add_(1)
            return logits.logsumexp(-1)

    enabled, batch = relight.enable(small(), "min", chunk_loss=True), tokens()
    torch.testing.assert_close(shifted(enabled), shifted(relight.disable(enabled)))


def test_a_frozen_heads_logits_can_be_read_after_the_optimizers_step():
    def step(model):
        model.lm_head.requires_grad_(False)
        (result := model(**tokens())).loss.backward()
        torch.optim.SGD(model.model.parameters(), 0.1).step()
        return result.logits.argmax(-1)

    assert_same_as_plain(small, step, ["min"], 1, 1e-4, chunk_loss=True)


@pytest.mark.parametrize("starts_in_graph", [False, True])
def test_an_operand_that_is_written_afterwards_keeps_its_history(starts_in_graph, never_whole):
    def use(logits, model):
        shift = model.shift * 1 if starts_in_graph else torch.zeros(WORDS)
        shifted = logits + shift
        shift.mul_(3).add_(model.shift)
        return shifted.logsumexp(-1).mean() + shift.mean()

    assert_matches(use)


def test_the_gradient_of_a_narrow_operand_is_summed_in_float32():
    model, ids, found = small().bfloat16(), tokens(8, 128)["input_ids"], []
    for _ in range(2):
        model.zero_grad()
        (model(input_ids=ids).logits * model.scale).float().logsumexp(-1).mean().backward()
        found.append(model.scale.grad.float())
        relight.enable(model, "min", chunk_loss=True)
    torch.testing.assert_close(*found, rtol=0.01, atol=0)


@pytest.mark.filterwarnings("ignore:.*cannot chunk this loss")
@pytest.mark.parametrize(
    "reordered",
    [
        lambda x, model: x.transpose(0, 1) + model.shift,
        lambda x, _: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x, _: torch.randn(WORDS, 24, 2).permute(2, 1, 0) + x,
    ],
)
def test_a_write_to_a_contiguous_copy_leaves_the_original_alone(reordered):
    def use(logits, model):
        copy = (original := reordered(logits, model)).contiguous().div_(0.3)
        return copy.view(-1, WORDS).logsumexp(-1).mean() + original.logsumexp(-1).mean()

    assert_matches(use)


CALLS = [
    lambda x, y, m: x.transpose(0, 1),
    lambda x, y, m: x[:, 1:] if x.size(1) > 1 else x,
    lambda x, y, m: x.flatten(0, 1)[torch.rand(x.shape[:2]).flatten() < 0.9][None],
    lambda x, y, m: x.chunk(2)[-1],
    lambda x, y, m: x.contiguous(),
    lambda x, y, m: x.detach() + x,
    lambda x, y, m: x.clone().mul_(0.5),
    lambda x, y, m: x.double().log_softmax(-1).float(),
    lambda x, y, m: x * m.scale + m.shift,
    lambda x, y, m: x * y[:1, :1].tanh(),
    lambda x, y, m: x - torch.rand(len(x), 1, WORDS),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_functions(seed, never_whole):
    def use(logits, model):
        choices, values = random.Random(seed), [logits]
        for call in choices.choices(CALLS, k=6):
            values.append(call(values[-1], choices.choice(values), model))
        rows = values[-1].reshape(-1, WORDS)
        loss = F.cross_entropy(rows, torch.randint(WORDS, (len(rows),)))
        return loss + choices.choice(values).logsumexp(-1).mean()

    assert_matches(use)
