import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same_as_plain,
    causal_model,
    flops,
    language_step,
    peak,
    tokens,
    with_lora,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.trainer_pt_utils import LabelSmoother

import relight
from relight.rows.lazy import is_unmade
from relight.rows.loss.logits import LazyLogits


def assert_chunks_match(make, step=language_step, tolerance=2e-5):
    assert_same_as_plain(make, step, ["min", 2**30], 2, tolerance, chunk_loss=True)


def tied():
    return causal_model(tie_word_embeddings=True, vocab_size=1500)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("phi", {}),  # its head has a bias
        ("mixtral", {"output_router_logits": True, "num_local_experts": 4}),
        ("mamba", {}),  # it slices the logits and calls cross-entropy itself
    ],
)
def test_models_that_do_more_than_apply_the_head(kind, changes):
    def step(model):
        result = model(**tokens())
        if hasattr(model, "_relight"):
            assert is_unmade(result.logits)
        result.loss.backward()
        return result.loss

    assert_chunks_match(lambda: causal_model(kind, vocab_size=1500, **changes), step)


def masked_and_scaled(model):
    batch = tokens()
    batch["labels"] = batch["labels"].masked_fill(torch.rand(2, 24) < 0.5, -100)
    loss = model(**batch, num_items_in_batch=torch.tensor(31)).loss
    (loss * 0.37).backward()
    return loss


def nothing_to_learn(model):
    batch = tokens()
    model(batch["input_ids"], labels=torch.full((2, 24), -100)).loss.backward()


def backward_twice(model):
    loss = model(**tokens()).loss
    loss.backward(retain_graph=True)
    loss.square().backward()


def gradient_of_a_gradient(model):
    model.set_attn_implementation("eager")
    loss = model(**tokens()).loss
    (slope,) = torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)
    slope.square().sum().backward()


def logits_used_as_well(model):
    result = model(**tokens())
    with torch.inference_mode():
        best = result.logits.amax(-1).clone()
    (result.loss + result.logits[:, 1].square().mean()).backward()
    return best


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def function_before_the_loss(model):
    with model.lm_head.register_forward_hook(lambda module, args, logits: Reverse.apply(logits)):
        return language_step(model)


def written_before_the_loss(model):
    with model.lm_head.register_forward_hook(lambda module, args, logits: logits.mul_(2)):
        return language_step(model)


def weighted_by_token(model):
    batch = tokens()
    logits, target = model(**batch).logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    losses = F.cross_entropy(logits, target, reduction="none")
    (losses * torch.rand(46)).mean().backward()
    assert_still_lazy_at_the_floor(model, logits)
    return losses, logits.argmax(-1)


def smoothed_by_hand(model):
    batch = tokens()
    result = model(**batch)
    batch["labels"] = batch["labels"].index_fill(1, torch.arange(5), -100)
    loss = LabelSmoother(0.2)(result, batch["labels"], shift_labels=True)
    loss.backward()
    assert_still_lazy_at_the_floor(model, result.logits)
    return loss


def picked_row_by_row(model):
    batch = tokens()
    logits = model(**batch).logits / 0.7
    picked = logits.gather(-1, batch["labels"][..., None])[..., 0]
    totals = torch.stack([row.logsumexp(dim=-1) for row in logits])
    masked = logits[batch["labels"] % 2 == 0].softmax(-1).amax(-1)
    ((totals - picked).mean() + masked.sum()).backward()
    assert_still_lazy_at_the_floor(model, logits)
    return picked, totals


def assert_still_lazy_at_the_floor(model, logits):
    if hasattr(model, "_relight") and relight.report(model).to_dict()["budget"] == "min":
        assert is_unmade(logits)


def weight_with_a_hook(model):
    with model.lm_head.weight.register_hook(lambda gradient: gradient * 3):
        return language_step(model)


@pytest.mark.parametrize(
    "step",
    [
        masked_and_scaled,
        nothing_to_learn,
        backward_twice,
        gradient_of_a_gradient,
        logits_used_as_well,
        function_before_the_loss,
        written_before_the_loss,
        weight_with_a_hook,
        weighted_by_token,
        smoothed_by_hand,
        picked_row_by_row,
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot chunk this loss")
def test_uses_of_a_tied_head(step):
    assert_chunks_match(tied, step)


@pytest.mark.parametrize(
    "options", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}]
)
def test_an_adapted_head_even_if_adapted_after_enable(options):
    def make():
        return with_lora(causal_model(vocab_size=1500), **options)

    assert_chunks_match(make)
    model = with_lora(relight.enable(causal_model(), "min", chunk_loss=True), **options)
    assert is_unmade(model(**tokens()).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaled_loss(dtype):
    def gradients(model):
        torch.manual_seed(1)
        with torch.autocast("cpu", dtype):
            loss = model(**tokens()).loss
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss * 1024, model.parameters())]
        )

    model = tied()
    want = gradients(model)
    got = gradients(relight.enable(model, "min", chunk_loss=True))
    assert (got - want).norm() < 2 * torch.finfo(dtype).eps * want.norm()


