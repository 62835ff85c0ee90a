"""The CUDA path. `make test-gpu` runs these."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from measure import peak_bytes
from support import ROOT, WIDE, WIDTH, Block, causal_model, python, stack, tokens, with_lora
from torch import nn

import relight
from relight.rows.tiles import dropout

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*more than twice")]
GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
ROWS = 4096
EXTREMES = "min", "8GiB"
PROGRAM = ROOT / "tests" / "programs" / "gpu.py"


def allocated():
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def weighed(forward):
    """The loss, and the bytes that `forward` leaves allocated for backward."""
    before = allocated()
    loss = forward()
    return loss, allocated() - before


def assert_same_on_gpu(
    make, loss_of, budgets=("min", "24MiB", "8GiB"), tolerance=0.0, device=GPU, **options
):
    """With `device=None`, the model stays where `make` put it."""

    def train(budget):
        torch.manual_seed(0)
        model = make().to(device) if device else make()
        if budget:
            relight.enable(model, budget, **options)
        losses = []
        for _ in range(3):
            loss, held = weighed(lambda: loss_of(model))
            loss.backward()
            losses.append(loss.detach())
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        results = [joined(each) for each in (losses, gradients, list(model.buffers())) if each]
        return results, joined(torch.cuda.get_rng_state_all()), held

    wanted, state, plain_held = train(None)
    for budget in budgets:
        results, own_state, held = train(budget)
        for got, want in zip(results, wanted, strict=True):
            assert (got - want).norm() <= tolerance * want.norm(), budget
        assert torch.equal(own_state, state)
        assert budget != "min" or held < plain_held, "all was pinned, so no replay was tested"


def joined(tensors):
    return torch.cat([each.detach().flatten().cpu().double() for each in tensors])


def stack_loss(model, device=GPU, rows=ROWS):
    return model(torch.randn(rows, WIDTH, device=device, requires_grad=True)).square().mean()


def dropout_stack(**options):
    return stack(nn.Dropout(0.3), **options)


def language_loss(model, length=256):
    return model(**{name: ids.to(GPU) for name, ids in tokens(2, length).items()}).loss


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
        x, target = torch.randn(2, ROWS, width, device=GPU, dtype=torch.bfloat16)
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

    for _ in range(12):
        weight = torch.ones(ROWS, device=GPU, requires_grad=True)
        index, source = torch.randint(ROWS, (2**22,), device=GPU), torch.randn(2**22, device=GPU)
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
    [Convolution, partial(Recurrence, nn.LSTM), partial(Recurrence, nn.GRU)],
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
        self.register_buffer("ends", torch.tensor([512, 1536, 3072, ROWS], dtype=torch.int32))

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


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits):
    pytest.importorskip("bitsandbytes")
    transformers = pytest.importorskip("transformers")

    def make():
        model = causal_model(hidden_size=128, intermediate_size=384, head_dim=32)
        packed = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=model.state_dict(),
            quantization_config=transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}),
            attn_implementation="eager",  # the fused kernels' backward does not repeat
            device_map={"": GPU},
        )
        return with_lora(packed).train()

    assert_same_on_gpu(make, language_loss, EXTREMES, device=None)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.cuda(count=2))])
def test_fsdp2(ranks):
    if not torch.distributed.is_nccl_available():
        pytest.skip("needs NCCL")
    loopback = {"NCCL_SOCKET_IFNAME": "lo"}
    result = python(PROGRAM, "fsdp2", processes=ranks, env=loopback, timeout=90)
    assert result.stdout.count("passed") == ranks, result.stderr[-6000:]


def test_offload_gives_the_same_numbers_in_less_memory():
    assert_same_on_gpu(dropout_stack, stack_loss, offload=True)
    model, held = stack(depth=40).to(GPU), []
    for offload in (False, True):
        relight.enable(model, "min", offload=offload)
        loss, size = weighed(lambda: stack_loss(model))
        held.append(size)
        loss.backward()
    assert held[1] < held[0]


def wide_model():
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "head_dim": 128, "vocab_size": 16_000}
    return with_lora(causal_model(num_hidden_layers=8, **sizes).to(torch.bfloat16))


def test_a_budget_holds_and_leaves_the_peak_statistics_alone():
    model = wide_model().to(GPU)
    language_loss(model, 16).backward()
    relight.enable(model, "300MiB", chunk_loss=True)
    for length in (64, 1024, 128, 1024):
        assert peak_bytes(lambda n=length: language_loss(model, n).backward(), GPU) <= 300 * 2**20
    highest = torch.cuda.max_memory_allocated()
    language_loss(model, 16).backward()
    assert torch.cuda.max_memory_allocated() == highest


def test_auto_starts_at_the_floor_and_then_uses_what_is_free():
    def train(budget):
        torch.manual_seed(0)
        model = dropout_stack(depth=24).to(GPU)
        optimizer = torch.optim.AdamW(model.parameters())
        if budget:
            relight.enable(model, budget)
        held = []
        for _ in range(4):
            loss, size = weighed(lambda: stack_loss(model, rows=2**16))
            held.append(size)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return joined(model.parameters()), held

    want, plain_held = train(None)
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + plain_held[-1] * 0.7
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        got, held = train("auto")  # a failed allocation would warn, which is an error here
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(got, want)
    assert held[0] < held[-1] < plain_held[-1]


def test_a_real_allocation_failure_is_survived():
    # In a process of its own, because a failure lowers every later budget on that device.
    result = python(PROGRAM, "failure", timeout=90)
    assert "passed" in result.stdout, result.stderr[-6000:]


def test_liger_kernels():
    liger = pytest.importorskip("liger_kernel.transformers")

    def make():
        model = causal_model(hidden_size=256, head_dim=64)
        liger.apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        return model

    assert_same_on_gpu(make, language_loss, EXTREMES, tolerance=1e-5)


def test_flash_attention():
    flash = pytest.importorskip("flash_attn")

    def attend(h):
        heads = h.view(4, -1, 1, 64).bfloat16()
        return (
            flash.flash_attn_func(heads, heads, heads, 0.1, deterministic=True).view_as(h).float()
        )

    assert_same_on_gpu(lambda: stack(attend), stack_loss)


@pytest.mark.parametrize("offload", [False, True])
def test_tiles(offload):
    assert_same_on_gpu(stack, stack_loss, ("min",), 1e-5, tile=True, offload=offload)
    assert_same_on_gpu(stack, stack_loss, ("8GiB",), tile=True, offload=offload)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_that_is_drawn_in_pieces_is_that_of_dropout(dtype):
    ones = torch.ones(5001, 4096, dtype=dtype, device=GPU)
    assert dropout.can_draw_for(ones)
    torch.manual_seed(0)
    want = F.dropout(ones, 0.1)
    torch.manual_seed(0)
    mask = dropout.draw(ones.shape, 0.1, dtype, device=ones.device)
    assert torch.equal(dropout.Dropout.apply(ones, mask, 0.1), want)
