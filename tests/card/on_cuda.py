"""A pytest plugin, `-p on_cuda`, that runs tests written for the CPU on the simulated card.

It is not for a real GPU: some of these tests stand in for a kernel by reading a raw pointer.
"""

import time
import warnings
from functools import partial

import pytest
import torch

# Each name is a part of a test's id. A fault of relight is never a reason to be here.
LEFT_OUT = {
    "it starts processes of its own, which use the CPU": ["test_torch_versions.py"],
    "numpy cannot share a CUDA tensor's memory": [
        "through numpy",
        "test_a_pointer_that_changes_nothing_does_no_harm[<lambda>1]",
        "test_a_weight_that_a_raw_kernel_changes_and_puts_back",
        "test_raw_kernels_give_the_same_numbers",
        "test_a_declared_kernel_is_replayed_from_its_first_call",
        "test_a_kernel_reads_what_hung_on_a_weight_in_forward",
        "test_an_alias_of_apply_that_escapes_the_interception",
        "test_a_function_with_state_is_never_replayed",
        "test_heavy_pinning_warns_once",
        "test_a_false_declaration_is_found_out",
        "test_a_declaration_lets_a_function_with_any_arguments",
        "test_a_raw_write_to_a_",
        "test_it_is_replayed[GPU-an operator]",
        "[GPU-counts_in_a_singleton]",
        "[GPU-iterates]",
        "[GPU-operator]",
        "[GPU-only_saved]",
        "test_a_kernel_that_adds_in_any_order",
    ],
    "its tensor subclass or operator is defined for the CPU alone": [
        "[a weight in a wrapper subclass]",
        "[GPU-counts_behind_the_dispatcher]",
    ],
    "it is about the CPU's checks, and a twin is about a GPU's": [
        "[CPU-",
        "[CPU]",
        "test_a_write_that_first_comes_late_is_noticed",
    ],
    "a GPU's audit allows an error of a thousandth, which is what it plants": [
        "test_other_numbers_are_a_fault[<lambda>1]"
    ],
    "the simulated card lacks cuFFT": ["numbers[complex]", "[complex and conjugate]"],
    "the simulated card lacks cuSPARSE": ["[sparse]", "[compressed]"],
    "the simulated card lacks cuSOLVER": ["test_a_least_squares_solution"],
    "the simulated card lacks RNNs": ["[lstm]"],
    "the simulated card lacks TorchScript's fused kernels": ["[scripted]"],
    "the simulated card lacks torch.compile, with numbers": [
        "test_compile_",
        "that_the_compiler_",
        "a compiled region]",
    ],
}
# These are about numbers, and take memory that no earlier step did, which relight sees only in
# CUDA's allocator. Its warning is shown and not raised, so that the numbers are still compared.
OVER_BUDGET = [
    "test_weights_that_first_move_on_a_later_step",
    "test_a_pointer_that_changes_nothing_does_no_harm",
    "test_weights_in_one_flat_buffer",
    "[every other forward-autocast]",
    "[every other forward-attention backend]",
    # On these few bytes, the allocator's rounding of small tensors is 2 to 5% of the budget.
    "test_it_is_replayed[GPU-",
    "test_memory_stays_flat[retained_graph",
]


class TorchOnCuda:
    """Takes the place of `torch` in the tests' globals. relight itself sees the real one."""

    Generator = partial(torch.Generator, "cuda")
    get_rng_state = staticmethod(torch.cuda.get_rng_state)

    def autocast(self, _device, dtype=torch.bfloat16, **options):
        return torch.autocast("cuda", dtype, **options)

    def device(self, _name):
        return torch.device("cuda")

    def __getattr__(self, name):
        return getattr(torch, name)


def allocations(step):
    """As `measure.allocations`, whose profiler misses some releases on autograd's own thread."""
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    step()
    time.sleep(0.05)  # that thread lets go of a backward's results just after the caller has them
    return [0, torch.cuda.max_memory_allocated() - start, torch.cuda.memory_allocated() - start]


@pytest.hookimpl(trylast=True)
def pytest_configure():
    import measure
    import support

    # A default device would not do: it is a function mode, which changes how relight records.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is deprecated")
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
    support.torch, support.CPU = TorchOnCuda(), torch.device("cuda", 0)
    measure.allocations = allocations
    # cuBLAS allocates a workspace for each thread on first use, which would count as held.
    torch.nn.Linear(8, 8)(torch.randn(8, 8, requires_grad=True)).sum().backward()


def pytest_collection_modifyitems(items):
    for item in items:
        item.module.torch = TorchOnCuda()
        for reason, names in LEFT_OUT.items():
            if any(name in item.nodeid for name in names):
                item.add_marker(pytest.mark.skip(reason=reason))
        if any(name in item.nodeid for name in OVER_BUDGET):
            item.add_marker(pytest.mark.filterwarnings("default:.*over its budget"))


@pytest.fixture(autouse=True)
def no_earlier_peak():
    """What relight can measure depends on the peak so far, and so on the order of the tests."""
    torch.cuda.reset_peak_memory_stats()
