"""One run of one block, from the end of its recording: it replays what backward asks for."""

import threading
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor

from relight.compat import private
from relight.compat.devices import device_of
from relight.compat.guard import guarded
from relight.errors import is_out_of_memory
from relight.ir.graph import Program, Stages
from relight.ir.layout import Layout
from relight.ir.printing import format_tape
from relight.ir.records import Cause
from relight.replay import executor
from relight.replay.audit import Audit
from relight.replay.executor import Invocation
from relight.replay.findings import Findings
from relight.values import checks
from relight.values.arming import StorageRef, disarm, may_share, own_copy
from relight.values.snapshots import Snapshot
from relight.values.store import Place, SavedStorage, Store
from relight.values.weights import Weight, lasting

_live: WeakSet["Tape"] = WeakSet()
_live_lock = threading.RLock()
_thread = threading.local()  # .serving: the tape whose backward this thread is in


class Owner:
    """What a tape tells whoever manages its memory. The defaults manage nothing."""

    def backward_begins(self, tape: "Tape") -> Stages:
        return Stages()

    def backward_ends(self, tape: "Tape") -> None:
        """The tape has served a backward that keeps the graph."""

    def replayed(self, program: Program) -> None:
        """`program` has run."""

    def rebuilt(self, snapshot: Snapshot) -> None:
        """A later tape's dropped input is back in memory."""

    def out_of_memory(self, error: BaseException) -> bool:
        """Whether memory was freed, so that a call is worth another try."""
        return False


class Compiled(Protocol):
    """Replays a block that is one compiled graph. The tape's calls are only an outline of that."""

    inputs: frozenset[int]  # all that it reads

    def of_use(self, tape: "Tape", kept: frozenset[int]) -> frozenset[int]:
        """Picks the kept values that replay would not make again anyway."""

    def plan(
        self, tape: "Tape", wanted: frozenset[int], is_exact: bool
    ) -> tuple[Program, Callable[[Any], None]]:
        """Gives what it will replay, and a function that turns its inputs into `wanted`.

        Those have forward's very bits if it `is_exact`, and may otherwise be rounded anew.
        """


class Outliving(NamedTuple):
    """A storage that outlives the block, and that the store does not hold."""

    storage: StorageRef
    cause: Cause | None = None  # if autograd holds it pinned
    saved: ReferenceType[SavedStorage] | None = None  # by way of this


