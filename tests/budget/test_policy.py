"""The budget's decisions, on numbers alone."""

import math

import pytest
import torch

from relight.budget import policy
from relight.budget.ledger import Ledger
from relight.budget.policy import Option


class Holder:
    """Stands for a tape with one step down for each price, the last one first."""

    def __init__(self, ledger, name, prices, gone):
        self.ledger, self.name, self.prices, self.gone = ledger, name, prices, gone
        ledger.counted += 10 * len(prices)
        ledger.offer(self)

    def price(self):
        return self.prices[-1] if self.prices else None

    def step_down(self):
        self.gone.append((self.name, self.prices.pop()))
        self.ledger.counted -= 10


@pytest.fixture
def filled():
    ledger, gone = Ledger(torch.device("meta")), []
    holders = [Holder(ledger, name, [9, 2], gone) for name in "ab"]
    return ledger, gone, [*holders, Holder(ledger, "c", [5, 1], gone)]


def test_the_cheapest_goes_first_and_among_equals_the_earliest(filled):
    ledger, gone, _ = filled
    assert ledger.evict(40, limit=60)
    assert gone == [("c", 1), ("a", 2), ("b", 2), ("c", 5)]


def test_an_option_is_passed_over_if_its_room_costs_too_much(filled):
    ledger, gone, _ = filled
    options = [Option(1, 50, dearest=3), Option(2, 30, dearest=3), Option(3, 0)]
    assert ledger.first_that_fits(options, limit=60).choice == 2
    assert max(price for _, price in gone) == 2


def test_rungs_are_tried_from_the_top_and_each_pushes_out_only_what_is_worth_less():
    options = list(policy.rungs_to_aim_at([10, 20], prices=[0, 3], growth=2))
    assert options == [Option(1, 40, 3), Option(0, 20, 0)]


def test_staging_is_offered_only_where_it_saves_memory():
    assert policy.whole_or_staged(100, 100, 1.0) == [Option(False, 100, math.inf)]
    whole, staged = policy.whole_or_staged(100, 60, 2.0)
    assert (whole.dearest, staged.choice, staged.need) == (0.05, True, 60)


def test_plain_blocks_leave_room_for_a_forward_that_nobody_expects():
    assert policy.most_plain_bytes(least=10, limit=90) == 60
    assert policy.most_plain_bytes(least=50, limit=90) == 40
