"""On CUDA, training gives the numbers that it gives without relight."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gpu_support import (
    EXTREMES,
    GPU,
    ROWS,
    SECOND_GPU,
    STEPS,
    assert_same_on_gpu,
    dropout_stack,
    joined,
    language_loss,
    room_for,
    stack_loss,
)
from measure import peak_bytes
from support import WIDE, Block, causal_model, stack, tokens
from torch import nn

import relight
from relight.rows.tiles import dropout

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*more than twice")]


def test_dropout_draws_the_same_on_the_backward_thread():
    assert_same_on_gpu(dropout_stack, stack_loss)


def test_autocast_and_tf32_in_forward_only():
    def loss(model):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with torch.autocast("cuda", torch.bfloat16):
            result = stack_loss(model)
        result = result + stack_loss(model)
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        return result

    assert_same_on_gpu(stack, loss, EXTREMES)


def test_a_side_stream_inside_a_block():
    side = torch.cuda.Stream()

    def middle(h):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = F.gelu(h)
        h.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        return result

    assert_same_on_gpu(lambda: stack(middle), stack_loss, EXTREMES)


class Scaled(Block):
    def forward(self, x):
        return super().forward(x / 2)  # autograd saves no `x`, so a caller may overwrite it


class Overwriting(nn.Module):
    """A caller that adds each block's result into that block's input."""

    def __init__(self, before_block=lambda: None):
        super().__init__()
        self.blocks, self.before_block = dropout_stack(block=Scaled), before_block

    def forward(self, x):
        for block in self.blocks:
            self.before_block()
            x = x.clone()
            x += block(x)
        return x


def test_a_whole_step_on_a_side_stream():
    # The stream lags behind the host, so a copy made on any other stream reads too early.
    lag = partial(torch.cuda._sleep, 20_000_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_on_gpu(lambda: Overwriting(lag), stack_loss)


@pytest.mark.cuda(count=2)
@pytest.mark.parametrize("make", [dropout_stack, Overwriting])
def test_a_model_on_a_gpu_that_is_not_the_current_one(make):
    def train():
        assert_same_on_gpu(make, partial(stack_loss, device=SECOND_GPU), device=SECOND_GPU)

    with torch.cuda.device(GPU):
        assert peak_bytes(train, GPU) == 0
        assert torch.cuda.current_device() == GPU.index


@pytest.mark.cuda(count=2)
def test_one_model_on_two_gpus():
    accelerate = pytest.importorskip("accelerate")
    places = {str(number): number // 3 for number in range(6)}
    assert_same_on_gpu(
        lambda: accelerate.dispatch_model(dropout_stack(), places), stack_loss, device=None
    )


def test_blocks_that_are_swapped_between_host_and_device():
    def fetch(weights, slots, masters, *_):
        for weight, slot, master in zip(weights, slots, masters, strict=True):
            weight.data = slot.data.copy_(master)

    def evict(weights, masters, *_):
        for weight, master in zip(weights, masters, strict=True):
            weight.data = master

    def make():
        model, slots = dropout_stack().to(GPU), {}
        for number, block in enumerate(model):
            weights = [each.weight.requires_grad_(False) for each in (block.up, block.down)]
            masters = [each.detach().to("cpu", copy=True) for each in weights]
            shared = slots.setdefault(number % 2, [torch.empty_like(each) for each in weights])
            evict(weights, masters)
            block.register_forward_pre_hook(partial(fetch, weights, shared, masters))
            block.register_forward_hook(partial(evict, weights, masters))
            block.register_full_backward_pre_hook(partial(fetch, weights, shared, masters))
            block.register_full_backward_hook(partial(evict, weights, masters))
        return model

    assert_same_on_gpu(make, stack_loss, device=None)


@pytest.mark.parametrize("width", [1024, 4096])
def test_rms_norm_in_bfloat16_takes_the_same_kernel(width):
    def make():
        layers = [(nn.RMSNorm(width), nn.SiLU(), nn.RMSNorm(width)) for _ in range(4)]
        return nn.Sequential(*[nn.Sequential(*each) for each in layers]).bfloat16()

    def loss(model):
        x, target = torch.randn(2, 16, width, device=GPU, dtype=torch.bfloat16)
        return (model(x.clone().requires_grad_()).float() * target).mean()

    assert_same_on_gpu(make, loss, EXTREMES)


def set_items(target, index, source):
    target[index] = source
    return target


def unpool(target, index, source):
    return F.max_unpool1d(source.view(1, -1), index.view(1, -1), 1)[0, : len(target)]


WRITES = {
    "setitem": set_items,
    "index_put": lambda target, index, source: target.index_put((index,), source),
    "scatter": lambda target, index, source: target.scatter(0, index, source),
    "scatter_": lambda target, index, source: target.scatter_(0, index, source),
    "index_copy": lambda target, index, source: target.index_copy(0, index, source),
    "index_copy_": lambda target, index, source: target.index_copy_(0, index, source),
    "max_unpool": unpool,
}


@pytest.mark.parametrize("name", WRITES)
def test_backward_sees_the_duplicate_index_that_won_in_forward(name):
    # Two plain runs differ too. But with a weight of ones, its gradient is the block's result.
    def block(weight, index, source):
        return WRITES[name](torch.zeros_like(weight), index, source) * weight

    writes = 2**17  # a hundred blocks of threads or more, which race for each place
    for _ in range(STEPS):
        weight = torch.ones(4096, device=GPU, requires_grad=True)
        index = torch.randint(len(weight), (writes,), device=GPU)
        source = torch.randn(writes, device=GPU)
        result = relight.checkpoint(block, weight, index, source)
        result.sum().backward()
        assert torch.equal(weight.grad, result)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(WIDE, WIDE, 3, padding=1), nn.BatchNorm2d(WIDE))

    def forward(self, h):
        return self.layers(h.view(-1, WIDE, 16, 16)).view_as(h)


class Recurrence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(WIDE, WIDE, num_layers=2, dropout=0.3)  # cuDNN has its own generator

    def forward(self, h):
        return self.layers(h.view(16, -1, WIDE))[0].flatten(0, 1)


@pytest.mark.parametrize(
    "middle",
    [
        Convolution,  # without cuDNN it takes torch's own kernel
        pytest.param(partial(Recurrence, nn.LSTM), marks=pytest.mark.card_lacks("cuDNN's RNNs")),
        pytest.param(partial(Recurrence, nn.GRU), marks=pytest.mark.card_lacks("cuDNN's RNNs")),
    ],
    ids=["convolution", "lstm", "gru"],
)
def test_cudnn(middle, monkeypatch):
    if not torch.backends.cudnn.is_available():
        pytest.skip("needs cuDNN")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert_same_on_gpu(lambda: stack(middle()), stack_loss, EXTREMES)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, WIDE, WIDE) / 8)
        self.register_buffer("ends", torch.tensor([1, 3, 6, 8], dtype=torch.int32) * ROWS // 8)

    def forward(self, h):
        return F.grouped_mm(h.bfloat16(), self.weight.bfloat16().mT, offs=self.ends).float()


@pytest.fixture
def grouped_mm():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("grouped_mm needs compute capability 8.0")


def test_a_grouped_product(grouped_mm):
    assert_same_on_gpu(lambda: stack(Experts()), stack_loss, EXTREMES)


def test_a_mixture_of_experts(grouped_mm):
    def make():
        options = {"experts_implementation": "grouped_mm", "router_jitter_noise": 0.1}
        return causal_model("mixtral", num_local_experts=4, **options).bfloat16()

    # Plain backward adds the experts' gradients atomically, in bfloat16 and in any order.
    assert_same_on_gpu(make, language_loss, EXTREMES, tolerance=1e-2)


@pytest.mark.parametrize("offload", [False, True])
def test_tiles(offload):
    loss = partial(stack_loss, rows=4096)  # enough for several tiles
    assert_same_on_gpu(stack, loss, ("min",), 1e-5, tile=True, offload=offload)
    assert_same_on_gpu(stack, stack_loss, ("8GiB",), tile=True, offload=offload)


@pytest.mark.parametrize("is_padded", [False, True])
def test_attention_in_groups_of_heads(is_padded):
    def loss(model):
        batch = {name: ids.to(GPU) for name, ids in tokens(8, 256).items()}
        mask = torch.arange(256, device=GPU).expand(8, -1) < 256 - 9 * is_padded
        return model(**batch, attention_mask=mask).loss

    make = partial(causal_model, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=4)
    assert_same_on_gpu(make, loss, ("min",), 1e-5, steps=2, tile=True)
    loss(model := relight.enable(make().to(GPU), "min", tile=True)).backward()
    assert relight.report(model).tape("model.layers.1").count("scaled_dot_product_attention(") == 4


def test_groups_of_heads_lay_their_result_out_as_the_kernel_does():
    def middle(h):
        heads = h.view(2, -1, 4, 16).transpose(1, 2).contiguous()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(heads, heads, heads).view(h.shape)

    loss = partial(stack_loss, rows=256)
    assert_same_on_gpu(partial(stack, middle, 2), loss, ("min",), 1e-5, steps=2, tile=True)


def test_a_loss_that_cannot_fit_is_chunked_and_one_that_can_is_exact():
    def gradients(length):
        torch.manual_seed(0)
        model.zero_grad()
        language_loss(model, length).backward()
        return joined(p.grad for p in model.parameters())

    model = causal_model(vocab_size=2**15, num_hidden_layers=2).to(GPU)
    wanted = [gradients(length) for length in (96, 512)]
    relight.enable(model)
    with room_for(140 * 2**20):
        assert torch.equal(gradients(96), wanted[0])
        with pytest.warns(relight.RelightWarning, match="loss is chunked"):
            assert (gradients(512) - wanted[1]).norm() < 1e-5 * wanted[1].norm()


@pytest.mark.card_lacks("Philox's layout")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_that_is_drawn_in_pieces_is_that_of_dropout(dtype):
    ones = torch.ones(5001, 4096, dtype=dtype, device=GPU)
    assert dropout.can_draw_for(ones)
    torch.manual_seed(0)
    want = F.dropout(ones, 0.1)
    torch.manual_seed(0)
    mask = dropout.draw(ones.shape, 0.1, dtype, device=ones.device)
    assert torch.equal(dropout.Dropout.apply(ones, mask, 0.1), want)
