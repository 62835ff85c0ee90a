"""What a model's earlier steps have shown about its memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from relight.budget.corrections import Corrections, Junction
from relight.values.arming import StorageRef


class LateWork(NamedTuple):
    """The interval outside the blocks that took the most, such as the loss."""

    junction: Junction
    size: int
    sizes: dict[str, int]  # of each block's input at that time


class Gradients(NamedTuple):
    """Those that a step made, and that were still there at its end."""

    nbytes: int
    weights: int  # how many were trained
    storages: list[StorageRef]


@dataclass(slots=True)
class DeviceLessons:
    corrections: Corrections = field(default_factory=Corrections)
    late_work: LateWork | None = None
    input_bytes: int = 0  # of the last step's first block
    unavoidable: int = 0  # a peak at the floor that was set by work outside the blocks
    first_block: str = ""
    bytes_per_item: float = 0.0  # of that input, for each element of what the step began with


@dataclass(slots=True)
class Lessons:
    by_device: dict[torch.device, DeviceLessons] = field(default_factory=dict)
    gradients: dict[torch.device, Gradients] = field(default_factory=dict)
    steps_to_follow: int = 1
    most_forwards: int = 1  # before one backward
    largest_pass: tuple[int, int] = 0, 0  # without gradients: its input's elements, and its peak
    is_irregular: bool = False  # a graph has outlived a backward, or a block has run one
    weights_move: bool = False  # between forward and backward, as when blocks are swapped
    plain_blocks_stay: bool = False  # on the device, although there is a host to go to
