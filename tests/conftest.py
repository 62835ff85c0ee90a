import gc
import os

import pytest
import torch

from relight.budget import gauge, ledger

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("cuda")
        if marker and (count := marker.kwargs.get("count", 1)) > torch.cuda.device_count():
            reason = "needs a CUDA device" if count == 1 else f"needs {count} CUDA devices"
            item.add_marker(pytest.mark.skip(reason=reason))
        if "SIMCARD_BUILT" in os.environ and (lack := item.get_closest_marker("card_lacks")):
            item.add_marker(pytest.mark.skip(reason=f"the simulated card lacks {lack.args[0]}"))


@pytest.fixture(autouse=True)
def seeded():
    gc.collect()  # an earlier test's graphs would still be on the ledger
    gc.freeze()  # so that each later collection skips all that was imported
    ledger._thread.ledgers.clear()  # and its constants
    gauge._own.gauges.clear()  # or one of those ledgers' gauges could follow this test's backward
    torch.manual_seed(0)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()
