"""What the steps of one model share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from relight.budget.inventory import Inventory
from relight.budget.lessons import Lessons
from relight.budget.log import Logbook
from relight.budget.options import Options
from relight.errors import Warner


@dataclass(slots=True)
class Books:
    options: Options
    inventory: Inventory
    lessons: Lessons
    logbook: Logbook
    warner: Warner
    block_count: int = 0
    priced_for: str = ""  # the type of device that `relight plan` answers for
    steps: dict[torch.device, Any] = field(default_factory=dict)  # the present `Step` of each
    devices: dict[str, torch.device] = field(default_factory=dict)  # where each block last ran
    _counts: Counter[torch.device] = field(default_factory=Counter)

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
