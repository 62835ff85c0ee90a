"""The choice of a block's mode, on plain data."""

import pytest

from relight.budget.policy import Memory
from relight.model.modes import Mode, Prospect, Situation, choose_mode

ROOM = Prospect(held=30, need=40, least=20, memory=Memory(used=50, limit=100), cheap=0)


@pytest.mark.parametrize(
    ("known", "mode"),
    [
        (Situation(), Mode.TAPED),
        (Situation(is_inside=True, failure="a probe"), Mode.INSIDE),
        (Situation(failure="a probe", prospect=ROOM), Mode.STOCK),
        (Situation(device_type="xpu"), Mode.STOCK),
        (Situation(obstacle="a transform", device_type="xpu"), Mode.BARE),
        (Situation(is_frozen=True, obstacle="a transform"), Mode.FROZEN),
        (Situation(is_booked=True), Mode.PLAIN),
        (Situation(prospect=ROOM), Mode.PLAIN),
        (Situation(prospect=ROOM._replace(need=60)), Mode.TAPED),
        (Situation(prospect=ROOM._replace(need=60, cheap=10)), Mode.PLAIN),
        (Situation(prospect=ROOM._replace(least=80)), Mode.TAPED),
    ],
)
def test_one_function_chooses(known, mode):
    assert choose_mode(known).mode is mode
