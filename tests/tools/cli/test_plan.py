import json
import shlex

import pytest
import torch
import transformers
from support import ROOT, causal_model, peak, python, tokens, with_lora

import relight
from relight.tools.cli import main
from relight.tools.cli.cards import find_card


def plan(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mixtral"])
def test_a_plan_is_close_to_the_real_model(kind, lora, tmp_path, capsys):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "head_dim": 32, "num_hidden_layers": 6}
    sizes = {"hidden_size": 128, "num_hidden_layers": 6} if kind == "gpt2" else sizes
    model = causal_model(kind, vocab_size=1500, **sizes)
    model.config.save_pretrained(tmp_path)
    answer = plan(capsys, tmp_path, "--tokens", 192, "--device", "CPU", *["--lora", 4] * lora)
    model, batch = with_lora(model, lora_dropout=0.0) if lora else model, tokens(1, 192)

    def step():
        model(**batch).loss.backward()

    step()
    assert answer["weights_bytes"] == sum(p.nbytes for p in model.parameters())
    assert answer["plain_peak_bytes"] == pytest.approx(peak(step), rel=0.1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert answer["stock"]["peak_bytes"] == pytest.approx(peak(step), rel=0.15)
    relight.enable(model, "min", chunk_loss=True)
    assert answer["floor_peak_bytes"] == pytest.approx([peak(step) for _ in "12"][-1], rel=0.05)


def test_a_plan_with_tiles_is_close_to_the_real_model(tmp_path, capsys):
    model = causal_model(hidden_size=64, intermediate_size=256, head_dim=16)
    model.config.save_pretrained(tmp_path)
    common = tmp_path, "--tokens", 1024, "--device", "cpu", "--memory", "30MiB"
    whole, tiled = plan(capsys, *common), plan(capsys, *common, "--tile")
    assert tiled["longest_sequence"] > 2 * whole["longest_sequence"]
    assert (tiled["stock"], tiled["plain_peak_bytes"]) == (
        whole["stock"],
        whole["plain_peak_bytes"],
    )
    assert "--tile" in tiled["command"]
    relight.enable(model, "min", chunk_loss=True, tile=True)
    floor = [peak(lambda: model(**tokens(1, 1024)).loss.backward()) for _ in "12"][-1]
    assert tiled["floor_peak_bytes"] == pytest.approx(floor, rel=0.1)


def test_the_longest_sequence_and_largest_batch_just_fit(tmp_path, capsys):
    causal_model(hidden_size=256, intermediate_size=896, head_dim=64).config.save_pretrained(
        tmp_path
    )
    common = tmp_path, "--lora", 8, "--quantize", "nf4", "--memory", "200 MB"
    answer = plan(capsys, *common, "--tokens", "1k", "--effective-batch", 24)
    longest, largest = answer["longest_sequence"], answer["largest_micro_batch"]
    assert plan(capsys, *common, "--tokens", longest)["fits"]
    assert not plan(capsys, *common, "--tokens", int(1.05 * longest))["fits"]
    assert not plan(capsys, *common, "--tokens", 1024, "--batch", largest + 1)["fits"]
    assert answer["micro_batch"] * answer["accumulation_steps"] == 24
    assert 1 < answer["micro_batch"] <= largest


def test_a_plan_prints_and_draws(tmp_path, capsys):
    causal_model().config.save_pretrained(tmp_path)
    main(["plan", str(tmp_path), "--memory", "1GiB", "--plot", str(tmp_path / "plan.svg")])
    assert "It fits in 1.0 GiB" in capsys.readouterr().out
    assert "current plan" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "config is broken"),
        ('{"model_type": "nonesuch"}', "config is broken or not supported"),
        ('{"model_type": "encodec"}', "cannot build a language model"),
        ('{"model_type": "llama", "num_hidden_layers": 10000000}', "at most 512"),
    ],
)
def test_a_bad_model_gets_one_line(config, message, tmp_path, capsys):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(SystemExit, match="2"):
        main(["plan", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("H100", "H100 80GB"),
        ("a100-40gb", "A100 40GB"),
        (" RTX 4090 ", "RTX 4090 24GB"),
        ("4090", "RTX 4090 24GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100 80GB"),
        ("Tesla T4", "T4 16GB"),
        ("a6000", "RTX A6000 48GB"),
        ("l40s", "L40S 48GB"),
        ("NVIDIA H200 NVL", "H200 NVL 141GB"),
        ("NVIDIA GH200 480GB", "GH200 480GB"),
        ("NVIDIA GeForce RTX 4080 SUPER", "RTX 4080 Super 16GB"),
    ],
)
def test_cards_are_found_as_people_type_them(typed, name):
    assert find_card(typed).name == name


