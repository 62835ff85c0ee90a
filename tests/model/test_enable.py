import copy
import inspect
import io
import weakref

import pytest
import torch
from support import (
    Block,
    assert_same_as_plain,
    batch,
    causal_model,
    held_bytes,
    loss_of,
    one_step,
    python,
    stack,
    tokens,
)
from torch import nn

import relight
from relight.model.discovery import find_blocks
from relight.sizes import parse_budget


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("20GiB", 20 * 2**30),
        ("20 GB", 20 * 10**9),
        ("1.5g", 3 * 2**29),
        (" 512mib\n", 2**29),
        ("20\N{NO-BREAK SPACE}Gi", 20 * 2**30),
        ("1_000 bytes", 1000),
        (".5K", 512),
        (2e9, 2 * 10**9),
        (0, 0),
        (" MIN", "min"),
    ],
)
def test_budgets_are_read_as_people_type_them(typed, meant):
    assert parse_budget(typed) == meant


@pytest.mark.parametrize(
    "budget",
    ["", "lots", "-1GiB", -1, "1,5GB", "180%", "0%", 0.8, float("nan"), None, True, "1GiB 2"],
)
def test_a_bad_budget_names_the_fix_and_touches_nothing(budget):
    model = stack()
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises((ValueError, TypeError), match=r"budget .*GiB.*beyond weights"):
        relight.enable(model, budget)
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize(
    ("blocks", "message"),
    [([Block()], "not in the model"), (nn.GRU, "no such"), (["0"], "get_submodule"), ([], "empty")],
)
def test_bad_blocks_are_refused(blocks, message):
    model = stack()
    with pytest.raises((ValueError, TypeError), match=message):
        relight.enable(model, blocks=blocks)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_without_blocks_is_refused():
    with pytest.raises(ValueError, match=r"no repeated blocks.*blocks="):
        relight.enable(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))


def test_blocks_are_found_inside_stages_and_given_in_any_form():
    model = nn.Sequential(nn.Linear(4, 16), stack(depth=2), stack(depth=1), nn.Linear(16, 2))
    assert list(find_blocks(model)) == ["1.0", "1.1", "2"]
    assert list(find_blocks(model, Block)) == ["1.0", "1.1", "2.0"]
    assert list(find_blocks(model, model[1])) == ["1.0", "1.1"]
    assert list(find_blocks(model, [model[1], model[1][0]])) == ["1"]


def test_experts_are_not_taken_for_blocks():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([Block(), Block()])

        def forward(self, x):
            return sum(expert(x) for expert in self.experts)

    assert list(find_blocks(nn.Sequential(Layer(), Layer()))) == ["0", "1"]


def test_enabling_again_changes_the_settings_and_wraps_once():
    model = relight.enable(stack(), "min")
    forward, low = model[0].forward, held_bytes(lambda: loss_of(model))
    assert relight.enable(model, "1GiB") is model
    assert model[0].forward is forward
    assert held_bytes(lambda: loss_of(model)) > 4 * low


def test_disable_leaves_no_trace():
    model = causal_model()
    model.gradient_checkpointing_enable()
    before = [dict(vars(module)) for module in model.modules()]
    relight.disable(relight.enable(model))
    assert [dict(vars(module)) for module in model.modules()] == before


def test_a_forward_that_waits_survives_disable():
    def step(model):
        loss = loss_of(model)
        relight.disable(model)
        loss.backward()

    assert_same_as_plain(stack, step, steps=1)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_enabled_and_trains_its_own_weights(duplicate):
    model = stack(nn.GELU())
    plain = held_bytes(lambda: loss_of(model))
    one_step(relight.enable(model, "min"))
    model.zero_grad()
    twin = duplicate(model)
    relight.disable(model)
    assert held_bytes(lambda: loss_of(twin)) < plain / 4
    assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in model.parameters())


def test_a_data_parallel_replica_runs_itself():
    block = relight.enable(stack(), "min")[0]
    replica = block._replicate_for_data_parallel()
    replica.middle = torch.zeros_like
    x = batch()
    assert torch.equal(replica(x), x + block.down.bias)


def test_names_signatures_and_saving_are_unaffected(tmp_path):
    model = causal_model()
    names, signature = list(model.state_dict()), inspect.signature(model.forward)
    relight.enable(model, chunk_loss=True).save_pretrained(tmp_path)
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (names, signature)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_deleted_model_is_freed_at_once(no_collector):
    model = relight.enable(stack(), "min")
    one_step(model)
    weight = weakref.ref(model[0].up.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_mode_or_hook(error):
    def fail(_):
        raise error

    with pytest.raises(error):
        relight.enable(stack(fail), "min")(batch())
    assert not torch.overrides.has_torch_function([batch()])
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def test_idle_options_say_so():
    with pytest.warns(relight.RelightWarning, match="chunk_loss=True finds no head"):
        assert_same_as_plain(stack, budgets=["min"], chunk_loss=True)
    if not torch.cuda.is_available():
        with pytest.warns(relight.RelightWarning, match="offload=True does nothing on a CPU"):
            assert_same_as_plain(stack, budgets=["min"], offload=True)


def test_importing_patches_nothing_and_loads_no_optional_library():
    code = """if True:
        import sys, relight
        assert "torch" not in sys.modules
        relight.enable, relight.check, relight.report, relight.install
        import torch
        assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)
        optional = {"transformers", "peft", "deepspeed", "bitsandbytes", "matplotlib", "accelerate"}
        assert not optional & set(sys.modules)
    """
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_checkpoint_takes_the_keywords_of_torch():
    block, x = Block(), batch()
    want = torch.autograd.grad(block(x * 2).sum(), x)
    options = {"use_reentrant": True, "preserve_rng_state": False, "determinism_check": "none"}
    got = relight.checkpoint(lambda x, *, by: block(x * by), x, by=2, early_stop=False, **options)
    assert torch.equal(torch.autograd.grad(got.sum(), x)[0], want[0])


@pytest.mark.parametrize(
    "option", [{"context_fn": lambda: None}, {"debug": True}, {"determinism_check": "all"}]
)
def test_checkpoint_refuses_what_it_cannot_honour(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        relight.checkpoint(torch.sin, batch(), **option)


def test_a_shallow_copy_runs_its_own_layers():
    model = relight.enable(stack(), "min")
    twin, x = copy.copy(model[0]), torch.ones(2, 16)
    twin._modules = twin._modules | {"up": nn.Linear(16, 64)}
    assert torch.equal(twin(x), type(twin).forward(twin, x))
    assert torch.equal(model[0](x), type(twin).forward(model[0], x))
    assert not torch.equal(twin(x), model[0](x))


@pytest.mark.parametrize(
    ("budget", "options"), [("1MiB", {}), ("min", {"chunk_loss": True, "tile": True})]
)
def test_a_resumed_run_repeats_bit_for_bit(budget, options):
    def train(restart_at):
        torch.manual_seed(0)
        model = relight.enable(
            causal_model(vocab_size=2048, num_hidden_layers=2), budget, **options
        )
        for number in range(5):
            if number == restart_at:
                relight.enable(relight.disable(model), budget, **options)
            model(**tokens(2, 96 if options else 8 + number)).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    assert torch.equal(train(3), train(None))
