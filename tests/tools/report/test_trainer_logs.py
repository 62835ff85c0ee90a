import datasets
import pytest
import transformers
from support import VOCAB, causal_model, stack, tokens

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
    assert whole_run["relight/steps_over_budget"] == 0
    assert trainer.state.log_history[-1]["relight/peak_gib"] == whole_run["relight/peak_gib"]


def test_anything_but_a_trainer_is_refused():
    with pytest.raises(TypeError, match="to_dict"):
        relight.log_to(stack())
