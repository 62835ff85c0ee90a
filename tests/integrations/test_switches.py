import copy
import io

import diffusers
import pytest
import torch
import transformers
from support import ROOT, causal_model, held_bytes, python, tokens

import relight
from relight.model.forward import manager_of


def test_relight_run_stands_behind_every_switch():
    result = python("-m", "relight", "run", "--budget", "min", ROOT / "tests/programs/switches.py")
    assert result.returncode == 0, result.stderr
    said = [line for line in result.stderr.splitlines() if line.startswith("relight:")]
    assert all(line.startswith("relight: checkpointing ") for line in said)
    assert sum("blocks of UNet2DConditionModel" in line for line in said) == 1


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(
        num_hidden_layers=2, image_size=16, patch_size=4, **sizes
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=causal_model().config,
        image_token_index=2,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config).train()


def held(model):
    batch = tokens() | {"pixel_values": torch.randn(2, 3, 16, 16)}
    batch["input_ids"][:, :16] = 2
    return held_bytes(lambda: model(**batch).loss)


def test_a_switch_works_its_own_part_alone():
    model = llava()
    tower, language = model.model.vision_tower, model.model.language_model
    plain, least = held(model), held(relight.enable(model, "min"))
    manager = manager_of(model)

    tower.gradient_checkpointing_disable()
    assert [each.is_gradient_checkpointing for each in (model, tower)] == [True, False]
    assert least < held(model) < plain / 2
    assert manager.books.block_count == len(manager.books.logbook.last.entries) == 4

    language.gradient_checkpointing_disable()
    assert manager.paused and held(model) == plain

    tower.gradient_checkpointing_enable()
    assert plain / 2 < held(model) < plain
    assert manager.books.block_count == len(manager.books.logbook.last.entries) == 2

    model.gradient_checkpointing_enable()
    assert held(model) < plain / 4 and manager.books.block_count == 6


def test_a_part_that_comes_on_again_brings_the_chunked_loss_back():
    model = relight.enable(causal_model(), "min", chunk_loss=True)
    model.gradient_checkpointing_disable()
    model.model.gradient_checkpointing_enable()
    model(**tokens()).loss.backward()
    assert relight.report(model).to_dict()["loss_chunks"]


def pickled(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_knows_which_parts_are_off(duplicate):
    model = relight.enable(llava(), "min")
    model.model.vision_tower.gradient_checkpointing_disable()
    twin = duplicate(model)
    assert not twin.model.vision_tower.is_gradient_checkpointing
    assert held(twin) == held(model)
    twin.gradient_checkpointing_enable()
    assert (manager_of(twin).books.block_count, manager_of(model).books.block_count) == (6, 4)


def test_enabling_or_disabling_a_part_keeps_the_count_of_the_whole():
    model = relight.enable(llava(), "min")
    relight.enable(model.model.vision_tower, "min")
    assert manager_of(model).books.block_count == 6
    relight.disable(model.model.vision_tower)
    assert manager_of(model).books.block_count == 4


def test_the_rest_of_a_model_that_is_enabled_in_part_gets_stock_checkpointing():
    model = llava()
    language = relight.enable(model.model.language_model, "min")
    model.gradient_checkpointing_enable()
    assert model.model.vision_tower.is_gradient_checkpointing
    assert not any(getattr(each, "gradient_checkpointing", False) for each in language.modules())
    model.gradient_checkpointing_disable()
    assert not model.is_gradient_checkpointing


def test_disable_gives_no_stock_checkpointing_to_a_part_that_was_switched_off():
    model = llava()
    model.gradient_checkpointing_enable()
    relight.enable(model).model.vision_tower.gradient_checkpointing_disable()
    relight.disable(model)
    assert model.model.language_model.is_gradient_checkpointing
    assert not model.model.vision_tower.is_gradient_checkpointing


def test_a_forward_that_waits_survives_being_switched_off():
    def gradients(prepare):
        torch.manual_seed(0)
        model = prepare(causal_model())
        loss = model(**tokens()).loss
        model.gradient_checkpointing_disable()
        return torch.autograd.grad(loss, list(model.parameters()))

    want = gradients(lambda model: model)
    for budget in ("min", 400_000):
        got = gradients(lambda model, budget=budget: relight.enable(model, budget))
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_switch_of_diffusers_works_an_enabled_model():
    model = diffusers.DiTTransformer2DModel(2, 8, in_channels=3, num_layers=4, sample_size=16)

    def loss():
        labels = torch.tensor([1, 2])
        return model(torch.randn(2, 3, 16, 16), labels, labels).sample.square().mean()

    plain = held_bytes(loss)
    relight.enable(model, "min").disable_gradient_checkpointing()
    assert held_bytes(loss) == plain
    model.enable_gradient_checkpointing()
    assert model.is_gradient_checkpointing and not model.gradient_checkpointing
    assert held_bytes(loss) < plain / 2
