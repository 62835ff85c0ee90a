"""Tensors that are not dense, weights that forward changes, and calls from C++, all replayed."""

import pytest
import torch
import torch.nn.functional as F
from support import ROWS, WIDE, assert_same_as_plain, one_step, share_held, stack
from torch import nn

import relight


def complex_numbers(h):
    spectrum = torch.fft.rfft(h)
    return torch.fft.irfft(spectrum * spectrum.conj().exp().conj() / WIDE, WIDE).clamp(-2, 2)


def sparse(h, layout=torch.sparse_coo):
    neighbours = torch.eye(ROWS).roll(1, 0).to_sparse(layout=layout)
    return (neighbours @ (neighbours @ h).tanh()).sin()


def jagged(h):
    rows = torch.nested.nested_tensor_from_jagged(h, torch.tensor([0, 5, 40, ROWS]))
    return (F.gelu(rows) * rows.sigmoid()).values()


class Clipped(nn.Linear):
    def forward(self, h):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(h)


def gated(h: torch.Tensor) -> torch.Tensor:
    return h.sigmoid() * h.tanh()


MIDDLES = {
    "complex": lambda: lambda h: complex_numbers(h / WIDE),
    "sparse": lambda: sparse,
    "compressed": lambda: lambda h: sparse(h, torch.sparse_csr),
    "jagged": lambda: jagged,
    "clipped": lambda: Clipped(WIDE, WIDE),
    "scripted": lambda: lambda h, scripted=torch.jit.script(gated): scripted(h),  # noqa: B008
}


@pytest.mark.filterwarnings("ignore:.*(beta state|is deprecated|over its budget)")
@pytest.mark.parametrize("name", MIDDLES)
def test_each_is_replayed_with_plain_trainings_numbers(name):
    def make():
        return stack(MIDDLES[name]())

    for _ in range(3):
        one_step(make())  # TorchScript's executor changes its graph over its first calls
    assert_same_as_plain(make, steps=5)
    assert share_held(make) < 0.2
    one_step(model := relight.enable(make(), "min"))
    rows = relight.report(model).to_dict()["rows"]
    assert not any("second time" in note for row in rows for note in row["notes"])


def test_a_tensor_of_zeros_is_never_read_from_its_storage():
    """Autograd's own zeros, as for a missing tangent, have a storage with a size and no memory."""
    zeros = torch._efficientzerotensor(ROWS, WIDE)
    assert_same_as_plain(lambda: stack(lambda h: torch.addcmul(h, h, zeros).sin() + h * zeros[:1]))
