"""A script's own calls of torch's checkpoint, as the blocks of one model under one budget."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from relight.budget.options import Options
from relight.budget.step import Step
from relight.compat import modules, private
from relight.model import fallbacks, regions
from relight.model.blocks import BlockWrapper, device_of
from relight.model.forward import first_tensor
from relight.model.manager import Manager
from relight.trace import recorder
from relight.values.kinds import storages_in, tensors_in
from relight.values.weights import is_weight

_MOST_BLOCKS_OF_A_KIND = 4096


class CallsManager(Manager):
    """Nobody has shown it a model, so it knows a block by its kind and its turn in the step.

    Closures and slices of a `Sequential` are new at each step, and could not stand for one.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._blocks: dict[tuple[object, int], BlockWrapper] = {}
        self._names: Counter[str] = Counter()
        self._turns: Counter[object] = Counter()
        self._most_calls = 0  # in one step that has ended
        self._counted = 0  # the step that `_turns` is of
        self._no_module = nn.Module()
        self.may_own_casts = False  # it cannot tell which weights are used outside the calls too

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        used = modules_near(function, args)
        module = used[0] if used else next(modules.running_modules(), self._no_module)
        kind = type(module), regions.code_of(function)
        self.books.inventory.add(used or [module])
        step = self.account.step(device_of(module, first_tensor((args, kwargs))), kind)
        if self.books.logbook.steps != self._counted:
            self._begin(step, list(tensors_in((args, kwargs))))
        key = kind, self._turns[kind] % _MOST_BLOCKS_OF_A_KIND
        self._turns[kind] += 1
        calls = self._turns.total()
        # Past all that earlier steps have shown, one more is expected.
        self.books.block_count = self._most_calls if calls <= self._most_calls else calls + 1
        if (block := self._blocks.get(key)) is None:
            name = type(module).__name__ if used else getattr(function, "__name__", "function")
            block = self._blocks[key] = BlockWrapper(self, f"{name}.{self._names[name]}")
            self._names[name] += 1
        return block.run(module, function, args, kwargs)

    def _begin(self, step: Step, inputs: list[Tensor]) -> None:
        """Starts the step, and counts the work before it from the inputs' graph."""
        inventory, self._counted = self.books.inventory, self.books.logbook.steps
        self._most_calls = max(self._most_calls, self._turns.total())
        self._turns.clear()
        inventory.add(list(modules.running_modules())[-1:])
        saved = [each for each in private.saved_on_the_way_to(inputs) if not is_weight(each)]
        for storage in storages_in(saved):
            if storage.device == step.ledger.device and not inventory.is_resident(storage):
                step.ledger.count(storage, storage.nbytes())


def modules_near(function: Any, args: Any) -> list[nn.Module]:
    near = regions.near(function, args)
    listed = [each for items in near if type(items) in (list, tuple) for each in items]
    return [each for each in (*near, *listed) if isinstance(each, nn.Module)]


def is_torchs(function: Any) -> bool:
    """Whether this call is not the script's to give: it is a part of something that has begun."""
    current = recorder.current
    is_busy = current.recorder is not None or current.off
    return is_busy or private.backward_id() >= 0 or fallbacks.is_fallback(function)


def obstacle() -> str:
    if private.top_saved_hooks() is not None:
        return "saved-tensor hooks, such as those that offload, would not see what a tape holds"
    return fallbacks.obstacle()
