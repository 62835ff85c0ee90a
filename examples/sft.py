"""An ordinary TRL script, which knows nothing of relight: LoRA on Python's own help texts."""

import tempfile
from pydoc_data.topics import topics

import datasets
import peft
import torch
import trl

with tempfile.TemporaryDirectory() as folder:
    settings = trl.SFTConfig(
        folder,
        activation_checkpointing=True,
        max_steps=4,
        max_length=256,
        per_device_train_batch_size=1,
        logging_steps=2,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    )
    texts = [text for text in topics.values() if len(text) > 2000]
    trl.SFTTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        settings,
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
    ).train()
