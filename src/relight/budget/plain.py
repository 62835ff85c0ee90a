"""One block that ran with no tape: what autograd holds for it, on the ledger and on the host."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import ReferenceType, ref

from torch import Tensor

from relight.budget.intervals import BACKWARD
from relight.budget.log import BlockLog
from relight.budget.offload import LEAST_BYTES, Cargo
from relight.budget.step import Step
from relight.compat import private
from relight.replay.saved import modified_in_place
from relight.values.host import HostCopy
from relight.values.kinds import is_dense, tensors_in
from relight.values.views import geometry_of, view
from relight.values.weights import is_weight


class _Handle:
    """What autograd holds in place of a tensor that it had saved."""

    def __init__(self, tensor: Tensor) -> None:
        self.original, self.version, self.geometry = (
            ref(tensor),
            tensor._version,
            geometry_of(tensor),
        )
        self.tensor: Tensor | None = tensor.detach()
        self.on_host: HostCopy | None = None


def _unpack(handle: _Handle) -> Tensor:
    if handle.on_host is not None:
        return view(handle.on_host.fetch(), handle.geometry)
    original = handle.original()  # somebody may have given it other data
    tensor = handle.tensor if original is None else original
    assert tensor is not None
    if tensor._version != handle.version:
        raise modified_in_place(tensor._version, handle.version, "a block")
    return tensor


class PlainBlock:
    """It is a hook on the node of the block's result, and so lives just as long as the graph."""

    def __init__(self, step: Step, log: BlockLog, node: Any, since: int, nbytes: int) -> None:
        """The block's nodes have the numbers from `since` on, and are expected to hold `nbytes`."""
        self._step, self._log, self._since = step, log, since
        # To hold `node` itself would make a cycle. The next block looks at that one.
        self._nodes = [following for following, _ in node.next_functions]
        self._storages: list[list[ReferenceType[_Handle]]] = []
        self._copies: list[ReferenceType[HostCopy]] = []
        self.work: int | None = None  # of its backward, unless there is room for anything
        node.register_prehook(self)
        step.ledger.count(self, nbytes)
        step.ledger.waiting.add(self)
        if step.offloads:
            step.ledger.shipping.add(self)

    def measure(self, results: Any) -> int:
        """Counts what it really holds, in place of the estimate. Gives that."""
        nodes = [each.grad_fn for each in private.tree_leaves(results) if isinstance(each, Tensor)]
        self._step.ledger.forget(self)
        before = self._step.ledger.counted
        self._count([each[3] for each in private.saved_by_nodes(nodes, self._since)])
        return self._step.ledger.counted - before

    def _count(self, saved: list[Tensor]) -> None:
        ledger, is_resident = self._step.ledger, self._step.books.inventory.is_resident
        ledger.forget(self)
        for tensor in tensors_in([each for each in saved if not is_weight(each)]):
            if tensor.device == ledger.device and not is_resident(tensor.untyped_storage()):
                ledger.count_storage(tensor)

    def _take_over(self) -> None:
        """From now on autograd holds handles, and they hold the large tensors."""
        found, self._nodes = list(private.saved_by_nodes(self._nodes, self._since)), []
        self._count([each[3] for each in found])
        by_storage: dict[int, list[ReferenceType[_Handle]]] = {}
        for node, name, record, tensor in found:
            # A Function may look at what hangs on a tensor.
            is_usual = type(tensor) is Tensor and is_dense(tensor) and not vars(tensor)
            if (
                is_usual
                and not is_weight(tensor)
                and tensor.untyped_storage().nbytes() >= LEAST_BYTES
            ):
                handle = _Handle(tensor)
                if private.put_hooks_on(node, name, record, tensor, handle, _unpack):
                    by_storage.setdefault(private.storage_address(tensor), []).append(ref(handle))
        self._storages = list(by_storage.values())

    def cargo(self) -> Iterator[Cargo]:
        if self._nodes:
            self._take_over()
        for references in self._storages:
            handles = [x for each in references if (x := each()) and x.tensor is not None]
            tensors = [
                x.tensor for x in handles if x.tensor is not None and x.tensor._version == x.version
            ]
            if tensors and private.storage_users(tensors[0].untyped_storage()) == len(
                tensors
            ) == len(handles):
                yield tensors[0], partial(self._has_sent, handles)

    def _has_sent(self, handles: list[_Handle], copy: HostCopy) -> None:
        for handle in handles:
            handle.tensor, handle.on_host = None, copy
        self._copies.append(ref(copy))
        self._log.offloaded_bytes += copy.nbytes

    def copies(self) -> list[HostCopy]:
        return [copy for each in self._copies if (copy := each())]

    def __call__(self, _: Any) -> None:
        """Backward has come to the block."""
        step, ledger, log = self._step.present(), self._step.ledger, self._log
        step.backward_begins()
        with private.without_torch_function():
            if self.work is not None or ledger.shipping.sent:
                step.intervals.arrive(BACKWARD, log.name, log.input_bytes, learns=False)
                step.bring_back(self)
                step.make_room(need := self.work or 0)
                ledger.shipping.fetch_ahead(step.backward_limit - ledger.used - need)
            elif self._step.offloads:
                ledger.shipping.backward_reaches(self)
        if not private.backward_keeps_graph():
            self._nodes = []
            ledger.forget(self)
            ledger.waiting.discard(self)
        elif self._step.offloads:
            private.after_backward(partial(ledger.shipping.add, self))


private.hide_from_dynamo(_unpack)
