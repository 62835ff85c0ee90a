"""What the steps of one model share."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from relight.budget.corrections import Corrections
from relight.budget.inventory import Inventory
from relight.budget.log import Logbook
from relight.budget.options import Options
from relight.errors import Warner
from relight.values.arming import StorageRef


class Gradients(NamedTuple):
    """Those that a step made, and that were still there at its end."""

    nbytes: int
    weights: int  # how many were trained
    storages: list[StorageRef]


class Lessons:
    """What a model's earlier steps have shown about its memory."""

    def __init__(self) -> None:
        self.by_device: defaultdict[torch.device, Corrections] = defaultdict(Corrections)
        self.gradients: dict[torch.device, Gradients] = {}
        self.steps_to_follow = 1
        self.most_forwards = 1  # before one backward
        self.largest_pass = 0, 0  # without gradients: its input's elements, and its peak
        self.is_irregular = False  # a graph has outlived a backward, or a block has run one
        self.weights_move = False  # between forward and backward, as when blocks are swapped
        self.plain_blocks_stay = False  # on the device, although there is a host to go to


class Books:
    def __init__(self, options: Options) -> None:
        self.options, self.warner = options, Warner()
        self.inventory, self.lessons, self.logbook = Inventory(), Lessons(), Logbook()
        self.block_count = 0
        self.priced_for = ""  # the type of device that `relight plan` answers for
        self.steps: dict[torch.device, Any] = {}  # the present `Step` of each
        self.devices: dict[str, torch.device] = {}  # where each block last ran
        self._counts: Counter[torch.device] = Counter()

    def left_out(self, topic: str, message: str) -> None:
        """Warns of an option that does not apply, unless `fast` has left that choice to relight."""
        if not self.options.fast:
            self.warner.once(topic, message)

    def runs_on(self, name: str, device: torch.device) -> None:
        if self.devices.get(name) != device:
            self.devices[name] = device
            self._counts = Counter(self.devices.values())

    def blocks_on(self, device: torch.device) -> int:
        """Counts the blocks on `device`. One that has not run yet counts on every device."""
        if len(self._counts) < 2:
            return self.block_count
        return self.block_count - len(self.devices) + self._counts[device]
