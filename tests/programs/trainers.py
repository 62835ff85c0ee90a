"""A script that knows nothing of relight. Each trainer runs with checkpointing off and on."""

import os
import sys
import warnings

import datasets
import measure
import peft
import tokenizers
import torch
import transformers
import trl
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

WORDS = ["<pad>", "<end>", *map(str, range(40))]
FOLDER = sys.argv[1]


def tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    )


def words(count):
    return "".join(f" {n}" for n in torch.randint(40, (count,)).tolist())


def build(kind, checkpointing, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4}
    config = LlamaConfig(
        vocab_size=len(WORDS), num_attention_heads=4, pad_token_id=0, eos_token_id=1, **sizes
    )
    config.num_labels, config.use_cache = 1, False
    model = (LlamaForSequenceClassification if kind == "reward" else LlamaForCausalLM)(config)
    task = "SEQ_CLS" if kind == "reward" else "CAUSAL_LM"
    adapter = peft.LoraConfig(task_type=task, r=4, lora_dropout=0.1, init_lora_weights=False)
    options = {"selective": True} if kind == "sft" else {"use_reentrant": True}
    settings = {
        "output_dir": f"{FOLDER}/{kind}",
        "max_steps": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": checkpointing,
        "gradient_checkpointing_kwargs": options if checkpointing else None,
        "use_cpu": True,
        "bf16": False,
        "ddp_backend": "gloo" if "RANK" in os.environ else None,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | changes
    if kind in ("trainer", "resumed"):
        ids = torch.randint(2, len(WORDS), (32, 48)).tolist()
        data = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids, "unused": ids})
        arguments = transformers.TrainingArguments(**settings)
        return transformers.Trainer(
            peft.get_peft_model(model, adapter), arguments, train_dataset=data
        )
    rows = [
        {"prompt": words(24), "chosen": words(20 + n), "rejected": words(18)} for n in range(32)
    ]
    common = {"processing_class": tokenizer(), "peft_config": adapter}
    if kind == "sft":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    if kind == "grpo":
        rows = [{"prompt": row["prompt"]} for row in rows]
        settings |= {"num_generations": 2, "max_completion_length": 8, "beta": 0.1}
        common["reward_funcs"] = lambda completions, **_: [float(len(each)) for each in completions]
    name = {"reward": "Reward"}.get(kind, kind.upper())
    arguments, data = getattr(trl, f"{name}Config")(**settings), datasets.Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(model, args=arguments, train_dataset=data, **common)


def train(trainer, **options):
    compute_loss, held = trainer.compute_loss, []

    def weighed(*args, **kwargs):
        losses = []
        held.append(measure.allocations(lambda: losses.append(compute_loss(*args, **kwargs)))[-1])
        return losses.pop()

    trainer.compute_loss = weighed
    trainer.train(**options)
    return torch.cat([p.flatten() for p in trainer.model.parameters() if p.requires_grad]), held[-1]


def compare(kind):
    want, plain_held = train(build(kind, False))
    resume = {}
    if kind == "resumed":
        train(build(kind, True, save_strategy="steps", save_steps=2))
        resume = {"resume_from_checkpoint": f"{FOLDER}/{kind}/checkpoint-2"}
    got, held = train(build(kind, True), **resume)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-6)
    assert held < plain_held / 2, (kind, held, plain_held)
    print(f"{kind} passed\n", end="", flush=True)


warnings.simplefilter("ignore")
datasets.disable_progress_bars()
if __name__ == "__main__":
    for kind in sys.argv[2:]:
        compare(kind)
