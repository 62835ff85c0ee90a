"""tile=True on real models: the numbers, the memory, and when it is used at all."""

import re
from functools import partial

import pytest
import torch
import transformers
from support import causal_model, flops, peak, quantised, tokens, with_lora
from torch import nn

import relight
from relight.rows.tiles import dropout

LONG = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3}


def build(kind="llama", lora=False, length=384):
    torch.manual_seed(0)
    if kind == "vit":
        config = transformers.ViTConfig(num_attention_heads=2, image_size=64, patch_size=4, **LONG)
        model = transformers.ViTForImageClassification(config).train()
        batch = {"pixel_values": torch.randn(3, 3, 64, 64), "labels": torch.tensor([0, 1, 1])}
    else:
        sizes = LONG | ({"attn_pdrop": 0.0} if kind == "gpt2" else {})
        model, batch = causal_model(kind, **sizes), tokens(2, length)
    return with_lora(model, lora_dropout=0.0) if lora else model, batch


def enable(model, budget, **options):
    has_head = model.get_output_embeddings() is not None
    return relight.enable(model, budget, **{"chunk_loss": has_head, "tile": True} | options)


def step(model, batch, autocast=False):
    torch.manual_seed(1)
    model.zero_grad(set_to_none=False)
    with torch.autocast("cpu", enabled=autocast):
        loss = model(**batch).loss
    loss.backward()


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def tiled(model):
    return relight.report(model).to_dict()["tiled"]


def floors(kind="llama", lora=False):
    """Without tiles, and with them."""
    model, batch = build(kind, lora)
    step(model, batch)
    return [peak(partial(step, enable(model, "min", tile=on), batch)) for on in (False, True)]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "vit", "mixtral"])
def test_tiles_give_the_same_gradients_in_less_memory(kind, lora):
    model, batch = build(kind, lora)
    step(model, batch)
    want = [p.grad.clone() for p in model.parameters() if p.requires_grad]
    scale = gradients(model).norm()
    whole = peak(partial(step, enable(model, "min", tile=False), batch))
    assert peak(partial(step, enable(model, "min"), batch)) < 0.7 * whole
    assert len(tiled(model)) == 3
    got = [p.grad for p in model.parameters() if p.requires_grad]
    for mine, plain in zip(got, want, strict=True):
        # A key's bias has no gradient but rounding.
        assert (mine - plain).norm() <= 1e-5 * max(plain.norm(), 1e-4 * scale)


def test_under_autocast_tiles_round_no_worse_than_plain_training():
    model, batch = build()
    step(model, batch)
    exact = gradients(model)
    step(model, batch, autocast=True)
    plain = (gradients(model) - exact).norm()
    step(enable(model, "min"), batch, autocast=True)
    assert tiled(model)
    assert (gradients(model) - exact).norm() < 1.2 * plain


@pytest.mark.parametrize("autocast", [False, True])
def test_a_batch_that_fits_is_not_tiled_even_on_the_first_step(autocast):
    model, batch = build(lora=True)
    step(model, batch, autocast)
    want = gradients(model)
    floor = peak(partial(step, enable(model, "min", tile=False, chunk_loss=False), batch, autocast))
    for budget in (int(1.3 * floor), 2**30, "auto"):
        enable(relight.disable(model), budget, chunk_loss=False)
        for _ in range(3):
            step(model, batch, autocast)
            assert not tiled(model)
            assert torch.equal(gradients(model), want)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_each_batch_is_tiled_or_not_by_its_own_length(kind):
    budget = sum(floors(kind)) // 2
    model, _ = build(kind)
    step(model, tokens(2, 8))
    enable(model, budget)
    for length in (384, 384, 96, 384, 120, 96, 377):
        assert peak(partial(step, model, tokens(2, length))) <= budget
        assert bool(tiled(model)) == (length > 300)


