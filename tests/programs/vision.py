"""timm and torchvision. They run apart, because torchvision breaks transformers here."""

import importlib

import torch
from support import assert_same_as_plain, held_bytes, share_held

import relight
from relight.model.discovery import find_blocks
from relight.model.forward import manager_of

try:
    importlib.import_module("torchvision")
except RuntimeError:
    # PyPI's build cannot load its operators beside a CPU-only torch. timm calls none of them.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
timm = importlib.import_module("timm")
models = importlib.import_module("torchvision.models")


def loss_of(model):
    return model(torch.randn(4, 3, 32, 32)).square().mean()


for name, count, options in [
    ("resnet18", 8, {}),
    ("vit_tiny_patch16_224", 4, {"depth": 4, "img_size": 32, "patch_size": 4}),
]:

    def make(name=name, options=options):
        return timm.create_model(name, num_classes=10, drop_path_rate=0.2, **options)

    assert len(find_blocks(make())) == count
    assert_same_as_plain(make, lambda model: loss_of(model).backward(), ["min", 3 * 2**20, 2**32])
    assert share_held(make, loss_of) < 0.7, name

with torch.device("meta"):
    for model, kind in [
        (timm.create_model("resnet10t"), timm.models.resnet.BasicBlock),
        (timm.create_model("resnet26d"), timm.models.resnet.Bottleneck),
        (timm.create_model("regnetx_002"), timm.models.regnet.Bottleneck),
        (models.resnet18(), models.resnet.BasicBlock),
        (models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1]), models.resnet.Bottleneck),
        (models.mobilenet_v2(), models.mobilenetv2.InvertedResidual),
        (models.efficientnet_b0(), models.efficientnet.MBConv),
    ]:
        counts = [
            sum(isinstance(module, kind) for module in block.modules())
            for block in (model, *find_blocks(model).values())
        ]
        assert counts[1:].count(1) == counts[0] > 0, kind  # each is a block, or all of a stage

relight.install("min")
for name, options in [
    ("resnet10t", {}),
    ("convnext_atto", {"depths": (2, 2, 2, 2), "dims": (8, 8, 16, 16)}),
    ("vit_tiny_patch16_224", {"depth": 4, "img_size": 32, "patch_size": 4}),
]:
    model, runs = timm.create_model(name, num_classes=10, **options), []
    blocks = list(find_blocks(model).values())
    next(blocks[-1].children()).register_forward_pre_hook(lambda *_, runs=runs: runs.append(1))
    plain = held_bytes(lambda model=model: loss_of(model))
    model.set_grad_checkpointing()
    assert held_bytes(lambda model=model: loss_of(model)) < 0.8 * plain, name
    assert len(runs) == 2, name
    model.set_grad_checkpointing(enable=False)
    assert held_bytes(lambda model=model: loss_of(model)) == plain, name
    model.set_grad_checkpointing(True)
    assert manager_of(model).books.block_count == len(blocks), name
