"""The models that people tune compile whole, hold a budget, and agree at every budget."""

import diffusers
import pytest
import torch
from agreement import assert_all_budgets_agree, assert_compiled
from support import causal_model, peak, quantised, tokens, with_lora

import relight

pytestmark = pytest.mark.filterwarnings("ignore:.*below this batch's floor")
LAYER = "base_model.model.model.layers.1"


def qlora():
    model = quantised(torch.bfloat16, hidden_size=64, head_dim=16, intermediate_size=128)
    return with_lora(model, target_modules=["q_proj", "down_proj"], lora_dropout=0.0).train()


def experts():
    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    options["output_router_logits"] = True
    model = causal_model("qwen3_moe", experts_implementation="grouped_mm", **options)
    return model.bfloat16()


def flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=4,
        num_single_layers=0,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )


def language_loss(model, length):
    with torch.autocast("cpu", torch.bfloat16):
        return model(**tokens(length=length), output_hidden_states=True).loss


def image_loss(model, length):
    sample = model(
        hidden_states=torch.randn(1, length, 8),
        encoder_hidden_states=torch.randn(1, 6, 8),
        pooled_projections=torch.randn(1, 8),
        timestep=torch.rand(1),
        img_ids=torch.rand(length, 3),
        txt_ids=torch.rand(6, 3),
    ).sample
    return sample.square().mean()


@pytest.mark.parametrize(
    ("make", "loss_of", "tolerance"),
    [(qlora, language_loss, 0.05), (experts, language_loss, 0.2), (flux, image_loss, 1e-4)],
)
def test_a_job_compiles_once_and_holds_its_budget(make, loss_of, tolerance, capsys):
    def step(model, length=None):
        (loss := loss_of(model, length or int(torch.randint(8, 40, ())))).backward()
        return loss

    assert_all_budgets_agree(make, step, ("min", 400_000, 2**30), tolerance)
    step(model := make())
    budget = int(0.6 * peak(lambda: step(model, 256)))
    relight.enable(model, budget, compile=True)
    for length in (256, 100, 256, 250, 256):
        assert peak(lambda n=length: step(model, n)) <= budget
    assert_compiled(model)
    if make is qlora:  # whose adapters are float32
        assert "f32[2,256,64]" not in (tape := relight.report(model).tape(LAYER))
        assert "bf16[2,256,64]" in tape
    assert capsys.readouterr().err.count("relight: compiling") == 1
