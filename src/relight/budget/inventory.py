"""The tensors that belong to a model, and not to its steps."""

from collections.abc import Iterable, Iterator
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor, UntypedStorage, nn

_DEPTH = 3


class Inventory:
    """Lists a model's weights and buffers. That takes milliseconds, so it is redone on request."""

    def __init__(self) -> None:
        self.modules: WeakSet[nn.Module] = WeakSet()  # every one that is wrapped
        self.shared_weights: set[int] = set()  # by id, those of leaves outside the blocks
        self.cast_bytes = 0  # of autocast's copies of the other weights
        self._parameters: list[ReferenceType[Tensor]] | None = None
        self._buffers: set[ReferenceType[UntypedStorage]] = set()

    def add(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self.modules:
                self.modules.add(module)
                self._parameters = None

    def look_again(self) -> None:
        modules = list(self.modules)
        found = {id(p): p for module in modules for p in module.parameters()}
        self._parameters = list(map(ref, found.values()))
        buffers = [b for module in modules for b in module.buffers() if b.layout is torch.strided]
        buffers += [x for each in found.values() for x in _hanging_on(each, _DEPTH)]
        self._buffers = {ref(each.untyped_storage()) for each in buffers}
        leaves = [each for each in modules if next(each.children(), None) is None]
        self.shared_weights = {id(p) for each in leaves for p in each.parameters()}
        own = [each for key, each in found.items() if key not in self.shared_weights]
        cast = [p for p in own if p.requires_grad and p.dtype is torch.float32]
        # ZeRO-3 leaves a weight no elements between its uses, and a lazy one has none yet.
        known = [p for p in cast if not nn.parameter.is_lazy(p)]
        self.cast_bytes = 2 * sum(getattr(p, "ds_numel", 0) or p.numel() for p in known)

    def parameters(self) -> list[Tensor]:
        if self._parameters is None:
            self.look_again()
        return [found for each in self._parameters or () if (found := each()) is not None]

    def trained(self) -> list[Tensor]:
        return [each for each in self.parameters() if each.requires_grad]

    def is_resident(self, storage: UntypedStorage) -> bool:
        if self._parameters is None:
            self.look_again()
        return ref(storage) in self._buffers


def _hanging_on(owner: object, depth: int) -> Iterator[Tensor]:
    """Finds the tensors among an object's attributes, such as a quantised weight's scales."""
    for each in getattr(owner, "__dict__", {}).values():
        if type(each) is Tensor and each.layout is torch.strided:
            yield each
        elif depth > 1 and not isinstance(each, nn.Module | type):
            yield from _hanging_on(each, depth - 1)
