"""The models and batches that the benchmarks use."""

from typing import NamedTuple

import peft
import torch
import transformers
from measure import DEVICE

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Workload(NamedTuple):
    """A Llama shaped like Llama-3-8B with `hidden` columns, or a pretrained model by name."""

    hidden: int | str
    tokens: int = 512
    layers: int = 32
    lora_rank: int = 0
    is_mixed: bool = True  # bfloat16 autocast, and float32 for what is trained

    def autocast(self) -> torch.autocast:
        return torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.is_mixed)

    def model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        auto = transformers.AutoModelForCausalLM
        # On a GPU, full tuning is in bfloat16 too, so that AdamW's state fits a small card.
        is_half = self.is_mixed and (self.lora_rank or DEVICE.type == "cuda")
        dtype = torch.bfloat16 if is_half else torch.float32
        with DEVICE:
            if isinstance(self.hidden, str):
                model = auto.from_pretrained(self.hidden, dtype=dtype)
            else:
                model = auto.from_config(self._llama(self.hidden), dtype=dtype)
        model.config.use_cache = False
        if self.lora_rank:
            # With the usual zeros in B, half of all gradients would be zero whatever we did.
            adapter = peft.LoraConfig(
                r=self.lora_rank, target_modules="all-linear", init_lora_weights=False
            )
            model = peft.get_peft_model(model, adapter)
        return model.train()

    def batch(self, model: torch.nn.Module) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (1, self.tokens), generator=generator)
        return ids.to(DEVICE)

    def _llama(self, hidden: int) -> transformers.LlamaConfig:
        heads = min(32, max(4, hidden // 64))
        return transformers.LlamaConfig(
            vocab_size=128256 * hidden // 4096,
            hidden_size=hidden,
            intermediate_size=hidden * 7 // 2,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            num_hidden_layers=self.layers,
        )


WORKLOADS = {
    "lora": Workload(128, tokens=256, lora_rank=2),
    "full": Workload(128, tokens=256),
    "long": Workload(256, tokens=4096, layers=8, lora_rank=2),
    "host": Workload(16, tokens=96, layers=16, lora_rank=2),
    "smollm2": Workload(SMOLLM2, lora_rank=4),
    # These two fit a 24 GiB card even without checkpointing. The last needs an 80 GiB one.
    "gpu-lora": Workload(2048, tokens=4096, layers=16, lora_rank=16),
    "gpu-full": Workload(2048, tokens=4096, layers=16),
    "gpu-lora-8b": Workload(4096, tokens=4096, lora_rank=32),
}
