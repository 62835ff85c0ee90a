"""The CUDA path. `make test-gpu` runs these."""

import pytest
import torch
import torch.nn.functional as F
from measure import peak_bytes
from support import WIDTH, causal_model, stack, tokens, with_lora

import relight
from relight.runtime import memory
from relight.runtime.ledger import ledger_of

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*more than twice")]
GPU = torch.device("cuda", 0)
ROWS = 4096


def assert_same_on_gpu(make, loss_of, budgets=("min", "24MiB", "8GiB"), tolerance=0.0, **options):
    def train(budget):
        torch.manual_seed(0)
        model = make().to(GPU)
        if budget:
            relight.enable(model, budget, **options)
        for _ in range(3):
            loss_of(model).backward()
        gradients = [p.grad.float().flatten() for p in model.parameters() if p.requires_grad]
        return torch.cat(gradients), torch.cuda.get_rng_state()

    want, state = train(None)
    for budget in budgets:
        got, own_state = train(budget)
        assert (got - want).norm() <= tolerance * want.norm(), budget
        assert torch.equal(own_state, state)


def stack_loss(model):
    return model(torch.randn(ROWS, WIDTH, device=GPU)).square().mean()


def language_loss(model, length=256):
    return model(**{name: ids.to(GPU) for name, ids in tokens(2, length).items()}).loss


def test_dropout_draws_the_same_on_the_backward_thread():
    assert_same_on_gpu(lambda: stack(torch.nn.Dropout(0.3)), stack_loss)


def test_autocast_and_tf32_in_forward_only():
    def loss(model):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with torch.autocast("cuda", torch.bfloat16):
            result = stack_loss(model)
        result = result + stack_loss(model)
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        return result

    assert_same_on_gpu(stack, loss, ["min", "8GiB"])


def test_a_side_stream_inside_a_block():
    side = torch.cuda.Stream()

    def middle(h):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = F.gelu(h)
        h.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        return result

    assert_same_on_gpu(lambda: stack(middle), stack_loss, ["min", "8GiB"])


def test_offload_gives_the_same_numbers_in_less_memory():
    assert_same_on_gpu(lambda: stack(torch.nn.Dropout(0.3)), stack_loss, offload=True)
    model, held = stack(depth=40).to(GPU), []
    for offload in (False, True):
        relight.enable(model, "min", offload=offload)
        before = torch.cuda.memory_allocated()
        loss = stack_loss(model)
        held.append(torch.cuda.memory_allocated() - before)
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


def test_a_real_allocation_failure_is_survived():
    model = relight.enable(wide_model().to(GPU), "8GiB", chunk_loss=True)
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + 400 * 2**20
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        assert memory.usable(GPU) < cap
        with pytest.warns(relight.RelightWarning, match="allocation failed"):
            language_loss(model, 1024).backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        ledger_of(GPU).ceiling = float("inf")


def test_liger_kernels():
    liger = pytest.importorskip("liger_kernel.transformers")

    def make():
        model = causal_model(hidden_size=256, head_dim=64)
        liger.apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        return model

    assert_same_on_gpu(make, language_loss, ["min", "8GiB"], tolerance=1e-5)


def test_flash_attention():
    flash = pytest.importorskip("flash_attn")

    def attend(h):
        heads = h.view(4, -1, 1, 64).bfloat16()
        return (
            flash.flash_attn_func(heads, heads, heads, 0.1, deterministic=True).view_as(h).float()
        )

    assert_same_on_gpu(lambda: stack(attend), stack_loss)
