"""The chunked loss and the budget under real trainers, whose losses are their own."""

import warnings

import measure
import pytest
import tokenizers
import torch
import transformers
from support import causal_model, language_step, with_lora

import relight
from relight.model.forward import manager_of

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")

WORDS = ["<pad>", "<end>", *map(str, range(2046))]
LENGTHS = [64, 58, 62, 64]  # a shorter batch is measured before the longest comes again


def words(count):
    return "".join(f" {n}" for n in torch.randint(len(WORDS) - 2, (count,)).tolist())


def tokenizer():
    known = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    core = tokenizers.Tokenizer(known)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    )


def build(kind, folder, own_loss=None, **changes):
    torch.manual_seed(0)
    model = causal_model(vocab_size=len(WORDS), num_labels=1, intermediate_size=256)
    if kind == "Reward":
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    model = with_lora(model, lora_dropout=0.0, task_type="SEQ_CLS" if kind == "Reward" else None)
    settings = {
        "output_dir": folder,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "per_device_train_batch_size": 1,
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | changes
    extra = {"compute_loss_func": own_loss} if own_loss else {}
    if kind == "Trainer":
        ids = [torch.randint(2, len(WORDS), (n,)).tolist() for n in LENGTHS]
        data = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})
        arguments = transformers.TrainingArguments(**settings)
        return transformers.Trainer(model, arguments, train_dataset=data, **extra)
    rows = [
        {"prompt": words(16), "completion": words(n - 17)}
        if kind == "SFT"
        else {"prompt": words(16), "chosen": words(n - 17), "rejected": words(30)}
        for n in LENGTHS
    ]
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        **extra,
    )


def train(trainer):
    """Each step's gradients and peak, and what relight said."""
    trained = [p for p in trainer.model.parameters() if p.requires_grad]
    training_step, gradients, peaks = trainer.training_step, [], []

    def measured(*args, **kwargs):
        losses = []
        for each in trained:
            each.grad = torch.zeros_like(each)
        peaks.append(
            max(measure.allocations(lambda: losses.append(training_step(*args, **kwargs))))
        )
        gradients.append(torch.cat([each.grad.flatten() for each in trained]))
        return losses[0]

    trainer.training_step = measured
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    said = [str(each.message) for each in caught if each.category is relight.RelightWarning]
    return torch.stack(gradients), max(peaks), said


def compare(share, *args, chunk_loss=True, **kwargs):
    """Trains in `share` of the plain peak. Gives the model, peak by budget, and warnings."""
    want, plain, _ = train(build(*args, **kwargs))
    trainer = build(*args, **kwargs)
    relight.enable(trainer.model, int(share * plain), chunk_loss=chunk_loss)
    got, peak, said = train(trainer)
    assert (got - want).norm() < 1e-5 * want.norm()
    return trainer.model, peak / (share * plain), said


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_tiles_of_a_fused_head_follow_the_budget(kind, tmp_path):
    _, used, said = compare(0.2, kind, tmp_path)
    assert 0.8 < used <= 1.01
    assert not said


def test_without_chunk_loss_the_budget_makes_room_for_those_tiles(tmp_path):
    _, used, said = compare(0.95, "SFT", tmp_path, chunk_loss=False)
    assert used <= 1.01
    assert not said


def test_tiles_that_set_the_floor_are_named(tmp_path):
    trainer = build("SFT", tmp_path, max_steps=1)
    relight.enable(trainer.model, 2**20)
    (said,) = train(trainer)[2]
    assert "try chunk_loss=True" in said


def test_a_reward_model_has_no_logits_to_chunk_and_stays_in_the_budget(tmp_path):
    with pytest.warns(relight.RelightWarning, match="finds no head"):
        _, used, said = compare(0.5, "Reward", tmp_path)
    assert 0.8 < used <= 1.01
    assert not said


def per_token(outputs, labels, num_items_in_batch=None):
    logits, target = outputs.logits[:, :-1], labels[:, 1:]
    picked = logits.log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])[..., 0]
    return -(picked * picked.detach().exp().sqrt() * (target >= 0)).sum()


@pytest.mark.parametrize(
    ("kind", "share", "changes"),
    [
        ("Trainer", 0.3, {"label_smoothing_factor": 0.1}),
        ("Trainer", 0.3, {"own_loss": per_token}),
        ("SFT", 0.3, {"label_smoothing_factor": 0.1}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_loss_that_the_trainer_takes_from_the_logits_is_chunked(kind, share, changes, tmp_path):
    model, used, said = compare(share, kind, tmp_path, **changes)
    assert used <= 1.01
    assert not said
    assert relight.report(model).to_dict()["loss_chunks"] >= 4


def test_a_loss_that_cannot_be_chunked_says_so_once_with_its_cost(tmp_path):
    def centred(outputs, labels, num_items_in_batch=None):
        logits = outputs.logits[0] - outputs.logits.mean((0, 1))
        return torch.nn.functional.cross_entropy(logits, labels[0])

    _, used, said = compare(0.7, "Trainer", tmp_path, own_loss=centred)
    assert used <= 1.01
    assert len(said) == 1
    assert "mean needs the whole logits, which take 2.0 MiB" in said[0]


def test_trls_offloading_becomes_relights(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    model = relight.enable(causal_model(), "min")
    offloading = trl.models.get_act_offloading_ctx_manager(model, False, False)
    with (
        pytest.warns(relight.RelightWarning, match="offload=True does nothing on a CPU"),
        offloading,
    ):
        language_step(model)
    assert manager_of(model).options.offload