@pytest.mark.parametrize(("typed", "fix"), [("H999", "--memory"), ("A100 64GB", "80 GB or 40 GB")])
def test_an_unknown_card_names_the_fix(typed, fix):
    with pytest.raises(ValueError, match=fix):
        find_card(typed)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes).save_pretrained(folder := tmp_path_factory.mktemp("8b"))
    return folder


def test_a_cluster_is_answered_per_gpu_and_ends_with_a_line_that_parses(llama_8b, capsys, tmp_path):
    asked = llama_8b, "--gpu", "H100", "--gpus", 8, "--tokens", "8k"
    ddp, fsdp = (plan(capsys, *asked, "--shard", each) for each in ("DDP", "fsdp"))
    assert fsdp["weights_bytes"] == ddp["weights_bytes"] // 8 and fsdp["fits"]
    assert fsdp["longest_sequence"] > 2 * fsdp["stock"]["longest_sequence"] > 0
    assert fsdp["extra_compute"] < fsdp["stock"]["extra_compute"]
    held = sum(fsdp[f"{x}_bytes"] for x in ("weights", "gradients", "optimizer", "context"))
    assert held + 1.2 * fsdp["budget_bytes"] <= fsdp["memory"]
    launcher, _, own = fsdp["command"].partition("-m relight ")
    assert launcher.startswith("accelerate launch --num_processes 8")
    (tmp_path / "train.py").touch()
    assert python("-m", "relight", *shlex.split(own), cwd=tmp_path).returncode == 0


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adafactor": transformers.Adafactor,
    "sgd": torch.optim.SGD,
}


@pytest.mark.parametrize("name", [*OPTIMIZERS, "adamw-8bit"])
def test_optimizer_state_is_that_of_the_real_optimizer(name, tmp_path, capsys):
    import bitsandbytes

    model = causal_model(hidden_size=256, intermediate_size=896, head_dim=64)
    model.config.save_pretrained(tmp_path)
    optimizer = OPTIMIZERS.get(name, bitsandbytes.optim.AdamW8bit)(model.parameters())
    model(**tokens()).loss.backward()
    optimizer.step()
    state = torch.utils._pytree.tree_leaves(list(optimizer.state.values()))
    held = sum(x.nbytes for x in {id(x): x for x in state if torch.is_tensor(x)}.values())
    answer = plan(capsys, tmp_path, "--device", "cpu", "--tokens", 16, "--optimizer", name)
    assert answer["optimizer_bytes"] == pytest.approx(held, rel=0.02)


def test_sharded_figures_are_those_of_two_real_ranks(tmp_path):
    result = python(ROOT / "tests/programs/planned.py", tmp_path, processes=2)
    assert result.returncode == 0, result.stderr[-3000:]


def test_experts_that_stay_unquantised_are_named(tmp_path, capsys):
    causal_model("mixtral").config.save_pretrained(tmp_path)
    note, *_ = plan(capsys, tmp_path, "--lora", 4, "--quantize", "--tokens", 16)["notes"]
    assert "experts stay unquantised" in note


def t5():
    config = transformers.T5Config(
        vocab_size=1500, d_model=128, d_kv=32, d_ff=512, num_heads=4, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config), tokens(1, 128)


def llava():
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 6}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_attention_heads=4, image_size=64, patch_size=8
        ),
        text_config=transformers.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=1500),
        image_token_index=2,
    )
    inputs = tokens(1, 128) | {"pixel_values": torch.randn(1, 3, 64, 64)}
    inputs["input_ids"][0, :64] = 2
    return transformers.LlavaForConditionalGeneration(config), inputs


SIZES = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4}


def bert():
    config = transformers.BertConfig(vocab_size=200, num_hidden_layers=6, **SIZES)
    inputs = tokens(1, 128) | {"labels": torch.zeros(1, dtype=torch.long)}
    return transformers.BertForSequenceClassification(config), inputs


