import pytest
import torch
from support import assert_same_as_plain, causal_model, language_step, peak, tokens, with_lora
from torch.nn.utils import prune

import relight
from relight.loss.lazy import LazyLogits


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
            assert result.logits.recipe.real is None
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
    ],
)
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
    assert model(**tokens()).logits.recipe.real is None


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


def test_a_computed_head_weight_is_not_chunked():
    def make():
        model = causal_model()
        prune.random_unstructured(model.lm_head, "weight", 0.5)
        return model

    with pytest.warns(relight.RelightWarning, match="not a plain linear layer"):
        assert_chunks_match(make, tolerance=0)


def test_the_full_logits_are_never_held():
    model, batch = with_lora(causal_model(vocab_size=20_000)), tokens(1, 256)
    relight.enable(model, "min", chunk_loss=True)
    assert peak(lambda: model(**batch).loss.backward()) < 256 * 20_000 * 4 / 10


def test_without_labels_or_gradients_the_logits_are_real():
    model, batch = relight.enable(causal_model(), chunk_loss=True), tokens()
    assert type(model(**batch).logits) is LazyLogits
    assert type(model(batch["input_ids"]).logits) is torch.Tensor
    with torch.no_grad():
        assert type(model(**batch).logits) is torch.Tensor


def test_logits_that_can_no_longer_be_right_raise():
    model = relight.enable(causal_model(), chunk_loss=True)
    result = model(**tokens())
    with pytest.raises(RuntimeError, match="never see the loss's gradient"):
        result.logits.retain_grad()
    result.loss.backward()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="before the optimizer steps"):
        result.logits.argmax(-1)
