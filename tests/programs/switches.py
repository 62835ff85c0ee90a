"""The libraries' switches, under `relight run --budget min`. `make test-oldest` runs this too."""

import copy
import inspect
import tempfile
import warnings
from functools import partial
from types import MethodType

import accelerate
import diffusers
import peft
import torch
import transformers
from accelerate.state import AcceleratorState
from support import VOCAB, causal_model, held_bytes, tokens, with_lora
from torch.utils.checkpoint import checkpoint

import relight
from relight.model.forward import blocks_in, manager_of


def language_loss(model):
    return model(**tokens()).loss


def observe(model, inner, loss_of):
    """Gradients, bytes held after forward, and how often the Python of `inner` ran."""
    runs = []
    torch.manual_seed(1)
    model.zero_grad()
    with inner.register_forward_pre_hook(lambda *_: runs.append(None)):
        held = held_bytes(lambda: loss_of(model))
    return [p.grad for p in model.parameters() if p.grad is not None], held, len(runs)


def assert_takes_over(model, inner, turn_on, turn_off, loss_of=language_loss):
    want, plain, runs = observe(model, inner, loss_of)
    for _ in range(2):
        turn_on()
        got, held, runs_now = observe(model, inner, loss_of)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert held < plain / 2 and runs_now == runs, (held, plain, runs_now)
        assert model.is_gradient_checkpointing
        turn_off()
        assert observe(model, inner, loss_of)[1:] == (plain, runs)
        assert not model.is_gradient_checkpointing


def public_switch():
    model = causal_model()
    switch = model.gradient_checkpointing_enable, model.gradient_checkpointing_disable
    assert_takes_over(model, model.model.layers[0].mlp, *switch)


def private_switch_behind_a_method_of_the_instance():
    """As LLaMA-Factory does."""

    def enable(self, gradient_checkpointing_kwargs=None):
        assert "value" not in inspect.signature(self._set_gradient_checkpointing).parameters
        function = partial(checkpoint, use_reentrant=True)
        self._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)

    model = causal_model()
    model.gradient_checkpointing_enable = MethodType(enable, model)
    off = partial(model._set_gradient_checkpointing, False)
    assert_takes_over(model, model.model.layers[0].mlp, model.gradient_checkpointing_enable, off)


def unet():
    net = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=4,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
    ).train()

    def loss_of(net):
        return net(torch.randn(2, 4, 8, 8), 10, torch.randn(2, 4, 8)).sample.square().mean()

    switch = net.enable_gradient_checkpointing, net.disable_gradient_checkpointing
    assert_takes_over(net, net.down_blocks[0].resnets[0].conv1, *switch, loss_of)


def parts_one_by_one():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 3, "num_decoder_layers": 2}
    config = transformers.T5Config(vocab_size=VOCAB, use_cache=False, **sizes)
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config).train()
    model.decoder.embed_tokens = model.encoder.embed_tokens
    held = [held_bytes(lambda: language_loss(model))]
    for part in (model.encoder, model.decoder):
        part.gradient_checkpointing_enable()
        held.append(held_bytes(lambda: language_loss(model)))
    assert held[0] > held[1] > held[2]
    assert [manager_of(part).books.block_count for part in (model.encoder, model.decoder)] == [3, 2]
    model.gradient_checkpointing_enable()
    assert manager_of(model).books.block_count == 5
    model.encoder.gradient_checkpointing_disable()
    assert manager_of(model).books.block_count == 2
    assert held[0] > held_bytes(lambda: language_loss(model)) > held[2]


def a_part_and_then_the_whole():
    model = causal_model()
    relight.enable(model.model, "1GiB", blocks=model.model.layers[:2])
    model.gradient_checkpointing_enable()
    assert (len(list(blocks_in(model))), manager_of(model).options.budget) == (2, 2**30)


def unwrapped_by_accelerate():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    for order in ("enable prepare", "prepare enable"):
        model, batch = causal_model(), tokens()
        want, signature = model(**batch).loss, inspect.signature(model.forward)
        steps = {"enable": partial(relight.enable, budget="min"), "prepare": accelerator.prepare}
        for step in order.split():
            model = steps[step](model)
        assert inspect.signature(model.forward) == signature
        assert model(**batch).loss != want  # in bfloat16
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        assert inspect.signature(model.forward) == signature
        twin = copy.deepcopy(model)
        for each in (twin, model):
            assert all(p.grad is None for p in each.parameters())
            (loss := each(**batch).loss).backward()
            assert loss == want and all(p.grad is not None for p in each.parameters())
        relight.enable(model, "min", chunk_loss=True)(**batch).loss.backward()
        assert relight.report(model).to_dict()["loss_chunks"]
        assert relight.disable(model)(**batch).loss == want
    AcceleratorState._reset_state(True)


def fsdp_option():
    """accelerate refuses FSDP on a CPU, so the plugin is put in afterwards."""
    accelerator = accelerate.Accelerator(cpu=True)
    for version in (1,) if hasattr(accelerate.accelerator, "fsdp2_apply_ac") else (1, 2):
        plugin = accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=version, activation_checkpointing=True
        )
        model = accelerator.prepare_model(causal_model())
        assert manager_of(model).books.block_count == 4 and plugin.activation_checkpointing
    AcceleratorState._reset_state(True)


def trainer():
    def train(on):
        torch.manual_seed(0)
        model = with_lora(causal_model(), task_type=peft.TaskType.CAUSAL_LM)
        rows = [{"input_ids": ids, "labels": ids} for ids in tokens(4)["input_ids"]]
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                max_steps=2,
                per_device_train_batch_size=2,
                gradient_checkpointing=on,
                use_cpu=True,
                report_to=[],
                save_strategy="no",
                disable_tqdm=True,
            )
            transformers.Trainer(model, arguments, train_dataset=rows).train()
        return model

    plain, model = train(False), train(True)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert relight.report(model).to_dict()["extra_compute"] > 0


warnings.simplefilter("ignore")
for case in (
    public_switch,
    private_switch_behind_a_method_of_the_instance,
    unet,
    parts_one_by_one,
    a_part_and_then_the_whole,
    unwrapped_by_accelerate,
    fsdp_option,
    trainer,
):
    case()
    print(case.__name__, "passed", flush=True)
