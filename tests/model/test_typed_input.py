"""Settings that are valid, and probably not what was meant."""

import copy

import psutil
import pytest
from support import causal_model, one_step, stack

import relight
from relight.model.forward import manager_of


@pytest.mark.parametrize("typed", [24, 24.0, " 24 "])
def test_a_bare_small_number_stays_bytes_and_warns(typed):
    with pytest.warns(relight.RelightWarning, match='24 bytes.*"24GiB"'):
        model = relight.enable(stack(), typed)
    assert manager_of(model).options.budget == 24
    relight.enable(model, "24 bytes")


def test_a_percentage_is_that_share_of_the_device():
    model = copy.deepcopy(relight.enable(stack(), "12.5 %"))
    one_step(model)
    facts = relight.report(model).to_dict()
    assert (facts["budget"], facts["budget_bytes"]) == ("12.5%", psutil.virtual_memory().total // 8)


@pytest.mark.parametrize("typed", [0.8, ".8"])
def test_a_bare_fraction_is_shown_both_forms(typed):
    with pytest.raises(ValueError, match=r'"80%".*\.8GiB"'):
        relight.enable(stack(), typed)


def test_a_budget_larger_than_the_device_says_so_once():
    with pytest.warns(relight.RelightWarning, match="is free.*not the card's size") as caught:
        one_step(relight.enable(stack(), 2 * psutil.virtual_memory().total))
    assert len(caught) == 1


def test_a_second_call_warns_of_the_option_that_it_turns_off_unasked():
    model = relight.enable(causal_model(), "min", chunk_loss=True)
    with pytest.warns(relight.RelightWarning, match="turns off chunk_loss.*chunk_loss=True"):
        relight.enable(model, "1MiB")
    assert manager_of(model).options.chunk_loss is False
    relight.enable(model, "min", chunk_loss=True)
    relight.enable(model, "min", chunk_loss=False)
    relight.enable(model, "1MiB")
