"""The last resort for a block that pins too much: its Python again, checked against the first run.

The second run starts from the state that the first one found, works on copies of the tensors that
it can reach, and leaves everything as it is now. A trial in forward, while the pins are still
there, shows whether it repeats the first.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any, NamedTuple
from weakref import ReferenceType, ref

import torch
from torch import Tensor, nn

from relight.compat import groups, private, settings
from relight.errors import ReplayError
from relight.ir.records import Geometry
from relight.replay.checks import checksum, differ
from relight.replay.executor import never_unpacked
from relight.replay.saved import Saved
from relight.replay.tape import Tape
from relight.trace.recorder import current
from relight.trace.tracker import RUNS_A_COLLECTIVE, WRITES_OUTSIDE
from relight.values.arming import StorageRef, own_copy
from relight.values.kinds import is_dense, storages_in, tensors_in
from relight.values.reachable import StateOfCode
from relight.values.snapshots import Snapshot, snapshot_of
from relight.values.views import geometry_of, same_bits, view, view_storage
from relight.values.weights import is_weight

OTHER_RESULTS = "it gave other numbers"
_MOST_ITEMS = 40_000  # of state, beyond which noting it would cost more than the block
_LARGEST_STATE_IN_A_WEIGHT = 2**14


class _Pack(NamedTuple):
    """One tensor that autograd saved in the first run."""

    outline: object
    saved: ReferenceType[Saved] | None  # None for a weight
    storage: StorageRef | None  # None unless it is dense
    geometry: Geometry | None


class _Guarded(NamedTuple):
    tensor: Tensor
    snapshot: Snapshot
    geometry: Geometry | None  # None if the snapshot is a copy of this very tensor


def _mendable_kernels() -> list[Any]:
    """Any custom operator may be called. One of the others says so to its tape, if it is."""
    every = private.custom_operator_kernels()
    with private.without_torch_function():
        if StateOfCode(every, most_items=_MOST_ITEMS).can_mend:
            return every
        return [each for each in every if StateOfCode([each], most_items=_MOST_ITEMS).can_mend]


class SecondRun:
    """Made just before the first run."""

    def __init__(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> None:
        self._forward = forward
        self._args, self._kwargs = _off_the_graph((args, kwargs), {})
        self._roots = [module, forward, self._args, self._kwargs]
        self._context = copy_context()
        self._roots += [*_mendable_kernels(), *self._context.values()]
        self._collectives = groups.count()
        self._settings = settings.all_settings()
        with private.without_torch_function():
            self._before = StateOfCode(self._roots, most_items=_MOST_ITEMS).with_generators()
            self._tensors = self._before.tensors
            self._versions = self._present_versions()
            self._outside = set(map(ref, storages_in(self._before.tensors)))
        self._packs: list[_Pack] = []
        self._guarded: list[_Guarded] = []
        self._results: list[Any] = []
        self._pinned: dict[int, Any] = {}  # by place among the packs
        self._slots: dict[int, ReferenceType[_Slot]] = {}

    def note(self, saved: Saved, tensor: Tensor) -> None:
        with private.without_torch_function():
            own = None if is_weight(tensor) else ref(saved)
            place = (ref(tensor.untyped_storage()), geometry_of(tensor)) if is_dense(tensor) else ()
            self._packs.append(_Pack(_outline(tensor), own, *place or (None, None)))

    def droppable_bytes(self, tape: Tape) -> int:
        pins = [tape.store.snapshots[value] for value in tape.store.causes]
        held = [(each.storage, each.nbytes) for each in pins]
        held += [(key, s.nbytes()) for key, cause in tape.outliving if cause and (s := key())]
        return tape.opaque_bytes + sum(size for key, size in held if key not in self._outside)

    def obstacle(self, tape: Tape, result: Any) -> str:
        """Why this run must stay the only one, if it must."""
        if tape.runs_once:
            return tape.runs_once
        is_sharded = any(each.sharded for each in tape.store.weights.values())
        if is_sharded or tape.fetched or tape.inner_units:
            return "it gathers weights"
        if groups.count() != self._collectives:
            return RUNS_A_COLLECTIVE
        with private.without_torch_function():
            if self._versions != self._present_versions():
                return WRITES_OUTSIDE
            after = StateOfCode(self._roots, most_items=_MOST_ITEMS)
            if not (self._before.can_mend and after.can_mend):
                return "its state cannot be put back"
            # Whatever holds such a tensor would be given another, and could not be put back.
            is_hidden = tape.let_out - set(map(ref, storages_in([result, after.tensors])))
        return "it leaves a tensor where relight cannot follow" if is_hidden else ""

    def prepare(self, result: Any) -> None:
        """Notes what a second run must start from, and what it must give."""
        with private.without_torch_function():
            for tensor in filter(_may_be_state, self._tensors):
                snapshot = snapshot_of(tensor, tensor.untyped_storage(), outside=True)
                geometry = None if snapshot.is_copy else geometry_of(tensor)
                self._guarded.append(_Guarded(tensor, snapshot, geometry))
            self._results = _checksums(result)
            for place, pack, saved in self._own_packs():
                held = saved.storage.tensor if saved.storage else None
                if held is not None and pack.geometry is not None and held.numel():
                    whole = view_storage(held.untyped_storage(), pack.geometry)
                    self._pinned[place] = checksum(whole)

    def trial(self) -> str:
        """Runs it now and holds nothing. Gives how it differs from the first run, if it does."""
        found: dict[int, Any] = {}

        def look(place: int, tensor: Tensor) -> None:
            if place in self._pinned:
                found[place] = checksum(tensor)

        try:
            return self._run(look) or self._compare(found)
        except Exception as error:
            return f"it raised {error!r}"

    def take_over(self, tape: Tape) -> None:
        """From now on, autograd gets the block's own tensors from a second run."""
        for place, pack, saved in list(self._own_packs()):
            if pack.geometry is None and saved.detour is None:
                saved.counter = None  # of a kind that is not known, this is the tensor itself
            elif saved.counter is None and saved.storage is not None:
                saved.counter = saved.storage.counter
            slot = saved.detour = _Slot(self, tape, pack)
            saved.storage, self._slots[place] = None, ref(slot)
        pins = tape.store.snapshots.items()
        tape.give_up([v for v, each in pins if each.storage not in self._outside], self._forget)

    def fill(self, tape: Tape) -> None:
        for weight in tape.store.weights.values():
            weight.now(tape.name)
        made: dict[int, Tensor] = {}

        def hold(place: int, tensor: Tensor) -> None:
            if place in self._slots:
                made[place] = tensor.detach()

        why = self._run(hold)
        with private.without_torch_function():
            why = why or self._compare({p: checksum(made[p]) for p in self._pinned})
        if why:
            raise ReplayError(
                f"relight: {tape.name} was run a second time to meet the budget, and {why}, so the "
                "gradients would be wrong. It depends on state that cannot be put back. Pass one "
                "of its tensors to relight.pin(), which makes it run only once."
            )
        for place, tensor in made.items():
            if (slot := self._slots[place]()) is not None:
                slot.tensor = tensor

    def _forget(self) -> None:
        for slot in filter(None, (each() for each in self._slots.values())):
            slot.tensor = None

    def _own_packs(self) -> Iterator[tuple[int, _Pack, Saved]]:
        for place, pack in enumerate(self._packs):
            saved = pack.saved() if pack.saved else None
            if saved is not None and pack.storage not in self._outside:
                yield place, pack, saved

    def _present_versions(self) -> list[int]:
        return [each._version for each in self._tensors if not each.is_inference()]

    def _compare(self, found: dict[int, Any]) -> str:
        differs = any(differ(first, found[place]) for place, first in self._pinned.items())
        return "it saved other numbers" if differs else ""

    def _run(self, saves: Callable[[int, Tensor], None]) -> str:
        outlines: list[object] = []

        def pack(tensor: Tensor) -> None:
            with private.without_torch_function():
                outlines.append(_outline(tensor))
                saves(len(outlines) - 1, tensor)

        with self._as_before() as stand_ins:
            with torch.autograd.graph.saved_tensors_hooks(pack, never_unpacked):
                result = self._context.copy().run(self._forward, *self._args, **self._kwargs)
            with private.without_torch_function():
                results = _checksums(result)
                if not all(_is_same(*pair) for pair in stand_ins):
                    return "it wrote outside state"
        if outlines != [each.outline for each in self._packs]:
            return "it made other calls"
        if len(results) != len(self._results) or any(map(differ, self._results, results)):
            return OTHER_RESULTS
        return ""

    @contextmanager
    def _as_before(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Gives each tensor that works on a copy, with the values that it started from."""
        with settings.LOCK, ExitStack() as undo:
            undo.enter_context(private.without_dispatch_modes())
            with private.without_torch_function():
                undo.callback(self._before.again().mend)
                self._before.mend()
                stand_ins = []
                for tensor, snapshot, geometry in self._guarded:
                    if (held := snapshot.tensor) is not None:
                        held = held if geometry is None else view(held, geometry)
                        undo.callback(_repoint, tensor, tensor.detach())
                        _repoint(tensor, own_copy(held))
                        stand_ins.append((tensor, held))
            undo.enter_context(settings.Switcher()).set(self._settings)
            undo.callback(setattr, current, "again", current.again)
            current.again = True
            yield stand_ins


class _Slot:
    """Gives autograd one tensor back. It dies with autograd's claim on that tensor."""

    def __init__(self, run: SecondRun, tape: Tape, pack: _Pack) -> None:
        self.run, self.tape, self.pack = run, tape, pack
        self.tensor: Tensor | None = None

    def __call__(self) -> Tensor | None:
        _, _, key, geometry = self.pack
        if key and geometry and (storage := key()) is not None:
            return view_storage(storage, geometry)  # as plain autograd would read it now
        self.tape.enter_backward()
        if self.tensor is None:
            self.run.fill(self.tape)
        return self.tensor


def _off_the_graph(item: Any, aliases: dict[int, Tensor]) -> Any:
    """So that a hook which the block puts on its input is not put there twice."""
    if isinstance(item, Tensor) and item.requires_grad and not isinstance(item, nn.Parameter):
        if id(item) not in aliases:
            aliases[id(item)] = item.detach().requires_grad_()
            vars(aliases[id(item)]).update(vars(item))
        return aliases[id(item)]
    if type(item) is dict:
        return {key: _off_the_graph(each, aliases) for key, each in item.items()}
    is_sequence = type(item) in (list, tuple)
    return type(item)([_off_the_graph(each, aliases) for each in item]) if is_sequence else item


def _may_be_state(tensor: Tensor) -> bool:
    """Weights are too large to copy, but a counter or a scale may be kept as a frozen one."""
    if not is_dense(tensor):
        return False
    is_small = tensor.untyped_storage().nbytes() <= _LARGEST_STATE_IN_A_WEIGHT
    return not is_weight(tensor) or (is_small and not tensor.requires_grad)


def _outline(tensor: Tensor) -> object:
    return tensor.dtype, tensor.layout, () if tensor.is_nested else tuple(tensor.shape)


def _checksums(result: Any) -> list[Any]:
    return [checksum(each) for each in tensors_in(result) if each.numel()]


def _is_same(tensor: Tensor, held: Tensor) -> bool:
    return private.data_address(tensor) == private.data_address(held) or same_bits(held, tensor)


def _repoint(tensor: Tensor, data: Tensor) -> None:
    with private.without_torch_function(), torch.inference_mode(tensor.is_inference()):
        tensor.data = data
