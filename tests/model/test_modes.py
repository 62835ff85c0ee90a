"""The choice of a block's mode, on plain data."""

import pytest

from relight.model.modes import Mode, Situation, choose_mode


@pytest.mark.parametrize(
    ("known", "mode"),
    [
        (Situation(), Mode.TAPED),
        (Situation(is_inside=True, failure="a probe"), Mode.INSIDE),
        (Situation(failure="a probe", has_room=True), Mode.STOCK),
        (Situation(device_type="xpu"), Mode.STOCK),
        (Situation(obstacle="a transform", device_type="xpu"), Mode.BARE),
        (Situation(is_frozen=True, obstacle="a transform"), Mode.FROZEN),
        (Situation(is_booked=True), Mode.PLAIN),
        (Situation(has_room=True), Mode.PLAIN),
    ],
)
def test_one_function_chooses(known, mode):
    assert choose_mode(known).mode is mode
