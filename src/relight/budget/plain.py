"""One block that ran with no tape: what autograd holds for it, on the ledger and on the host."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import ReferenceType, ref

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from relight.budget.intervals import BACKWARD
from relight.budget.log import BlockLog
from relight.budget.offload import Cargo
from relight.budget.step import Step
from relight.compat import private
from relight.compat.private import has_notes
from relight.errors import modified_in_place
from relight.values.host import HostCopy
from relight.values.kinds import is_dense, tensors_in
from relight.values.views import geometry_of
from relight.values.weights import is_weight


class _Handle:
    """What autograd holds in place of a tensor that it had saved."""

    def __init__(self, tensor: Tensor) -> None:
        self.original, self.version = ref(tensor), tensor._version
        self.geometry = geometry_of(tensor)
        self.tensor: Tensor | None = tensor.detach()
        self.on_host: HostCopy | None = None

    def is_as_saved(self) -> bool:
        return self.tensor is not None and self.tensor._version == self.version


def _unpack(handle: _Handle) -> Tensor:
    if handle.on_host is not None:
        return handle.on_host.as_saved(handle.geometry)
    original = handle.original()  # somebody may have given it other data
    tensor = handle.tensor if original is None else original
    assert tensor is not None
    if tensor._version != handle.version:
        raise modified_in_place(tensor._version, handle.version, "a block")
    return tensor


class PlainBlock:
    """Books a plain block. As a hook on its result's node, it lives as long as the graph."""

    def __init__(self, step: Step, log: BlockLog, node: Any, since: int, nbytes: int) -> None:
        """The block's nodes have the numbers from `since` on, and are expected to hold `nbytes`."""
        self._step, self._log, self._since = step, log, since
        # To hold `node` itself would make a cycle, and only a Function's has weak references.
        self._nodes = [following for following, _ in node.next_functions]
        self._last = ref(node) if isinstance(node, BackwardCFunction) else lambda: None
        self._storages: list[list[ReferenceType[_Handle]]] = []
        self._copies: list[ReferenceType[HostCopy]] = []
        self._least = math.inf  # bytes of the smallest storages that it has taken over
        self.work: int | None = None  # of its backward, unless there is room for anything
        node.register_prehook(self)
        step.ledger.count(self, nbytes)
        step.ledger.waiting.add(self)
        if step.offloads:
            step.ledger.shipping.add(self)

    def measure(self, results: Any) -> int:
        """Counts what it really holds, in place of the estimate. Gives that."""
        nodes = [each.grad_fn for each in private.tree_leaves(results) if isinstance(each, Tensor)]
        ledger, is_resident = self._step.ledger, self._step.books.inventory.is_resident
        ledger.forget(self)
        before, saved = ledger.counted, private.saved_by_nodes(nodes, self._since)
        for tensor in tensors_in([each[3] for each in saved if not is_weight(each[3])]):
            if tensor.device == ledger.device and not is_resident(tensor.untyped_storage()):
                ledger.count_storage(tensor)
        return ledger.counted - before

    def _take_over(self, least: float) -> None:
        """Gives autograd handles in place of its saved tensors of `least` bytes or more."""
        ledger, is_resident = self._step.ledger, self._step.books.inventory.is_resident
        self._least = least

        def can_leave(tensor: Tensor) -> bool:
            if type(tensor) is not Tensor or is_weight(tensor) or not is_dense(tensor):
                return False
            storage = tensor.untyped_storage()
            # A Function may look at what hangs on a tensor.
            return storage.nbytes() >= least and not (has_notes(tensor) or is_resident(storage))

        by_storage: dict[int, list[ReferenceType[_Handle]]] = {}
        before, nodes = ledger.counted, [self._last(), *self._nodes]
        found = [each for each in private.saved_by_nodes(nodes, self._since) if can_leave(each[3])]
        # One that has been written must go on failing. Look before any hook is put on.
        written = {(node, name) for node, name, _, tensor in found if tensor._version}
        failing = {each for each in written if not private.are_as_saved(*each)}
        for node, name, record, tensor in found:
            if tensor._version and (node, name) in failing:
                continue
            handle, storage = _Handle(tensor), tensor.untyped_storage()
            if record.unpack_hook is None and private.put_hooks_on(record, handle, _unpack):
                by_storage.setdefault(id(storage), []).append(ref(handle))
                ledger.count(storage, storage.nbytes() * (tensor.device == ledger.device))
        ledger.refund(self, ledger.counted - before)
        self._storages += by_storage.values()

    def cargo(self, least: float) -> Iterator[Cargo]:
        if 2 * least < self._least:
            self._take_over(least)
        for references in self._storages:
            handles = [x for each in references if (x := each())]
            tensors = [x.tensor for x in handles if x.tensor is not None and x.is_as_saved()]
            users = private.storage_users(tensors[0].untyped_storage()) if tensors else -1
            if users == len(tensors) == len(handles):
                yield tensors[0], partial(self._has_sent, handles)
            elif handles and (copy := handles[0].on_host) and (back := copy.idle()) is not None:
                yield back, partial(self._has_sent, handles)

    def _has_sent(self, handles: list[_Handle], copy: HostCopy) -> None:
        for handle in handles:
            handle.tensor, handle.on_host = None, copy
        self._copies.append(ref(copy))
        self._log.offloaded_bytes += copy.nbytes

    def copies(self) -> list[HostCopy]:
        return [copy for each in self._copies if (copy := each())]

    def __call__(self, _: Any) -> None:
        """Makes room and fetches what has left, when backward comes to the block."""
        step, ledger, log = self._step.present(), self._step.ledger, self._log
        step.backward_begins()
        with private.without_torch_function():
            if self.work is not None or ledger.shipping.sent:
                step.intervals.arrive(BACKWARD, log.name, log.input_bytes, learns=False)
                step.bring_back(self)
                step.make_room(need := self.work or 0)
                step.fetch_ahead(need)
            else:
                step.intervals.pass_by(log.name, BACKWARD)
                ledger.shipping.backward_reaches(self)
            step.mind_holes(self.work or log.work, log)
        if not private.backward_keeps_graph():
            self._nodes = []
            ledger.forget(self)
            ledger.waiting.discard(self)
        elif self._step.offloads:
            with private.without_torch_function():
                for copy in [each for each in self.copies() if each.on_device is not None]:
                    copy.fetch()  # so that it can leave once more, even if nothing reads it now
            ledger.shipping.add(self)


private.hide_from_dynamo(_unpack)
