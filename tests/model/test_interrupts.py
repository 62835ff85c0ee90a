"""Ctrl-C, wherever it lands."""

import random
import sys
from contextlib import suppress

import pytest
import torch
from support import loss_of, stack
from torch import nn

import relight
from relight.compat import private, settings

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def gradients(model):
    torch.manual_seed(0)
    model.zero_grad()
    with torch.autocast("cpu"):
        loss = loss_of(model, 8)
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def places_in(step, interrupt_at=None):
    """Python raises it as a function begins, or as a call of C returns."""
    seen = []

    def note(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(
            relight.__path__[0]
        ):
            seen.append(place := (frame.f_code.co_filename, frame.f_lineno, event))
            if place == interrupt_at:
                sys.setprofile(None)
                raise KeyboardInterrupt

    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return sorted(set(seen))


def state_of_torch():
    hooks, modes = private.top_saved_hooks(), private.function_modes()
    return hooks, modes, settings.all_settings(), torch.is_autocast_cache_enabled()


def test_torch_is_left_as_it_was_and_training_goes_on():
    plain = stack(nn.Dropout(0.1), depth=2)
    want, before = gradients(plain), state_of_torch()
    model = relight.enable(plain, "min")
    places = [places_in(lambda: gradients(model)) for _ in range(5)][-1]
    delicate = [
        each for each in places if each[0].endswith(("guard.py", "recorder.py", "settings.py"))
    ]
    for place in delicate + random.Random(0).sample(places, 60):
        with suppress(KeyboardInterrupt):
            places_in(lambda: gradients(model), place)
        assert state_of_torch() == before, place
        assert torch.equal(gradients(model), want), place
        assert relight.trace.recorder.current.recorder is None