class RoundsItsInput(nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        scale = x.detach().abs().amax() / (6 + self.calls)
        return F.linear(x + ((x / scale).round() * scale - x).detach(), self.weight)


class Centred(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits - logits.mean((0, 1))


class BareProduct(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def with_head(change):
    model = causal_model(vocab_size=1500)
    model.lm_head = change(32, 1500) if isinstance(change, type) else change(model.lm_head)
    return model


def with_moving_hook(head):
    head.register_forward_pre_hook(lambda _, args: args[0] - args[0].mean() * torch.rand(()))
    return head


@pytest.mark.parametrize(
    "change",
    [
        RoundsItsInput,
        lambda head: prune.random_unstructured(head, "weight", 0.5),
        parametrizations.spectral_norm,
        with_moving_hook,
    ],
)
def test_a_head_runs_once_on_the_whole_batch_and_only_its_product_is_chunked(change):
    assert_chunks_match(lambda: with_head(change))
    model = relight.enable(with_head(change), "min", chunk_loss=True)
    assert is_unmade(model(**tokens()).logits)


@pytest.mark.parametrize(("head", "why"), [(Centred, "mean needs"), (BareProduct, "no plain call")])
def test_a_head_that_is_no_plain_product_is_left_whole_and_says_why(head, why):
    with pytest.warns(relight.RelightWarning, match=why):
        assert_chunks_match(lambda: with_head(head), tolerance=0)


def test_logits_are_those_of_the_adapters_that_were_active_in_forward():
    def step(model):
        result = model(**tokens())
        result.loss.backward()
        with model.disable_adapter():
            return result.logits + torch.zeros(())

    assert_chunks_match(
        lambda: with_lora(causal_model(vocab_size=1500), target_modules=["lm_head"]), step
    )


def test_an_adapter_on_the_head_alone_is_chunked():
    model = relight.enable(
        with_lora(causal_model(vocab_size=1500), target_modules=["lm_head"]), "min", chunk_loss=True
    )
    assert is_unmade(model(**tokens()).logits)


def test_the_full_logits_are_never_held():
    model, batch = with_lora(causal_model(vocab_size=20_000)), tokens(1, 256)
    relight.enable(model, "min", chunk_loss=True)
    assert peak(lambda: model(**batch).loss.backward()) < 256 * 20_000 * 4 / 10


def test_outside_training_the_logits_are_real():
    model, batch = relight.enable(causal_model(), "min", chunk_loss=True), tokens()
    assert type(model(**batch).logits) is LazyLogits
    assert type(model(batch["input_ids"]).logits) is LazyLogits
    with torch.no_grad():
        assert type(model(**batch).logits) is torch.Tensor
    assert type(model.eval()(batch["input_ids"]).logits) is torch.Tensor


def test_rows_with_no_label_cost_no_product():
    model, batch = relight.enable(causal_model(vocab_size=1500), "min", chunk_loss=True), tokens()
    masked = batch["labels"].index_fill(1, torch.arange(11), -100)
    for _ in range(2):
        language_step(model)  # the audited steps
    full, less = (
        flops(lambda y=labels: model(batch["input_ids"], labels=y).loss.backward())
        for labels in (batch["labels"], masked)
    )
    assert full - less == 3 * 2 * (2 * 10) * 32 * 1500  # three products, on ten rows a sample


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("labelled", [0, 1, 29])
def test_a_loss_of_ones_own_with_ignored_rows(reduction, smoothing, labelled):
    def step(model):
        target = torch.randint(8, 1500, (48,)).index_fill(0, torch.randperm(48)[labelled:], 7)
        logits = model(tokens()["input_ids"]).logits.flatten(0, 1)
        options = {"ignore_index": 7, "reduction": reduction, "label_smoothing": smoothing}
        loss = F.cross_entropy(logits, target, **options)
        loss.backward(retain_graph=True)
        loss.backward()  # which runs the chunks again
        assert_still_lazy_at_the_floor(model, logits)
        return loss.isnan(), loss.nan_to_num()

    assert_same_as_plain(tied, step, ["min"], 1, 5e-5, chunk_loss=True)


UPDATES = {
    "plain": lambda model: torch.optim.SGD(model.parameters()).step(),
    "fused": lambda model: torch.optim.SGD(model.parameters(), fused=True).step(),
    "through .data": lambda model: model.lm_head.weight.data.mul_(2),
}


@pytest.mark.parametrize("update", UPDATES)
def test_logits_that_can_no_longer_be_right_raise(update):
    model = relight.enable(causal_model(), chunk_loss=True)
    result = model(**tokens())
    with pytest.raises(RuntimeError, match="never see the loss's gradient"):
        result.logits.retain_grad()
    result.loss.backward()
    UPDATES[update](model)
    for use in (lambda logits: logits.argmax(-1), torch.Tensor.max):
        with pytest.raises(relight.ReplayError, match="before the optimizer steps"):
            use(result.logits)
