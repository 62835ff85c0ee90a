"""Bytes, FLOPs and seconds of a training step, read without the help of the code measured."""

import gc
import itertools
import os
import time
import warnings
from collections.abc import Callable

import torch

Step = Callable[[], object]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIB = 2**20

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler is chatty


def allocations(step: Step) -> list[int]:
    """The bytes allocated on the CPU so far, after each allocation and release in `step`."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return list(itertools.accumulate((each.nbytes() for each in events), initial=0))


def peak_bytes(step: Step, device: torch.device = DEVICE) -> int:
    """The most that `step` has allocated at any moment."""
    gc.collect()
    if device.type == "cpu":
        return max(allocations(step))
    torch.cuda.reset_peak_memory_stats(device)
    start = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - start


def seconds(step: Step, device: torch.device = DEVICE) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def _product(left: int) -> Callable[..., float]:
    return lambda given: 2.0 * given[left].numel() * given[left + 1].shape[-1]


def _attention(query: int, passes: float) -> Callable[..., float]:
    # Causal, as in every benchmark here. Backward makes five products where forward makes two.
    return lambda given: passes * given[query].numel() * given[query + 1].shape[-2]


_FUSED = {"cpu": ["flash_attention_for_cpu"], "cuda": ["flash_attention", "cudnn_attention"]}
_PRODUCTS = {
    **dict.fromkeys(["mm.default", "mm.out", "bmm.default", "bmm.out"], _product(0)),
    **dict.fromkeys(["addmm.default", "addmm.out", "addmm_.default"], _product(1)),
}


def flops(step: Step, device: torch.device = DEVICE) -> float:
    """Counted in the device's kernels: relight rightly stands aside under a dispatch mode."""
    formulas, total, key = dict(_PRODUCTS), [0.0], device.type.upper()
    for name in _FUSED[device.type]:
        formulas[f"_scaled_dot_product_{name}.default"] = _attention(0, 2.0)
        formulas[f"_scaled_dot_product_{name}_backward.default"] = _attention(1, 5.0)

    def counting(op: object, formula: Callable[..., float]) -> Callable[..., object]:
        kernel = torch.library.get_kernel(op, key)

        def run(keys: object, *args: object, **kwargs: object) -> object:
            total[0] += formula(args)
            return kernel.call_boxed(keys, *args, **kwargs)

        return run

    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, formula in formulas.items():
            packet, overload = name.split(".")
            op = getattr(getattr(torch.ops.aten, packet), overload)
            library.impl(op, counting(op, formula), key, with_keyset=True)
        step()
    return total[0]
