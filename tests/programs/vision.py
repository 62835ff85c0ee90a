"""timm's ResNet and ViT. They run apart, because timm's torchvision breaks transformers here."""

import importlib

import torch
from support import assert_same_as_plain, share_held

from relight.runtime.discovery import find_blocks

try:
    importlib.import_module("torchvision")
except RuntimeError:
    # PyPI's build cannot load its operators beside a CPU-only torch. timm calls none of them.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
timm = importlib.import_module("timm")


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