def test_more_memory_buys_back_compute():
    (whole, least), (model, batch) = floors(lora=True), build(lora=True)
    plain, counts = flops(partial(step, model, batch)), []
    for budget in ("min", (least + 2 * whole) // 3):
        enable(model, budget)
        counts.append([flops(partial(step, model, batch)) for _ in range(3)][-1])
        assert tiled(model)
    assert plain < counts[1] < 0.9 * counts[0]


def test_the_report_says_what_was_tiled_and_what_that_cost():
    model, batch = build(lora=True)
    plain = flops(partial(step, model, batch))
    whole = relight.report(_stepped(enable(model, "min", tile=False), batch)).to_dict()
    extra = flops(partial(step, enable(model, "min"), batch)) / plain - 1
    report = relight.report(model)
    assert re.search(r"Tiled: .*layers\.\d.*mlp in \d+ tiles", report.summary())
    assert "= tiles(" in report.tape(next(iter(tiled(model))))
    facts = report.to_dict()
    assert facts["extra_compute"] == pytest.approx(extra, rel=0.15)
    for peer in ("stock_peak_bytes", "plain_peak_bytes"):
        assert facts[peer] == pytest.approx(whole[peer], rel=0.2)


def test_the_reports_peak_counts_the_results_of_replayed_tiles():
    model, batch = build(lora=True)
    step(model, batch)
    measured = peak(partial(step, enable(model, "min"), batch))
    assert relight.report(model).to_dict()["peak_bytes"] == pytest.approx(measured, rel=0.02)


def _stepped(model, batch):
    step(model, batch)
    return model


def test_a_budget_below_the_floor_is_offered_tiles_if_they_would_help():
    (whole, least), (model, batch) = floors(), build()
    with pytest.warns(relight.RelightWarning, match="try tile=True"):
        step(enable(model, whole // 2, tile=False), batch)
    assert least < whole // 2
    convolutions = nn.Sequential(*[nn.Sequential(nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1))] * 3)
    relight.enable(convolutions, "1KiB", blocks=[convolutions[0]])
    with pytest.warns(relight.RelightWarning, match="Try a smaller or shorter batch"):
        convolutions(torch.ones(8, 512)).sum().backward()


def test_a_larger_budget_takes_larger_tiles():
    (whole, _), (model, batch) = floors(lora=True), build(lora=True)
    counts = []
    for budget in ("min", int(0.95 * whole)):
        enable(model, budget)
        assert max(peak(partial(step, model, batch)) for _ in range(3)) < 0.95 * whole
        counts.append(max(each["tiles"] for found in tiled(model).values() for each in found))
    assert counts[1] < counts[0]


@pytest.mark.parametrize("draws_alike", [True, False])
def test_the_adapters_dropout_draws_the_same_and_makes_no_tensor_whole(draws_alike, monkeypatch):
    if not draws_alike:
        monkeypatch.setattr(dropout, "_draws_alike_in_pieces", lambda *_: False)
    torch.manual_seed(0)
    model, batch = with_lora(causal_model(**LONG | {"num_hidden_layers": 2})), tokens(4, 384)
    step(model, batch)
    want, state = gradients(model), torch.get_rng_state()
    with_dropout = peak(partial(step, enable(model, "min"), batch))
    assert (gradients(model) - want).norm() < 1e-5 * want.norm()
    assert torch.equal(torch.get_rng_state(), state)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    without = peak(partial(step, enable(relight.disable(model), "min"), batch))
    assert (with_dropout < 1.15 * without) is draws_alike


def test_tiles_go_through_4_bit_layers():
    torch.manual_seed(0)
    model, batch = with_lora(quantised(**LONG), lora_dropout=0.0), tokens(2, 384)
    step(model, batch)
    want = gradients(model)
    whole = peak(partial(step, enable(model, "min", tile=False), batch))
    assert peak(partial(step, enable(model, "min"), batch)) < 0.6 * whole
    assert (gradients(model) - want).norm() < 1e-5 * want.norm()
    first, *_, last = ([each["modules"] for each in found] for found in tiled(model).values())
    assert first == last  # though its input needs no gradient, so that it calls another kernel
    step(enable(relight.disable(model), 2**30, chunk_loss=False), batch)
    assert torch.equal(gradients(model), want)
