import sys
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from support import (
    ROOT,
    assert_same_as_plain,
    causal_model,
    held_bytes,
    language_step,
    python,
    share_held,
    tokens,
    with_lora,
)

import relight
from relight.trace.writer import Writer

BUDGETS = "min", 400_000, 2**30


def language_loss(model):
    return model(**tokens()).loss


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_dropout": 0.1}),
        ("gpt2", {}),
        ("gemma2", {}),
        ("mixtral", {"num_local_experts": 4, "router_jitter_noise": 0.1}),
        ("mixtral", {"num_local_experts": 4, "experts_implementation": "eager"}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_language_models(kind, changes):
    assert_same_as_plain(lambda: causal_model(kind, **changes), language_step, BUDGETS)
    assert share_held(lambda: causal_model(kind, **changes), language_loss) < 0.3


def test_a_recurrent_block_of_thousands_of_calls():
    def step(model):
        model(**tokens(1, 700)).loss.backward()

    make = lambda: causal_model("mamba", state_size=2, num_hidden_layers=2)  # noqa: E731
    assert_same_as_plain(make, step, ["min", 6 * 2**20], steps=1)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_calls_of_common_blocks_all_follow_their_trace(kind, autocast, monkeypatch):
    model, batch = relight.enable(causal_model(kind), "min"), tokens()
    batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < 9).expand(2, -1)

    def step():
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**batch).loss
        loss.backward()

    step()
    step()  # both are audited
    written, append = [], Writer.append

    def noting(writer, op, *rest):
        written.append(op.name)
        return append(writer, op, *rest)

    monkeypatch.setattr(Writer, "append", noting)
    step()
    assert written == []


def test_an_encoder_and_a_decoder():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 3, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=96, use_cache=False, **sizes)
    assert_same_as_plain(
        lambda: transformers.T5ForConditionalGeneration(config), language_step, BUDGETS
    )


def test_timm_resnet_and_vit():
    result = python(
        ROOT / "tests/programs/vision.py", env={"PYTHONPATH": Path(sys.prefix) / "vision"}
    )
    assert result.returncode == 0, result.stderr


def unet():
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DModel(
        16, block_out_channels=(8, 16), norm_num_groups=4, dropout=0.1, **blocks
    )


def transformer():
    return diffusers.DiTTransformer2DModel(2, 8, in_channels=3, num_layers=4, sample_size=16)


@pytest.mark.parametrize("make", [unet, transformer])
def test_diffusers(make):
    def loss(model):
        labels = {} if make is unet else {"class_labels": torch.tensor([1, 2])}
        return (
            model(torch.randn(2, 3, 16, 16), torch.tensor([3, 7]), **labels).sample.square().mean()
        )

    assert_same_as_plain(make, lambda model: loss(model).backward(), BUDGETS)
    assert share_held(make, loss) < 0.5


def test_adapters_may_be_switched_before_backward():
    def step(model):
        embedded = torch.randn(2, 24, 32, requires_grad=True)
        loss = model(inputs_embeds=embedded, labels=tokens()["labels"]).loss
        with model.disable_adapter():
            loss.backward()
        return embedded.grad

    assert_same_as_plain(lambda: with_lora(causal_model()), step, BUDGETS)


@pytest.mark.parametrize(
    "adapter",
    [
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        peft.LoraConfig(
            task_type="CAUSAL_LM", alora_invocation_tokens=[5], init_lora_weights=False
        ),
    ],
    ids=["prefix tuning", "aLoRA"],
)
def test_adapters_that_refuse_stock_checkpointing(adapter):
    def gradients(checkpointed):
        torch.manual_seed(0)
        model = causal_model()
        if checkpointed:
            relight.enable(model, "min").gradient_checkpointing_enable()
        model, batch = peft.get_peft_model(model, adapter), tokens()
        batch["input_ids"][:, 4] = 5
        (model(**batch).loss + model(**batch).loss).backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_the_switch_of_transformers_works_relight_and_leaks_nothing():
    model = causal_model()
    plain = held_bytes(lambda: language_loss(model))
    model.gradient_checkpointing_enable()
    relight.enable(model, "min")
    hooks, calls = len(model.get_input_embeddings()._forward_hooks), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(None))
    loss = language_loss(model)
    for _ in range(3):
        model.gradient_checkpointing_disable()
        assert not model.is_gradient_checkpointing
        model.gradient_checkpointing_enable({"use_reentrant": True})
        assert model.is_gradient_checkpointing
    loss.backward()
    assert (len(calls), len(model.get_input_embeddings()._forward_hooks)) == (1, hooks)
    assert held_bytes(lambda: language_loss(model)) < plain / 3
    model.gradient_checkpointing_disable()
    assert held_bytes(lambda: language_loss(model)) == plain


def test_only_a_cache_that_nobody_asked_for_is_turned_off():
    model, ids = causal_model(use_cache=True), tokens()["input_ids"]
    want = model.generate(ids, max_new_tokens=4, do_sample=False)
    relight.enable(model, "min", chunk_loss=True)
    assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), want)
    assert model(ids).past_key_values is None
    assert model(ids, use_cache=True).past_key_values.get_seq_length() == 24
    with torch.no_grad():
        assert model(ids).past_key_values is not None


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantised_models_in_any_order_of_preparation(bits, tmp_path):
    causal_model(hidden_size=64, head_dim=16, intermediate_size=128).save_pretrained(tmp_path)
    steps = {
        "enable": lambda model: relight.enable(model, "min"),
        "prepare": peft.prepare_model_for_kbit_training,
        "freeze": lambda model: peft.prepare_model_for_kbit_training(model, False),
        "adapt": with_lora,
    }

    def train(order):
        torch.manual_seed(0)
        packing = transformers.BitsAndBytesConfig(**{f"load_in_{bits}": True})
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=packing, device_map="cpu"
        )
        for step in order.split():
            model = steps[step](model)
        held = [held_bytes(lambda: language_loss(model.train())) for _ in range(3)][-1]
        return [p.grad for p in model.parameters() if p.requires_grad], held

    want, plain = train("freeze adapt")
    for order in ("enable prepare adapt", "prepare enable adapt", "prepare adapt enable"):
        got, held = train(order)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert held < plain / 5
