"""The budget's decisions, on numbers alone."""

import math

import pytest
import torch

from relight.budget import policy
from relight.budget.ledger import Ledger
from relight.budget.policy import Memory, Offer, Option


class Holder:
    """Stands for a tape with one step down for each price, the last one first."""

    def __init__(self, ledger, name, prices, gone):
        self.ledger, self.name, self.prices, self.gone = ledger, name, prices, gone
        ledger.counted += 10 * len(prices)
        ledger.offer(self)

    def offer(self, age):
        return Offer(self.prices[-1], 10, age) if self.prices else None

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


def test_rungs_are_tried_from_the_top_and_a_longer_input_counts_squared():
    options = list(policy.rungs_to_aim_at([10, 20], scale=2, forward_seconds=3, input_bytes=6))
    assert options == [Option(1, 80, 1), Option(0, 40, 1)]


def test_staging_is_offered_only_where_it_saves_memory():
    assert policy.whole_or_staged(100, 100, 1.0) == [Option(False, 100, math.inf)]
    whole, staged = policy.whole_or_staged(100, 60, 2.0)
    assert (whole.dearest, staged.choice, staged.need) == (0.05, True, 60)


def test_plain_blocks_leave_room_for_a_forward_that_nobody_expects():
    assert policy.most_plain_bytes(least=10, limit=90) == 60
    assert policy.most_plain_bytes(least=50, limit=90) == 40


def test_like_blocks_aim_no_higher_than_the_first_rung_that_they_cannot_all_keep():
    assert [policy.highest_useful_rung([0, 10, 20, 30], 4, room) for room in (0, 50, 500)] == [
        0,
        2,
        3,
    ]


def test_casts_stay_in_the_room_of_the_gradients_or_in_a_small_share_of_the_budget():
    assert policy.holds_casts(10, least=20, budget=80, gradient_room=0)
    assert not policy.holds_casts(11, least=20, budget=80, gradient_room=0)
    assert not policy.holds_casts(10, least=75, budget=80, gradient_room=0)
    assert policy.holds_casts(100, least=75, budget=80, gradient_room=200)
    assert not policy.holds_casts(100, least=0, budget=0, gradient_room=200)


def test_chunks_double_until_they_are_small_and_cheaper_than_a_rebuild():
    def counts(rebuild):
        options = policy.loss_chunks(1024, 2**10, 0, 2**16, chunk_seconds=1.0, rebuild=rebuild)
        return [option.choice for option in options]

    assert counts(0.0) == [4, 8, 16]
    assert counts(math.inf) == [4, 8, 16, 32, 64, 128, 256]


def test_inputs_are_dropped_within_each_forward_alike():
    first = [policy.may_drop_input(depth, 10) for depth in range(10)]
    assert first == [policy.may_drop_input(depth, 10) for depth in range(10, 20)]
    assert sum(first) == 6 and not first[0]


@pytest.mark.parametrize(
    ("estimated", "measured", "limit"),
    [(50, 0, 100), (300, 0, 300), (300, 200, 200), (300, 80, 100), (150, 200, 150)],
)
def test_backward_may_go_over_only_as_far_as_the_step_does_anyway(estimated, measured, limit):
    assert policy.backward_limit(Memory(0, 100), estimated, measured) == limit
