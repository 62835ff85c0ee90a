"""Other libraries' CUDA kernels and wrappers give the same numbers under relight."""

import pytest
import torch
from gpu_support import EXTREMES, GPU, PROGRAM, assert_same_on_gpu, language_loss, stack_loss
from support import causal_model, python, stack, with_lora

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*more than twice")]


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits):
    pytest.importorskip("bitsandbytes")
    transformers = pytest.importorskip("transformers")

    def make():
        model = causal_model(
            hidden_size=64, intermediate_size=192, head_dim=16, num_hidden_layers=2
        )
        packed = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=model.state_dict(),
            quantization_config=transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}),
            attn_implementation="eager",  # the fused kernels' backward does not repeat
            device_map={"": GPU},
        )
        return with_lora(packed).train()

    assert_same_on_gpu(make, language_loss, EXTREMES, device=None)


@pytest.mark.parametrize(
    "ranks", [1, pytest.param(2, marks=[pytest.mark.cuda(count=2), pytest.mark.card_lacks("NCCL")])]
)
def test_fsdp2(ranks):
    if not torch.distributed.is_nccl_available():
        pytest.skip("needs NCCL")
    loopback = {"NCCL_SOCKET_IFNAME": "lo"}
    result = python(PROGRAM, "fsdp2", processes=ranks, env=loopback, timeout=90)
    assert result.stdout.count("passed") == ranks, result.stderr[-6000:]


def test_flash_attention():
    flash = pytest.importorskip("flash_attn")

    def attend(h):
        heads = h.view(4, -1, 1, 64).bfloat16()
        return (
            flash.flash_attn_func(heads, heads, heads, 0.1, deterministic=True).view_as(h).float()
        )

    assert_same_on_gpu(lambda: stack(attend), stack_loss)


UNINTERPRETED = pytest.mark.card_lacks("an interpreter for Liger's RMSNorm and SwiGLU")


@pytest.mark.parametrize("kernels", ["rope", pytest.param("all", marks=UNINTERPRETED)])
def test_liger_kernels(kernels, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(llama, name, getattr(llama, name))  # Liger would replace them for good

    def make():
        model = causal_model(hidden_size=256, head_dim=64, num_hidden_layers=2)
        options = dict.fromkeys(["rms_norm", "swiglu"], kernels == "all")
        liger.apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False, **options)
        return model

    # Triton's interpreter takes milliseconds for each row.
    assert_same_on_gpu(make, lambda model: language_loss(model, 4), EXTREMES, tolerance=1e-5)
