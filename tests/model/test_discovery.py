import pytest
import torch
import transformers
from support import VOCAB, Block, assert_same_as_plain, language_step, share_held, stack, tokens
from torch import nn

from relight.model.discovery import find_blocks


def albert(**changes):
    sizes = {"embedding_size": 16, "hidden_size": 32, "intermediate_size": 96}
    config = transformers.AlbertConfig(
        vocab_size=VOCAB, num_hidden_layers=6, num_attention_heads=4, **sizes | changes
    )
    return transformers.AlbertForMaskedLM(config).train()


def test_the_shared_layer_of_albert_is_its_block():
    assert [type(block).__name__ for block in find_blocks(albert()).values()] == ["AlbertLayer"]
    assert len(find_blocks(albert(inner_group_num=2))) == 2
    assert len(find_blocks(albert(num_hidden_groups=3))) == 3
    assert_same_as_plain(albert, language_step, ["min", 400_000, 2**30])
    assert share_held(albert, lambda model: model(**tokens()).loss) < 0.3


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.shared, self.norm = Block(), nn.LayerNorm(16)

    def forward(self, x):
        x = self.before(x) * 2
        for _ in range(6):
            x = self.norm(self.shared(x))
        return x


def test_a_layer_that_forward_calls_in_a_loop_is_a_block():
    model = Looped()
    assert list(find_blocks(model)) == ["shared"]
    beside = nn.ModuleDict({"looped": model, "stack": stack(depth=2)})
    assert list(find_blocks(beside)) == ["looped.shared", "stack.0", "stack.1"]
    assert share_held(Looped) < 0.4


def test_a_module_that_walks_its_children_is_a_container():
    class Stage(nn.Module):
        def __init__(self, depth):
            super().__init__()
            for index in range(depth):
                self.add_module(f"b{index}", Block())

        def forward(self, x):
            for block in self.children():
                x = block(x)
            return x

    assert list(find_blocks(nn.Sequential(Stage(1), Stage(2)))) == ["0.b0", "1.b0", "1.b1"]


def test_large_parts_that_do_not_repeat_are_blocks_too():
    def convolutions():
        return nn.Sequential(nn.Conv3d(2, 2, 3), nn.ReLU(), nn.Conv3d(2, 2, 3))

    parts = {
        "encoder": convolutions(),
        "time": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
        "stack": stack(depth=2),
        "decoders": nn.ModuleDict({"first": nn.Sequential(nn.Linear(16, 99), nn.Linear(99, 16))}),
        "head": nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 999)),
    }
    model = type("Segmenter", (nn.Module,), {})()
    for name, part in parts.items():
        model.add_module(name, part)
    assert list(find_blocks(model)) == ["encoder", "stack.0", "stack.1", "decoders.first"]


def test_a_list_of_one_layer_has_a_block():
    assert list(find_blocks(nn.ModuleDict({"layers": nn.ModuleList([Block()])}))) == ["layers.0"]


@pytest.mark.parametrize("depths", [[2, 2], [1, 3], [1, 1]])
@pytest.mark.parametrize(
    ("kind", "layer_type"), [("resnet", "basic"), ("resnet", "bottleneck"), ("regnet", "y")]
)
def test_no_block_is_smaller_than_a_residual_block(kind, layer_type, depths):
    config = transformers.AutoConfig.for_model(
        kind, layer_type=layer_type, depths=depths, hidden_sizes=[64] * len(depths)
    )
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    residual = [each for each in model.modules() if hasattr(each, "shortcut")]
    found = find_blocks(model).values()
    assert [[m for m in block.modules() if m in residual] for block in found] == [
        [each] for each in residual
    ]


def test_convolutions_in_a_plain_chain_are_blocks_themselves():
    def stage():
        return nn.Sequential(*[nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()) for _ in range(2)])

    assert list(find_blocks(nn.Sequential(stage(), stage()))) == ["0.0", "0.1", "1.0", "1.1"]