class Tape:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.stream = device_of(device).current_stream()
        self.audit: Audit | None = None
        self.findings = Findings()
        self.store = Store()
        self.owner = Owner()
        self.layout: Layout
        self.invocations: list[Invocation] = []  # one for each call; none once it is used up
        self.modules: Sequence[str] = ()  # that made the calls, where known
        self.outliving: list[Outliving] = []
        self.casts: list[Tensor] = []  # of weights, which autograd holds; until they are booked
        self.twinned: list[Weight] = []
        self.read_raw: list[Weight] = []  # the weights to which its calls take pointers
        self.collectives: list[SavedStorage] = []  # each is filled by replaying one
        self.fetched: list[Any] = []  # what an engine has gathered for during the recording
        self.inner_units: dict[int, Callable[[], None]] = {}  # each gathers its weights again
        self.depth = 0
        self.compiled: Compiled | None = None
        self.opaque_bytes = 0  # that autograd holds, in tensors of kinds that are not known
        self.has_new_kernel = False  # whose pins later tapes will not have
        self.finish: Callable[[], None] | None = None  # set while it is being recorded
        self.backward: int | None = None  # the backward that it is serving
        self._feeds: list[ReferenceType[Snapshot]] = []  # later tapes' inputs that it can rebuild
        self._keeps_graph = False  # that backward
        self._stages: list[frozenset[int]] = []
        self._carried: frozenset[int] = frozenset()
        with _live_lock:
            _live.add(self)

    def __str__(self) -> str:
        needed = self.layout.graph.program(self.layout.graph.saved, self.store.optional()).made

        def fate(value: int) -> str:
            place = self.store.place_of(value)
            return "freed" if place is Place.NOWHERE and value not in needed else place.value

        return format_tape(self.layout, self.modules, fate)

    @property
    def talks_to_ranks(self) -> bool:
        """Whether its backward begins with collectives, which every rank must make."""
        return bool(self.fetched or self.inner_units or self.collectives)

    def inputs(self) -> Iterable[Snapshot]:
        return self.store.snapshots.values()

    def feed(self, snapshot: Snapshot) -> bool:
        self._feeds.append(ref(snapshot))
        return bool(self.invocations)

    def share_weights(self, weights: Iterable[Weight]) -> None:
        """Gives a witness to each of these weights that has none, when the recording ends."""
        unproved = [each for each in weights if each.checksum is None and each.watch]
        if unproved and (first := unproved[0].tensor) is not None:
            may = may_share(first)
            self.twinned += [each for each in unproved if each.twin is None and each.share(may)]

    def expect_pointers(self) -> None:
        """Takes checksums of the weights that raw kernels are about to take pointers to."""
        for weight in self.read_raw:
            if weight.twin is not None:
                with private.without_torch_function():
                    weight.unshare(sums=True)

    def weights_have_stayed(self) -> bool:
        with private.without_torch_function():
            return all(weight.has_stayed() for weight in self.store.weights.values())

    def enter_backward(self, *_: Any) -> None:
        """Runs before a backward's first unpack, whatever the plan: ranks must gather alike."""
        if self.backward == (backward := private.backward_id()):
            return
        with self.store.lock, private.without_torch_function():
            _leave(getattr(_thread, "serving", None))
            _thread.serving = mine = ref(self)
            self.backward, self._keeps_graph = backward, private.backward_keeps_graph()
            groups, carried = self.owner.backward_begins(self)
            self._stages, self._carried = list(groups), carried - self.store.optional()
            if groups or self._keeps_graph:
                self.expect_pointers()
            self.store.gather(self.fetched, self.layout.geometries)
            if backward >= 0:
                private.after_backward(partial(_leave, mine))
            for gather in self.inner_units.values():
                gather()
            # All at once: a unit frees its weights when backward has passed it, and ranks wait.
            if (self.inner_units or self.collectives) and self.invocations:
                for saved in self.store.unfilled(self.layout.geometries).values():
                    self.supply(saved)

    def leave_backward(self) -> None:
        with self.store.lock:
            stays = self.backward is not None and bool(self.invocations)
            self.store.end_backward(self.layout.graph.saved if stays else ())
            if stays:
                self.store.drop(self._carried)
                self.owner.backward_ends(self)
            self.backward = None

    def supply(self, saved: SavedStorage) -> Tensor:
        """Replays the stage that `saved` belongs to, and gives its tensor."""
        with self.store.lock, private.without_torch_function():
            if saved.value in self.store.weights:
                return self.store.read(saved.value, self.name)
            if saved.tensor is None:
                self._replay_stage(saved.value)
            assert saved.tensor is not None
            return saved.tensor

    def rebuild(self) -> None:
        with self.store.lock:
            if not (dropped := [each for each in self._fed() if each.tensor is None]):
                return
            self.expect_pointers()
            # The next block makes its discrete choices again from these.
            made = self._compute(frozenset(each.value_in_source for each in dropped), is_exact=True)
            for each in dropped:
                each.restore(made[each.value_in_source])
                self.owner.rebuilt(each)

    def _fed(self) -> list[Snapshot]:
        return [each for feed in self._feeds if (each := feed()) is not None and each.source]

    def _replay_stage(self, value: int) -> None:
        graph, geometries, store = self.layout.graph, self.layout.geometries, self.store
        # A pin that has come back from the host must not bring all later stages forward.
        others = frozenset[int]() if self._stages and value not in graph.producer else graph.saved
        stage = next((each for each in self._stages if value in each), others)
        self._stages = [each for each in self._stages if not each <= stage]
        empty = store.unfilled(geometries, stage | {value})
        carried = self._carried.difference(store.kept) if self._stages else frozenset()
        is_last = self.backward is not None and self.backward >= 0 and not self._keeps_graph
        if is_last and not self._stages and all(x.tensor is not None for x in self._fed()):
            for weight in self.read_raw:  # no later replay will need a witness
                weight.unshare(sums=False)
        else:
            self.expect_pointers()
        replayed = empty.keys() & graph.producer.keys()
        if self.compiled and replayed - (optional := store.optional()):
            store.drop(optional - self.compiled.of_use(self, optional))
        made = self._compute(carried | replayed - store.kept.keys())
        for each in carried:
            store.keep(each, made.pop(each))
        for each in empty.keys() - graph.producer.keys():
            made[each] = store.read(each, self.name)
        if is_last:
            made |= self._hand_over(empty.keys())
        for each, saved in empty.items():
            tensor = made.get(each)
            if tensor is None or (self.invocations and each not in graph.producer):
                # A kernel may overwrite what it saved, and a later replay still reads this.
                tensor = own_copy(store.kept[each] if tensor is None else tensor)
            saved.tensor, saved.geometry = tensor, geometries[each]
            saved.is_ready = saved.counter is None and not saved.is_lent

    def _hand_over(self, filling: Set[int]) -> dict[int, Tensor]:
        self.rebuild()
        for each in self._fed():
            each.source = None
        store = self.store
        others = store.wanted() - filling - store.weights.keys()
        later = frozenset(store.unfilled(self.layout.geometries, others))
        still_read = later and later | self.layout.graph.program(later, store.optional()).inputs
        if not later:
            self.invocations = []
            for weight in self.twinned:
                weight.twin = None
        given = {
            v: tensor for v, tensor in store.hand_over(still_read, later).items() if v in filling
        }
        self._carried = self._carried.intersection(store.kept)
        for tensor in given.values():
            disarm(tensor.untyped_storage())
        return given

    def _compute(self, wanted: frozenset[int], is_exact: bool = False) -> dict[int, Tensor]:
        while wanted:
            try:
                return guarded(self._run, wanted, is_exact)
            except RuntimeError as error:
                is_relieved = is_out_of_memory(error) and self.owner.out_of_memory(error)
                if not is_relieved or self.collectives:  # which other ranks would not repeat
                    raise
        return {}

    def _run(self, wanted: frozenset[int], is_exact: bool) -> dict[int, Tensor]:
        store, optional = self.store, self.store.optional()
        is_in_doubt, run = self.findings.has_unknown_writes(), None
        if self.compiled and wanted - optional:
            program, run = self.compiled.plan(self, wanted - optional, is_exact)
        elif is_in_doubt:  # a kept value may not be what a call read, so all runs as in forward
            program = self.layout.graph.program(wanted - optional | self.findings.suspects)
        else:
            program = self.layout.graph.program(wanted, optional)
        values, weights = {}, store.weights
        for value in program.inputs:
            if (weight := weights.get(value)) and not weight.sharded:
                values[value] = weight.now(self.name)
            else:
                values[value] = store.read(value, self.name)
                store.check(value, self.findings.doubts)
            if is_in_doubt:
                values[value] = own_copy(values[value])
        with ExitStack() as stack:
            if private.dispatch_modes():
                stack.enter_context(private.without_dispatch_modes())
            if private.batching_active():
                stack.enter_context(private.without_batching())
            device_of(self.device).switch_to(self.stream, stack)
            proved = [each for each in self.read_raw if each.watch and each.is_untouched()]
            if run is not None:
                run(values)
            else:
                audit, shares_casts = self.audit, not is_in_doubt
                executor.run(self.layout, self.invocations, program, values, audit, shares_casts)
            for weight in proved:
                weight.rearm()
            self.findings.settle(self.name)
        self.owner.replayed(program)
        for value in wanted & optional:
            values[value] = own_copy(store.read(value, self.name))
        return dict(zip(wanted, map(values.__getitem__, wanted), strict=True))


def _leave(reference: ReferenceType[Tape] | None) -> None:
    if reference is not None and (tape := reference()) is not None:
        tape.leave_backward()


def any_lives() -> bool:
    return bool(_live)


def live_weights() -> list[Weight]:
    """Lists the weights of all tapes that wait, which other threads may be adding to."""
    with _live_lock:
        tapes = list(_live)
    return [each for tape in tapes for each in list(tape.store.weights.values())]


def around_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Guards waiting tapes' weights, which fused optimizers write with no new version."""
    checks.read()  # an optimizer may step inside backward
    thread = threading.get_ident()
    if weights := [*live_weights(), *lasting()]:
        groups = optimizer.param_groups
        stepped = {id(p) for group in groups for p in group["params"] if p.grad is not None}
        with private.without_torch_function():
            for weight in weights:
                if id(weight.parameter) in stepped:
                    weight.distrust()
                elif weight.twin is not None and weight.thread == thread:
                    weight.unshare(sums=True)
