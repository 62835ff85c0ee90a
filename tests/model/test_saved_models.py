"""Models that were saved whole, in each format. 2648e35 wrote those of 1, and a931786 of 2."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from support import ROOT, causal_model, python, stack
from torch import nn

import relight
from relight import saved
from relight.model.forward import manager_of

FILES = {
    "format1-plain.pt": ("min", False),
    "format1-llama.pt": (64 * 2**20, False),
    "format1-llama-chunked.pt": ("min", True),
    "format2-plain.pt": ("min", False),
    "format2-llama-chunked.pt": ("min", True),
    "format3-plain.pt": ("min", False),
}


def gradients(model):
    torch.manual_seed(0)
    if isinstance(model, nn.Sequential):
        loss = model(torch.randn(5, 4)).square().sum()
    else:
        loss = model(input_ids=(ids := torch.randint(32, (2, 9))), labels=ids).loss
    return torch.autograd.grad(loss, list(model.parameters()))


def saved_again(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("then", [lambda model: model, saved_again])
@pytest.mark.parametrize("name", FILES)
def test_an_old_file_keeps_its_settings_and_trains(name, then):
    model = then(torch.load(ROOT / "tests" / "data" / name, weights_only=False))
    plain = relight.disable(copy.deepcopy(model))
    assert not any("forward" in vars(module) for module in plain.modules())
    torch.testing.assert_close(gradients(model), gradients(plain))
    facts = relight.report(model).to_dict()
    assert (facts["budget"], bool(facts["loss_chunks"])) == FILES[name]
    assert sum(len(row["blocks"]) for row in facts["rows"]) == (3 if "plain" in name else 2)


def test_format_1_opens_before_relight_is_imported():
    path = ROOT / "tests" / "data" / "format1-plain.pt"
    code = (
        f"import torch; print(torch.load({str(path)!r}, weights_only=False)(torch.ones(4)).shape)"
    )
    result = python("-c", code)
    assert result.stdout == "torch.Size([4])\n", result.stderr


@pytest.mark.parametrize("make", [lambda: stack(nn.GELU()), causal_model])
def test_a_new_file_names_one_function_of_ours(make):
    data = pickle.dumps(relight.enable(make(), "min"), protocol=2)
    names = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in names if "relight" in name} == {"relight.saved restore"}
    assert not any("getattr" in name for name in names)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="upgrade relight"):
        saved.restore(saved.FORMAT + 1, "forward")


def test_only_a_file_of_format_3_can_forbid_offloading():
    for name, offload in {
        "format1-plain": None,
        "format2-plain": None,
        "format3-plain": False,
    }.items():
        model = torch.load(ROOT / "tests" / "data" / f"{name}.pt", weights_only=False)
        assert manager_of(model).options.offload is offload
