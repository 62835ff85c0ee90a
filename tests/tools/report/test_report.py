import json
import re
import time
from collections import OrderedDict

import pytest
import torch
from support import (
    Block,
    causal_model,
    flops,
    language_step,
    one_step,
    peak,
    stack,
    tokens,
    with_lora,
)
from torch import nn

import relight
from relight.model.forward import manager_of
from relight.sizes import format_size, parse_size
from relight.tools.report.rows import fold_names


def test_the_figures_are_those_of_the_step():
    model = causal_model(hidden_size=64, intermediate_size=224, head_dim=16, num_hidden_layers=8)
    batch = tokens(1, 128)

    def step():
        model(**batch).loss.backward()

    plain = flops(step)
    relight.enable(model, "2MiB", chunk_loss=True)
    step()
    extra, used = flops(step) / plain - 1, peak(step)
    facts = json.loads(json.dumps(relight.report(model).to_dict()))
    assert facts["budget_bytes"] == 2 * 2**20
    assert facts["estimated_peak_bytes"] == pytest.approx(used, rel=0.1)
    assert (
        facts["worst_peak_bytes"] >= facts["measured_peak_bytes"] == pytest.approx(used, rel=0.05)
    )
    assert facts["extra_compute"] == pytest.approx(extra, abs=0.02)
    assert sum(len(row["blocks"]) for row in facts["rows"]) == 8 > len(facts["rows"])
    assert "mlp.up_proj" in [item["module"] for item in facts["rows"][0]["replayed"]]
    relight.enable(model, "min", chunk_loss=True)
    assert facts["floor_bytes"] == pytest.approx(peak(step), rel=0.1)


def test_no_line_is_endless_and_no_peak_is_above_the_worst():
    model = nn.Sequential(OrderedDict({f"stage{n}of_many": Block() for n in range(40)}))
    relight.enable(model, "min", tile=True)
    for rows in (512, 512, 512, 512, 560):
        model(torch.randn(rows, 16)).sum().backward()
        facts, summary = relight.report(model).to_dict(), relight.report(model).summary()
        assert facts["peak_bytes"] <= facts["worst_peak_bytes"]
        assert max(map(len, summary.splitlines())) <= 160 < len(summary) and "Tiled" in summary


def test_the_opening_lines_the_dict_and_the_picture_agree_with_real_runs(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 224, "head_dim": 16, "vocab_size": 1000}
    model, batch = with_lora(causal_model(num_hidden_layers=8, **sizes)), tokens(1, 128)

    def step():
        model(**batch).loss.backward()

    step()
    plain, plain_flops = peak(step), flops(step)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock, stock_extra = peak(step), flops(step) / plain_flops - 1
    relight.enable(model, "3MiB", chunk_loss=True)
    used = [peak(step) for _ in range(3)][-1]
    report = relight.report(model)
    facts, opening = report.to_dict(), report.summary()
    assert facts["peak_bytes"] == pytest.approx(used, rel=0.03 if "(measured)" in opening else 0.05)
    assert facts["plain_peak_bytes"] == pytest.approx(plain, rel=0.1)
    assert facts["stock_peak_bytes"] == pytest.approx(stock, rel=0.1)
    assert facts["stock_extra_compute"] == pytest.approx(stock_extra, abs=0.08)
    assert len(opening.splitlines()) == 7 and str(report).startswith(opening)
    report.plot(tmp_path / "step.svg")
    for key in ("peak_bytes", "floor_bytes", "stock_peak_bytes", "plain_peak_bytes"):
        assert (size := format_size(facts[key])) in opening
        assert size in (tmp_path / "step.svg").read_text()


def test_the_advice_is_the_setting_that_helps_most():
    def advice(*budget, **options):
        model = relight.enable(causal_model(vocab_size=4000), *budget, **options)
        for _ in range(3):
            model(**tokens(2, 64)).loss.backward()
        return relight.report(model).summary().splitlines()[-1]

    assert "chunk_loss=True" in advice("min")
    assert "try a budget of" in advice("min", chunk_loss=True)
    assert "larger or longer batch" in advice("1GiB")
    assert "larger or longer batch" in advice()


def test_a_pin_names_its_module_and_reason():
    model = relight.enable(causal_model("mixtral", num_local_experts=4), "min")
    language_step(model)
    pins = relight.report(model).to_dict()["rows"][0]["pinned"]
    assert ("mlp.gate", "topk", "a discrete choice must not flip") in [
        (pin["module"], pin["call"], pin["reason"]) for pin in pins
    ]


def test_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    names = ["[red]a[/b]", "<script>", r"$\frac$", ":smile:", "\x1b[2J"]
    model = relight.enable(nn.Sequential(OrderedDict((name, Block()) for name in names)), "min")
    one_step(model)
    report = relight.report(model)
    assert all(name in str(report) for name in names[:4]) and "\x1b" not in str(report)
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    report.plot(tmp_path / "frontier.png")
    assert (tmp_path / "frontier.png").read_bytes().startswith(b"\x89PNG")


