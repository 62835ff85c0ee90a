"""The models that the benchmarks use, and the way onto a card."""

import os
import subprocess
import sys
from pathlib import Path

import torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIMULATOR = Path(__file__).resolve().parent.parent / "tests" / "card" / "run"
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**20,
}


def llama_8b(is_quantised, device="cuda"):
    """It has its real size and random weights, so nothing is downloaded."""
    import transformers

    config = transformers.LlamaConfig(use_cache=False, **LLAMA_8B)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return quantised(model) if is_quantised else model


def quantised(model):
    """Gives a copy on the card, with its linear layers in 4 bits."""
    import transformers

    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    given = {"config": model.config, "state_dict": model.state_dict(), "device_map": {"": 0}}
    return model.from_pretrained(None, quantization_config=packing, dtype=torch.bfloat16, **given)


def is_simulated():
    return not torch.cuda.is_available() or "SIMCARD_BUILT" in os.environ


def python_on_a_card(name, *arguments):
    """In a process of its own: on the GPU, or else on the simulated card of that name."""
    card = [] if torch.cuda.is_available() else [SIMULATOR, "--card", name]
    # The simulated card takes its torch from the first `python` on PATH.
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Trainer would use every GPU that it sees
    subprocess.run([*card, sys.executable, *map(str, arguments)], env=env, check=True)
