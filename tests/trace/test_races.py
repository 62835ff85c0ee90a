"""Writes by index and atomic sums, whose threads race on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from support import WIDE, assert_same_as_plain, one_step, pinned_calls, stack

import relight
from relight.ir import indices
from relight.values import checks

pytestmark = pytest.mark.filterwarnings("ignore:.*more than twice")
ONCE, TWICE = torch.tensor([0, 2, 1]), torch.tensor([0, 1, 1])


def assigns(h, index):
    result = h * 2
    result[index] = h[:3].cos()
    return result


WRITES = {
    "__setitem__": assigns,
    "scatter": lambda h, at: h.scatter(0, at[:, None].expand(3, WIDE), h[:3].cos()),
    "index_copy": lambda h, at: h.index_copy(0, at, h[:3].cos()),
    "index_put": lambda h, at: h.index_put((at,), h[:3].cos()),
    "put": lambda h, at: h.put(at, h[0, :3].cos()),
    "max_unpool1d": lambda h, at: F.max_unpool1d(h[:, :3], at.repeat(64, 1), 62, 1),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("index", [ONCE, TWICE], ids=["once", "twice"])
def test_a_write_by_index_is_pinned_only_if_it_names_a_place_twice(name, index):
    def make():
        return stack(lambda h: WRITES[name](h, index))

    assert_same_as_plain(make, budgets=["min"])
    assert pinned_calls(make) == ({name} if index is TWICE else set())


@pytest.mark.parametrize(
    ("index", "is_twice"),
    [
        (torch.tensor([3, -1]), True),
        ((..., torch.tensor([3, -1])), False),
        ((None, ..., torch.tensor([5, -1])), True),
        (([0, 0], [1, 2]), False),
        (([0, 0], slice(None), [1, 1]), True),
        ((torch.tensor([[0], [1]]), torch.tensor([2, 2])), True),
        ((torch.eye(4, 5, dtype=torch.bool), torch.tensor([5, -1, 0, 1])), False),
        ((torch.arange(4) == 1, torch.tensor([4, -1])), True),
        (torch.ones(4, dtype=torch.bool), False),
    ],
)
def test_places_are_counted_as_torch_counts_them(index, is_twice):
    places = torch.arange(120).view(4, 5, 6)
    named = places[index].flatten()
    assert (len(named.unique()) < len(named)) is is_twice
    assert bool(indices.of_assignment((places, index, places), {})) is is_twice


@pytest.mark.parametrize("divisor", [1, 2])
def test_an_order_that_has_been_written_is_looked_at_like_any_index(divisor):
    def reorders(h):
        order = h[:, 0].argsort()
        order.data.floor_divide_(divisor)
        return torch.zeros_like(h).index_copy(0, order, h.cos())

    assert ("index_copy" in pinned_calls(lambda: stack(reorders))) is (divisor == 2)


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(checks, "can_read", lambda device: False)


def test_a_place_that_is_first_named_twice_between_audits_is_pinned_from_then_on():
    index = ONCE.clone()
    model = relight.enable(stack(lambda h: assigns(h, index)), "min")
    for _ in range(4):
        one_step(model)
    index.copy_(TWICE)
    one_step(model)
    rows = relight.report(model).to_dict()["rows"]
    assert "__setitem__" in {pin["call"] for row in rows for pin in row["pinned"]}


def test_on_a_gpu_a_small_write_by_index_is_pinned_with_no_wait(no_reading):
    def make():
        return stack(lambda h: h * assigns(h[:4, :4].clone(), ONCE).sum())

    assert_same_as_plain(make, budgets=["min"])
    assert pinned_calls(make) == {"__setitem__"}


def adds(h):
    return h.index_add(0, TWICE, h[:3].cos())


@pytest.mark.parametrize(
    ("middle", "pinned"),
    [
        (adds, set()),
        (lambda h: h.cumsum(0), set()),
        (lambda h: h * (h > 0), set()),
        (lambda h: h * ((h > 0).cumsum(0) > 2), set()),
        (lambda h: h * (adds(h).sin() > 0), {"gt"}),
        (lambda h: h * h.index_put((TWICE,), h[:3], accumulate=True).round().detach(), {"round"}),
        (lambda h: h * adds(h).argsort(), {"argsort"}),
    ],
)
def test_an_atomic_sum_is_replayed_and_a_choice_that_follows_it_is_pinned(middle, pinned):
    assert_same_as_plain(lambda: stack(middle), budgets=["min"])
    assert pinned_calls(lambda: stack(middle)) == pinned


def test_no_block_gets_an_input_that_was_rebuilt_by_an_atomic_sum():
    one_step(model := relight.enable(stack(adds), "min"))
    assert not any(
        "input dropped" in str(x["notes"]) for x in relight.report(model).to_dict()["rows"]
    )
