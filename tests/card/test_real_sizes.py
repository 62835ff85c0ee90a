"""Forecasts, reports and long sequences at real widths, on a simulated RTX 4090."""

import gc
import json
import os
import sys
import warnings

import peft
import pytest
import torch
import transformers
from measure import peak_bytes
from support import with_lora
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import quantised

import relight
from relight.tools.cli import main

simcard = sys.modules.get("simcard")
pytestmark = pytest.mark.skipif(
    simcard is None or "SIMCARD_MODE" in os.environ, reason="needs the card without numbers"
)
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def empty_card():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def llama(layers, hidden=4096, wide=14336, lora=True):
    sizes = {"hidden_size": hidden, "intermediate_size": wide, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes)
    with GPU:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return with_lora(model, lora_dropout=0.0).train() if lora else model.train()


def step(model, length):
    """Its seconds."""
    ids, start = torch.zeros(1, length, dtype=torch.long, device=GPU), simcard.clock()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    loss.item()
    return simcard.clock() - start


def steady_peak(model, length):
    return [peak_bytes(lambda: step(model, length), GPU) for _ in range(3)][-1]


@pytest.fixture
def plan(capsys, tmp_path):
    def ask(model, *arguments):
        model.config.save_pretrained(tmp_path)
        capsys.readouterr()
        assert main(["plan", str(tmp_path), "--gpu", "4090", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.mark.parametrize("lora", [False, True])
def test_a_plan_is_within_a_tenth(lora, plan):
    model = llama(6, 2048, 8192, lora)
    answer = plan(model, "--tokens", 8192, *["--lora", 4] * lora)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert answer["stock"]["peak_bytes"] == pytest.approx(steady_peak(model, 8192), rel=0.1)
    assert answer["stock"]["tokens_per_second"] == pytest.approx(8192 / step(model, 8192), rel=0.1)
    relight.enable(model, "min", chunk_loss=True)
    assert answer["floor_peak_bytes"] == pytest.approx(steady_peak(model, 8192), rel=0.1)
    relight.enable(model, answer["budget_bytes"], chunk_loss=True)
    seconds = [step(model, 8192) for _ in range(7)][-1]
    assert answer["tokens_per_second"] == pytest.approx(8192 / seconds, rel=0.15)


def test_a_plan_for_qlora_counts_the_unpacked_weight_beside_a_block_alone(plan):
    model = quantised(llama(3, lora=False))
    answer = plan(model, "--tokens", 1024, "--lora", 4, "--quantize", "4bit")
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = relight.enable(with_lora(model, lora_dropout=0.0).train(), "min", chunk_loss=True)
    assert answer["floor_peak_bytes"] == pytest.approx(steady_peak(model, 1024), rel=0.1)


def test_the_longest_sequence_of_a_plan_runs_with_the_host_memory_that_it_names(plan):
    model = llama(3)
    longest = plan(model, "--lora", 4, "--tile")["longest_sequence"]
    answer = plan(model, "--lora", 4, "--tile", "--tokens", longest)
    assert longest > 200_000
    relight.enable(model, "min", chunk_loss=True, tile=True)
    assert peak_bytes(lambda: step(model, longest), GPU) == pytest.approx(
        answer["floor_peak_bytes"], rel=0.1
    )
    assert relight.report(model).to_dict()["offloaded_bytes"] == pytest.approx(
        answer["host_bytes"], rel=0.1
    )


def test_the_report_times_a_step_and_foretells_stocks():
    model = llama(6)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock = [step(model, 4096) for _ in range(2)][-1]
    relight.enable(model, "9GiB")
    own = [step(model, 4096) for _ in range(7)][-1]
    facts = relight.report(model).to_dict()
    assert facts["seconds"] == pytest.approx(own, rel=0.03)
    assert facts["stock_seconds"] == pytest.approx(stock, rel=0.1)
    assert facts["bound_by"] == "device" and facts["fast_seconds"] < own < stock
    assert "went to the host" in relight.report(model).summary()


@pytest.mark.parametrize("budget", ["min", "auto"])
def test_the_report_foretells_stocks_time_where_the_host_is_the_limit(budget):
    model = llama(12, 1024, 4096, lora=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock = min(step(model, 256) for _ in range(6))
    relight.enable(model, budget)
    found = [(step(model, 256), relight.report(model).to_dict()) for _ in range(7)]
    _, facts = min(found[4:], key=lambda each: each[0])
    assert facts["bound_by"] == "host"
    assert facts["stock_seconds"] == pytest.approx(stock, rel=0.3)  # the host's time is noisy


def test_a_compiled_step_foretells_stocks_time_also_with_another_models_code():
    model = llama(4)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock = [step(model, 4096) for _ in range(2)][-1]
    for _ in range(2):
        model = relight.enable(llama(4), compile=True)
        [step(model, 4096) for _ in range(6)]
        assert relight.report(model).to_dict()["stock_seconds"] == pytest.approx(stock, rel=0.12)


def test_tiles_are_long_and_attention_travels():
    model, length = relight.enable(llama(4), "3GiB", chunk_loss=True, tile=True), 32_000
    assert steady_peak(model, length) <= 3 * 2**30
    facts = relight.report(model).to_dict()
    counts = [each["tiles"] for found in facts["tiled"].values() for each in found]
    assert 1 < max(counts) <= length // 1024
    replayed = {each["call"] for row in facts["rows"] for each in row["replayed"]}
    assert replayed and "scaled_dot_product_attention" not in replayed


@pytest.mark.parametrize(
    ("length", "taken"), [(6000, []), (24_000, ["chunk_loss"]), (170_000, ["tile", "chunk_loss"])]
)
def test_auto_takes_what_a_step_would_die_without(length, taken):
    model = relight.enable(llama(2, 2048, 8192))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in (length, 1000, length):
            step(model, each)
            facts = relight.report(model).to_dict()
            found = ["tile"] * bool(facts["tiled"]) + ["chunk_loss"] * bool(facts["loss_chunks"])
            assert found == (taken if each == length else [])
    said = [str(each.message) for each in caught if "cannot fit" in str(each.message)]
    assert len(said) == len(taken) and all(
        f"{x}=False" in y for x, y in zip(taken, said, strict=True)
    )
    for option in taken:  # so it would have died
        relight.enable(relight.disable(model), **{option: False})
        with pytest.raises(torch.OutOfMemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            step(model, length)


def test_an_evaluation_that_would_die_is_chunked():
    model, ids = relight.enable(llama(2, 2048, 8192)).eval(), torch.zeros(1, 48_000).long().to(GPU)
    with torch.no_grad(), pytest.warns(relight.RelightWarning, match="loss is chunked"):
        assert model(input_ids=ids, labels=ids).loss.shape == ()


@pytest.mark.parametrize("budget", ["auto", "17GiB"])
def test_a_backward_that_replay_has_hidden_from_the_gauge_gets_room(budget):
    """Unfused attention takes as much in backward as in replay, and twice its estimate."""
    model = relight.enable(llama(6, 1024, 2048), budget, chunk_loss=True)
    with sdpa_kernel(SDPBackend.MATH):
        peaks = [peak_bytes(lambda: step(model, 5600), GPU) for _ in range(5)]
    facts = relight.report(model).to_dict()
    assert max(peaks) <= facts["budget_bytes"] and not facts["steps_over_budget"]
    assert facts["peak_bytes"] == pytest.approx(peaks[-1], rel=0.03)


def test_written_out_attention_stays_in_its_budget():
    model = llama(6, 1024, 2048, lora=False)
    model.set_attn_implementation("eager")
    relight.enable(model, "16GiB", chunk_loss=True)
    assert max([peak_bytes(lambda: step(model, 4096), GPU) for _ in range(6)][1:]) <= 16 * 2**30


@pytest.mark.filterwarnings("ignore:relight. a step took")
def test_a_backward_finds_room_among_holes_that_are_too_small_for_it():
    model, holders = relight.enable(llama(5).get_base_model().model), []
    ids, segment = torch.zeros(1, 8192, dtype=torch.long, device=GPU), 2**28

    def leave_only_holes(_):
        torch.cuda.empty_cache()
        while torch.cuda.mem_get_info()[0] > segment:
            torch.empty(segment, dtype=torch.uint8, device=GPU)
            holders.extend(torch.empty(segment // 2, dtype=torch.uint8, device=GPU) for _ in "12")
        del holders[::2]  # an MLP's values take 224 MiB

    for _ in range(3):
        model(input_ids=ids).last_hidden_state.sum().backward()
    assert not relight.report(model).to_dict()["offloaded_bytes"]
    (hidden := model(input_ids=ids).last_hidden_state).register_hook(leave_only_holes)
    hidden.sum().backward()
    assert relight.report(model).to_dict()["offloaded_bytes"] > 2**30
