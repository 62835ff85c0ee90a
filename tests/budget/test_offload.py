"""A CPU stands in for the device. Later steps reuse the host's buffers, which so go uncounted."""

import pytest
import torch
from support import WIDTH, assert_same_as_plain, held_bytes, one_step, peak, stack

import relight
from relight.budget import offload
from relight.model.forward import manager_of
from relight.plan import transfers
from relight.values.host import HostLink

pytestmark = pytest.mark.filterwarnings("ignore:.*offload=True does nothing")
ROWS = 2048
INPUT_BYTES = 4 * ROWS * WIDTH


@pytest.fixture(autouse=True)
def offloads_on_a_cpu(monkeypatch):
    monkeypatch.setattr(offload, "DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(transfers, "_LARGEST_BUFFER", 3 * INPUT_BYTES // 8)


def forward(model, trains_input=False):
    return model(torch.randn(ROWS, WIDTH, requires_grad=trains_input)).sum()


@pytest.mark.filterwarnings("ignore:.*over its budget")  # the gauge counts a new buffer here
@pytest.mark.parametrize("trains_input", [False, True])
def test_the_numbers_are_the_same(trains_input):
    def step(model):
        loss = forward(model, trains_input) * forward(model, trains_input)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    assert_same_as_plain(lambda: stack(depth=3), step, ["min", 60 * INPUT_BYTES], offload=True)


def test_an_input_may_be_overwritten_once_its_block_has_run():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return super().forward(2 * x).tanh()

    def step(model):
        loss = model(x := torch.randn(ROWS, WIDTH)).sum()
        x.zero_()
        loss.backward()

    def make():
        return torch.nn.Sequential(*[Doubling(WIDTH, WIDTH) for _ in range(3)])

    assert_same_as_plain(make, step, ["min"], offload=True)


def test_at_the_floor_no_input_stays_and_the_depth_costs_nothing():
    peaks = []
    for depth in (1, 5):
        model = relight.enable(stack(depth=depth), "min", offload=True, blocks=type(stack()[0]))
        forward(model).backward()
        assert held_bytes(lambda m=model: forward(m)) < INPUT_BYTES / 4
        peaks.append(peak(lambda m=model: forward(m).backward()))
    assert peaks[1] < peaks[0] + 1.25 * INPUT_BYTES  # the gradient that a later block passes on


def test_the_last_input_stays_if_there_is_room():
    model = relight.enable(stack(depth=8), 90 * INPUT_BYTES, offload=True)
    for _ in range(3):
        forward(model).backward()
    sent = [each.offloaded_bytes for each in manager_of(model).books.logbook.last.entries]
    assert sent[0]
    assert not sent[-1]


def test_what_the_host_has_no_room_for_stays(monkeypatch):
    link = HostLink(
        torch.device("cpu"), cap=2 * transfers.page_locked_bytes(INPUT_BYTES) + INPUT_BYTES
    )
    monkeypatch.setattr(offload, "link_of", lambda _: link)
    assert_same_as_plain(stack, lambda model: forward(model).backward(), ["min"], offload=True)
    assert 0 < sum(each.nbytes for each in link.buffers.values()) <= link.book.cap
    assert sorted(link.book.free) == sorted(link.buffers)


def test_offloading_moves_parcels_in_the_scheduled_order(monkeypatch):
    monkeypatch.setattr(offload, "_LEAST_BYTES", 1)

    assert_same_as_plain(lambda: stack(torch.nn.Dropout(0.2)), offload=True)

    ways, copy = [], HostLink.copy
    link = offload.link_of(torch.device("cpu"))

    def noting(self, pairs):
        ((target, _),) = pairs = list(pairs)
        ways.append("out" if any(target._base is b for b in link.buffers.values()) else "back")
        return copy(self, pairs)

    monkeypatch.setattr(HostLink, "copy", noting)

    def order(budget):
        model = relight.enable(stack(), budget, offload=True)
        for place, block in enumerate(model):
            block.register_full_backward_hook(lambda *_, place=place: ways.append(place))
        one_step(model)
        ways.clear()
        one_step(model)
        return ways

    buffers = len(link.buffers)
    assert order("min") == ["out"] * 6 + [x for place in range(5, -1, -1) for x in ("back", place)]
    assert len(link.buffers) == buffers
    assert next(each for each in order(200_000) if each != "out") == "back"  # with room, ahead