def vit():
    config = transformers.ViTConfig(image_size=96, patch_size=8, num_hidden_layers=6, **SIZES)
    inputs = {"pixel_values": torch.randn(1, 3, 96, 96), "labels": torch.zeros(1, dtype=torch.long)}
    return transformers.ViTForImageClassification(config), inputs


@pytest.mark.parametrize("build", [t5, llava, bert, vit])
def test_other_kinds_of_models(build, tmp_path, capsys):
    model, inputs = build()
    model.train().config.save_pretrained(tmp_path)
    answer = plan(capsys, tmp_path, "--tokens", 128, "--device", "cpu")

    def step():
        model(**inputs, use_cache=False).loss.backward()

    step()
    assert answer["weights_bytes"] == sum(p.nbytes for p in model.parameters())
    assert answer["plain_peak_bytes"] == pytest.approx(peak(step), rel=0.1)
    relight.enable(model, "min", chunk_loss=build in (t5, llava))
    assert answer["floor_peak_bytes"] == pytest.approx(
        [peak(step) for _ in "12"][-1], rel=0.2 if build is vit else 0.15
    )


def test_quantised_weights_are_those_of_a_prepared_model(tmp_path, capsys):
    import peft

    causal_model(vocab_size=4000, hidden_size=128, intermediate_size=256).save_pretrained(tmp_path)
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=packing, dtype=torch.bfloat16, device_map="cpu"
    )
    model = with_lora(peft.prepare_model_for_kbit_training(model, False))
    answer = plan(capsys, tmp_path, "--lora", 4, "--quantize", "--tokens", 16)
    held = sum(each.nbytes for each in model.parameters())
    assert answer["weights_bytes"] == pytest.approx(held, rel=0.02)


def test_what_a_method_an_engine_and_a_card_add(llama_8b, capsys):
    def ask(*more):
        return plan(capsys, llama_8b, "--tokens", "4k", *more)

    usual, dpo = ask(), ask("--method", "DPO")
    assert dpo["weights_bytes"] == 2 * usual["weights_bytes"]
    assert dpo["plain_peak_bytes"] == ask("--batch", 2)["plain_peak_bytes"]
    assert "cache of 4.0 GiB" in ask("--method", "grpo", "--effective-batch", 8)["notes"][0]
    lora = ask("--lora", 8)
    assert lora["stock_in_trl"]["peak_bytes"] < 0.5 * lora["stock"]["peak_bytes"]
    sharded = "--gpus", 8, "--shard"
    assert (
        ask(*sharded, "fsdp", "--effective-batch", 64)["gradients_bytes"]
        == usual["gradients_bytes"]
    )
    assert ask(*sharded, "zero2", "--lora", 8)["engine_bytes"] > 2 * 10**9
    assert "square of the length" in ask("--gpu", "T4", "--dtype", "bf16")["notes"][0]


def test_on_a_t4_the_dtype_and_the_advice_fit_the_card(tmp_path, capsys):
    causal_model(hidden_size=512, intermediate_size=1536, head_dim=128).config.save_pretrained(
        tmp_path
    )
    asked = tmp_path, "--gpu", "T4", "--lora", 8, "--tokens", "64k"
    assert plan(capsys, *asked)["dtype"] == "float16"
    slow = plan(capsys, *asked, "--dtype", "bf16")
    assert slow["floor_peak_bytes"] <= 1.01 * slow["stock"]["peak_bytes"]
    main(["plan", *map(str, asked), "--dtype", "bf16"])
    advice = capsys.readouterr().out.splitlines()[-1]
    assert "--dtype float16" in advice and "--quantize" not in advice


def test_the_temporary_of_foreach_adamw_must_fit_too(tmp_path, capsys):
    causal_model(hidden_size=512, intermediate_size=2048, head_dim=128).config.save_pretrained(
        tmp_path
    )
    weights = plan(capsys, tmp_path, "--tokens", 8)["weights_bytes"]
    asked = tmp_path, "--tokens", 8, "--memory", int(4.5 * weights / 0.9), "--optimizer"
    assert not plan(capsys, *asked, "adamw")["fits"]
    assert plan(capsys, *asked, "adamw_torch_fused")["fits"]
