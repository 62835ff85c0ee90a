"""Each finding with its real fault planted, and a twin that is silent without it."""

import random
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
from support import WIDE, causal_model, loss_of, one_step, snapshot, stack, tokens, with_lora
from torch import nn
from torch.utils.checkpoint import checkpoint

import relight


def language_loss(model):
    return model(**tokens()).loss


def stock(model, reentrant=False):
    for block in model:
        block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)
    return model


def only_finding(model, loss_fn, code, severity):
    result = relight.check(model, loss_fn)
    assert [(each.code, each.severity) for each in result.findings] == [(code, severity)]
    assert result.ok == (severity == "warning")
    assert code in str(result) and result.findings[0].fix
    return result.findings[0]


def assert_silent(model, loss_fn):
    result = relight.check(model, loss_fn)
    assert result.ok and result.findings == []


@pytest.mark.parametrize("setup", ["none", "stock", "min", "1GiB"])
def test_a_fresh_lora_is_sound(setup):
    model = with_lora(causal_model(), init_lora_weights=True)
    if setup == "stock":
        model.gradient_checkpointing_enable()
    elif setup != "none":
        relight.enable(model, setup, chunk_loss=True)
    assert_silent(model, language_loss)


def test_nothing_trainable():
    prepare = peft.prepare_model_for_kbit_training
    finding = only_finding(
        prepare(with_lora(causal_model())), language_loss, "nothing-trainable", "error"
    )
    assert "before get_peft_model" in finding.fix
    assert_silent(with_lora(prepare(causal_model())), language_loss)


def test_no_gradient_from_reentrant_checkpointing():
    def loss(model):
        return model(torch.randn(64, 16)).sum()

    assert "reentrant" in only_finding(stock(stack(), True), loss, "no-gradient", "error").cause
    assert_silent(stock(stack()), loss)


def test_no_gradient_for_a_part_that_is_cut_off():
    model = relight.enable(stack(), "min")
    with model[1].up.register_forward_hook(lambda module, args, result: result.detach()):
        assert only_finding(model, loss_of, "no-gradient", "error").place == "1.norm.weight"
    assert_silent(model, loss_of)


def test_gradients_differ():
    def make():
        model = stack()
        model[3].middle = lambda h: h * random.uniform(1, 2)
        return model

    assert only_finding(stock(make()), loss_of, "gradients-differ", "error").place == "3"
    assert_silent(relight.enable(make(), "min"), loss_of)


@pytest.mark.parametrize("setup", ["stock", "min"])
def test_packed_rows_blame_the_cache_and_not_checkpointing(setup):
    def loss(model):
        return model(**tokens(1), position_ids=torch.arange(24)[None] % 8).loss

    model = causal_model(use_cache=True)
    model.gradient_checkpointing_enable() if setup == "stock" else relight.enable(model, setup)
    assert "packed" in only_finding(model, loss, "cache-differs", "warning").cause
    assert model.config.use_cache
    assert_silent(model, language_loss)
    model.config.use_cache = False
    assert_silent(model, loss)


def test_a_cache_setting_that_a_config_passes_on_is_put_back():
    model, inner = causal_model(), SimpleNamespace(use_cache=True)
    passed_on = property(lambda _: inner.use_cache, lambda _, x: setattr(inner, "use_cache", x))
    model.config.__class__ = type("Outer", (type(model.config),), {"use_cache": passed_on})
    del vars(model.config)["use_cache"]

    def loss(model):
        return model(**tokens(1), position_ids=torch.arange(24)[None] % 8).loss

    only_finding(relight.enable(model, "min"), loss, "cache-differs", "warning")
    assert inner.use_cache


def test_overflow():
    model = causal_model()
    model.model.layers[2].mlp.down_proj.weight.data *= 3e6
    model.model.layers[2].mlp.up_proj.weight.data *= 100

    def loss(dtype, model):
        with torch.autocast("cpu", dtype):
            return language_loss(model)

    finding = only_finding(model, partial(loss, torch.float16), "overflow", "error")
    assert finding.place == "model.layers.2.mlp.down_proj" and "bf16" in finding.fix
    assert_silent(model, partial(loss, torch.bfloat16))


def test_buffers_that_move_twice():
    norm = nn.BatchNorm1d(WIDE)
    finding = only_finding(stock(stack(norm)), loss_of, "state-differs", "warning")
    assert finding.place == "0.middle.running_mean"
    assert_silent(relight.enable(stack(norm), "min"), loss_of)


def test_hooks_that_fire_twice():
    faulty, sound = stock(stack()), relight.enable(stack(), "min")
    for model in (faulty, sound):
        model[2].up.register_forward_hook(lambda *_: None)
    assert only_finding(faulty, loss_of, "state-differs", "warning").place == "2.up"
    assert_silent(sound, loss_of)


def test_no_saving_in_eval_mode():
    model = causal_model()
    model.gradient_checkpointing_enable()
    assert "eval mode" in only_finding(model.eval(), language_loss, "no-saving", "warning").cause
    assert_silent(model.train(), language_loss)


def test_no_saving_where_the_logits_dominate():
    model = relight.enable(causal_model(vocab_size=8000), "min")
    assert "chunk_loss" in only_finding(model, language_loss, "no-saving", "warning").fix
    assert_silent(relight.enable(model, "min", chunk_loss=True), language_loss)


def test_everything_is_left_as_it_was():
    class Restless(nn.BatchNorm1d):
        def forward(self, h):
            self.weight.data.mul_(0.9)
            return nn.functional.dropout(super().forward(h))

    model = relight.enable(stack(Restless(WIDE)), "min")
    one_step(model)
    model[0].up.weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("a step ran"))
    before, python_state = snapshot(model), random.getstate()
    assert relight.check(model, lambda model: loss_of(model) * random.random()).ok
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)
    assert random.getstate() == python_state


def test_a_plain_run_that_does_not_fit():
    runs = []

    def loss(model):
        runs.append(None)
        return loss_of(model) + torch.empty(2**50 * (len(runs) - 1)).sum()

    result = relight.check(relight.enable(stack(), "min"), loss)
    assert not result.ok and "shorter batch" in str(result)


def test_a_loss_function_that_returns_no_loss():
    with pytest.raises(TypeError, match=r"\.loss"):
        relight.check(causal_model(), lambda model: model(**tokens()))
