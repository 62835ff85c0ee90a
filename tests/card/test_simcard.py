"""Whether the simulated card can be trusted."""

import copy
import os

import pytest
import torch

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        os.environ.get("SIMCARD_MODE") != "numbers", reason="needs the simulated card, with numbers"
    ),
]


def gradients(model, ids, mask):
    model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
    return torch.cat([p.grad.flatten().float().cpu() for p in model.parameters()])


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [
        ("llama", torch.float32, 1e-5),
        ("llama", torch.bfloat16, 2e-2),
        ("mixtral", torch.float32, 1e-5),
    ],
)
def test_same_numbers_as_a_cpu(kind, dtype, tolerance, is_padded):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=99, num_hidden_layers=2, num_key_value_heads=1, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    ids, mask = torch.randint(99, (2, 24)), torch.ones(2, 24, dtype=torch.long)
    mask[0, 20:] = not is_padded
    ours = gradients(copy.deepcopy(model).cuda(), ids.cuda(), mask.cuda())
    right = gradients(model, ids, mask)
    assert (ours - right).norm() < tolerance * right.norm()


def test_layer_norm_in_bfloat16_has_the_gradient_of_float32():
    def gradient(device, dtype):
        own = x.to(device, dtype).requires_grad_()
        torch.nn.LayerNorm(64, device=device, dtype=dtype)(own).sin().sum().backward()
        return own.grad.float().cpu()

    x = torch.randn(8, 64)
    ours, right = gradient("cuda", torch.bfloat16), gradient("cpu", torch.float32)
    assert (ours - right).norm() < 2e-2 * right.norm()


def test_draws_follow_the_generator():
    state, on_cpu = torch.cuda.get_rng_state(), torch.get_rng_state()
    first, second = torch.rand(99, device="cuda"), torch.rand(99, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(99, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_the_two_ways_of_the_link_overlap():
    import simcard

    def seconds(stream):
        torch.cuda.synchronize()
        start = simcard.clock()
        with torch.cuda.stream(stream):
            host[0].copy_(device[0], non_blocking=True)
        device[1].copy_(host[1], non_blocking=True)
        torch.cuda.synchronize()
        return simcard.clock() - start

    device = torch.empty(2, 2**27, dtype=torch.uint8, device="cuda")
    host = torch.empty(2, 2**27, dtype=torch.uint8, pin_memory=True)
    side = torch.cuda.Stream()
    assert seconds(side) < 0.6 * seconds(torch.cuda.current_stream())


def test_a_full_card_raises():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")


def is_a_race(waits_before, is_kept):
    """A copy leaves on a side stream, and its source's memory is used again."""
    torch.cuda.synchronize()
    side, host = torch.cuda.Stream(), torch.empty(2**20, pin_memory=True)
    source = torch.ones(2**20, device="cuda")
    if waits_before:
        side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            host.copy_(source, non_blocking=True)
        if is_kept:
            source.record_stream(side)
        del source
        torch.zeros(2**20, device="cuda")
    except RuntimeError as error:
        return "a race" in str(error)
    return False


def test_a_missing_wait_or_an_early_reuse_is_a_race():
    assert is_a_race(waits_before=False, is_kept=True)
    assert is_a_race(waits_before=True, is_kept=False)
    assert not is_a_race(waits_before=True, is_kept=True)
