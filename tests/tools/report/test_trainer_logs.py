import csv
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from support import VOCAB, causal_model, loss_of, stack, tokens

import relight


class Listener(transformers.TrainerCallback):
    """Gets the logs as TensorBoard's and Weights & Biases' callbacks do."""

    def __init__(self):
        self.logs = []

    def on_log(self, *_, logs=None, **__):
        self.logs.append(dict(logs))


def test_one_line_puts_the_figures_into_a_trainers_logs(tmp_path):
    model, budget = causal_model(vocab_size=VOCAB, num_hidden_layers=8), 2**20
    relight.enable(model, budget)
    settings = {"max_steps": 4, "logging_steps": 1, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **settings
    )
    data = datasets.Dataset.from_dict({k: v.tolist() for k, v in tokens(16, 48).items()})
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Listener])
    relight.log_to(trainer)
    relight.log_to(trainer)
    trainer.train()
    *steps, whole_run = trainer.pop_callback(Listener).logs
    facts = relight.report(model).to_dict()
    assert len(steps) == 4
    assert steps[-1]["relight/peak_gib"] * 2**30 == facts["peak_bytes"] <= budget
    assert steps[-1]["relight/budget_gib"] * 2**30 == budget
    assert steps[0]["relight/extra_compute"] > steps[-1]["relight/extra_compute"] > 0
    assert steps[-1]["relight/extra_compute"] == facts["extra_compute"]
    assert steps[-1]["relight/seconds"] == facts["seconds"] > 0
    assert steps[-1]["relight/stock_seconds"] == facts["stock_seconds"] > 0
    assert whole_run["relight/steps_over_budget"] == 0
    assert trainer.state.log_history[-1]["relight/peak_gib"] == whole_run["relight/peak_gib"]


def test_anything_but_a_trainer_is_refused():
    with pytest.raises(TypeError, match="to_dict"):
        relight.log_to(stack())


@pytest.mark.parametrize("accumulation", [1, 3])
def test_lightnings_loggers_get_the_figures(accumulation, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = relight.enable(stack(), "min")

        def training_step(self, _):
            return loss_of(self.model)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    pace = {"log_every_n_steps": 2, "accumulate_grad_batches": accumulation}
    trainer = lightning.Trainer(logger=logger, max_epochs=1, **pace, **quiet)
    relight.log_to(trainer)
    trainer.fit(task := Task(), range(4 * accumulation))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    peak = relight.report(task).to_dict()["peak_bytes"] / 2**30
    assert [row["step"] for row in rows] == ["1", "3"]
    assert float(rows[-1]["relight/peak_gib"]) == pytest.approx(peak, rel=0.01)