def test_names_fold():
    assert fold_names(["a.0", "a.1", "a.2", "a.7", "b", "c.3"]) == "a.0-2, 7; b; c.3"


def test_there_is_nothing_to_report_before_a_step():
    with pytest.raises(ValueError, match="not enabled"):
        relight.report(stack())
    with pytest.raises(ValueError, match="no step"):
        relight.report(relight.enable(stack()))


def test_two_models_that_make_the_same_calls_keep_their_own_names():
    def named(*names):
        def block():
            layers = nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)
            return nn.Sequential(OrderedDict(zip(names, layers, strict=True)))

        one_step(model := relight.enable(nn.Sequential(block(), block()), "min"))
        return model

    for model, first in ((named(*"abc"), "a"), (named(*"xyz"), "x")):
        assert relight.report(model).to_dict()["rows"][0]["replayed"][0]["module"] == first


def tied(budget):
    """Its peak comes last, when the head's gradient meets the embedding's."""
    model, batch = causal_model(vocab_size=20_000, tie_word_embeddings=True), tokens(1, 16)
    relight.enable(model, budget) if budget else model.gradient_checkpointing_enable()
    for _ in range(4):
        model.zero_grad()
        used = peak(lambda: model(**batch).loss.backward())
    return model, used - sum(each.nbytes for each in model.parameters())


def test_a_peak_that_recomputing_cannot_lower_is_named_and_used():
    (model, used), (_, stock) = tied("min"), tied(None)
    facts = (report := relight.report(model)).to_dict()
    assert used <= 1.02 * stock and facts["extra_compute"] < facts["stock_extra_compute"]
    for key, real in (("peak_bytes", used), ("floor_bytes", used), ("stock_peak_bytes", stock)):
        assert facts[key] == pytest.approx(real, rel=0.05)
    assert "Recomputing cannot lower the peak" in report.summary()


@pytest.mark.filterwarnings("ignore:.*below this batch's floor")
@pytest.mark.parametrize("budget", [100_000, 400_000, 700_000])
def test_a_step_is_over_budget_only_if_the_worst_is(budget):
    model = relight.enable(causal_model(), budget)
    for length in (64, 64, 64, 60, 56, 64):
        model(**tokens(2, length)).loss.backward()
    facts = relight.report(model).to_dict()
    assert bool(facts["steps_over_budget"]) is (facts["worst_peak_bytes"] > budget)


def test_advice_does_what_it_says():
    def after(*budget, **options):
        relight.enable(model, *budget, **options)
        for _ in range(3):
            model(**tokens(2, 64)).loss.backward()
        report = relight.report(model)
        return report.to_dict(), report.summary().splitlines()[-1]

    model = causal_model(vocab_size=4000)
    whole, advice = after("min")
    freed = parse_size(re.search(r"free about (.*)\.", advice)[1])
    chunked, advice = after("min", chunk_loss=True)
    assert whole["peak_bytes"] - chunked["peak_bytes"] == pytest.approx(freed, rel=0.2)
    for _ in range(2):
        budget, percent = re.search(r"a budget of (\w+).* about (\d+)%", advice).groups()
        assert parse_size(budget) > 1.1 * chunked["peak_bytes"]
        chunked, advice = after(budget, chunk_loss=True)
        assert chunked["extra_compute"] <= int(percent) / 100 + 0.03


def test_the_time_is_measured_and_fast_is_offered_only_where_it_is_off():
    model = relight.enable(stack(), "min")
    for _ in range(3):
        start = time.perf_counter()
        one_step(model)
        seconds, facts = time.perf_counter() - start, relight.report(model).to_dict()
    assert 0 < facts["seconds"] < seconds and facts["offloaded_bytes"] == 0
    assert (
        facts["fast_seconds"] < facts["seconds"] and "fast=True" in relight.report(model).summary()
    )
    manager_of(model).compiler.user_backend = "inductor"
    assert "fast=True" not in relight.report(model).summary()


def test_a_pass_without_gradients_counts_and_the_advice_for_it_works():
    model, budget = causal_model(vocab_size=4096), 4 * 2**20

    def step():
        with torch.no_grad():
            model(input_ids=tokens(4, 128)["input_ids"])
        model(**tokens(1, 16)).loss.backward()

    step()
    relight.enable(model, budget)
    with pytest.warns(relight.RelightWarning, match="without gradients takes .* chunk_loss=True"):
        real = max(peak(step) for _ in range(4))
    facts = relight.report(model).to_dict()
    assert facts["steps_over_budget"] == 4
    assert facts["peak_bytes"] == facts["worst_peak_bytes"] == pytest.approx(real, rel=0.05)
    relight.enable(model, budget, chunk_loss=True)
    assert max(peak(step) for _ in range(3)) <= budget
