"""One run of one block: what it holds, and how it serves autograd's saved tensors."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor

from relight import _torch
from relight.tape import replay, rules
from relight.tape.arguments import fill
from relight.tape.arming import StorageRef, disarm, private
from relight.tape.audit import Fingerprints
from relight.tape.graph import Program
from relight.tape.layout import Geometry, Layout
from relight.tape.values import Guard
from relight.tape.views import geometry_of, view, view_storage
from relight.tape.weights import Weight

live: WeakSet["Tape"] = WeakSet()
_thread = threading.local()  # .serving: the tape whose backward this thread is in


class Host:
    """What a tape asks of whoever manages its memory. The defaults keep nothing."""

    name = "a checkpointed function"
    expects: Layout | None = None  # what the tape will probably look like
    audits = False  # fingerprint values in forward, and compare them in replay
    like_audits = 0  # of a long tape: how many like it have been audited in this step
    labels = False  # note which module makes each call; only in an audit
    trusts_weights = False  # an engine takes the weights away, and brings the same ones back
    chains = False  # stay able to rebuild the outputs
    keeps: frozenset[int] | None = frozenset()  # the values to keep; None: whatever is saved
    discrete_bytes: float = math.inf  # a larger discrete choice is replayed, not pinned
    allowance = 0  # at most this many bytes of them

    def locate(self) -> str:
        """The module within the block that makes the present call."""
        return ""

    def recorded(self, tape: "Tape") -> None:
        """The tape is complete."""

    def backward_begins(self, tape: "Tape") -> Sequence[frozenset[int]]:
        """The groups of saved values to replay together. No groups: all at once."""
        return ()

    def backward_ends(self, tape: "Tape") -> None:
        """The tape has served a backward that keeps the graph."""

    def replayed(self, tape: "Tape", program: Program) -> None:
        """`program` has run."""

    def rebuilt(self, guard: Guard) -> None:
        """A dropped input is back in memory."""

    def make_room(self, nbytes: int) -> None:
        """The audit is about to need this much more memory for a moment."""

    def out_of_memory(self, error: BaseException, freed: bool = False) -> bool:
        """Whether memory was freed, here or by the caller, so that a call is worth another try."""
        return freed


def note_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimizers write weights without moving their version."""
    if waiting := [tape for tape in list(live) if tape.calls]:
        groups = optimizer.param_groups
        stepped = {id(p) for group in groups for p in group["params"] if p.grad is not None}
        for weight in (each for tape in waiting for each in tape.weights.values()):
            if id(weight.parameter) in stepped and weight.version is not None:
                weight.version = -1


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


class Cause(NamedTuple):
    """Why a value is pinned."""

    module: str
    call: str
    reason: str


class Cell:
    """Where the saved tensors of one storage find it. It dies with the last of them."""

    __slots__ = ("__weakref__", "geometry", "origin", "tensor", "value", "witness")

    def __init__(self, tensor: Tensor | None = None, geometry: Geometry | None = None) -> None:
        self.tensor = tensor
        self.geometry = geometry
        self.value = -1
        self.witness: Tensor | None = None  # for those that have none, once a write is possible
        self.origin: StorageRef | None = None  # the forward's own storage, if it outlived the block


class Tape:
    def __init__(self, host: Host, device: torch.device) -> None:
        self.host = host
        self.device = device
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.layout: Layout
        self.calls: list[replay.Call] = []
        self.weights: dict[int, Weight] = {}
        self.guards: dict[int, Guard] = {}  # pinned values, and kept ones that others can reach
        self.kept: dict[int, Tensor] = {}
        self.cells: dict[int, ReferenceType[Cell]] = {}
        self.pins: dict[int, Cause] = {}
        # Other storages that outlive the block, with the cause where autograd holds them pinned.
        self.strays: list[tuple[StorageRef, Cause | None]] = []
        self.places: list[str] = []  # if the host wants labels: the module that made each call
        self.account: Any = None  # the host's
        self.feeds: list[ReferenceType[Guard]] = []  # later blocks' guards on its outputs
        self.fingerprints = Fingerprints(host.like_audits) if host.audits else None
        self.finish: Callable[[], None] | None = None  # set while it is being recorded
        self.backward: int | None = None  # the backward that it is serving
        self._stages: list[frozenset[int]] = []
        self.reads_raw = False  # a call takes a pointer to a weight, and only reads it
        self.fetched: dict[int, Tensor] = {}  # by id, what an engine gathered while it was recorded
        self.fetched_bytes = 0
        self._gathered: dict[int, Tensor] = {}
        self._lock = threading.RLock()
        live.add(self)

    def optional(self) -> frozenset[int]:
        """The values that it holds and could replay."""
        producer = self.layout.graph.producer
        return frozenset([*self.kept, *[value for value in self.guards if value in producer]])

    def drop(self, values: Iterable[int]) -> None:
        """Let go of optional values."""
        with self._lock:
            for value in values:
                if self.kept.pop(value, None) is None:
                    self.guards.pop(value, None)

    def drop_input(self, value: int) -> None:
        """Let go of an input that an earlier tape can rebuild, or that the host can fetch."""
        with self._lock:
            guard = self.guards[value]
            if cell := self._cell(value):
                cell.tensor, cell.origin = None, guard.storage
            guard.release()

    def begin(self, backward: int) -> None:
        """Runs at a backward's first unpack, whatever the plan: ranks must gather alike."""
        with self._lock, _torch.without_torch_function():
            _end(getattr(_thread, "serving", None))
            _thread.serving = mine = ref(self)
            self.backward = backward
            self._stages = list(self.host.backward_begins(self))
            self._gather()
            if backward >= 0:
                _torch.after_backward(partial(_end, mine))

    def end(self) -> None:
        """Let go of all that another backward could get again."""
        with self._lock:
            self._gathered.clear()
            if self.backward is not None and self.calls:
                for value in self.layout.graph.saved:
                    if cell := self._cell(value):
                        cell.tensor = None
                self.host.backward_ends(self)
            self.backward = None

    def enter_backward(self, *_: Any) -> None:
        if self.backward != (backward := _torch.backward_id()):
            self.begin(backward)

    def weights_have_stayed(self) -> bool:
        with _torch.without_torch_function():
            return all(weight.has_stayed() for weight in self.weights.values())

    def _gather(self) -> None:
        read = {value: each.parameter for value, each in self.weights.items() if each.sharded}
        parameters = [*self.fetched.values(), *read.values()]
        if parameters and (gather := rules.gatherer(parameters[0])):
            whole = gather(list(self.fetched.values()), list(read.values()))
            for value, parameter in read.items():
                self._gathered[value] = view(whole[id(parameter)], self.layout.geometries[value])

    def supply(self, cell: Cell) -> Tensor:
        """Fill `cell`, and the others of its stage."""
        with self._lock, _torch.without_torch_function():
            if cell.value in self.weights:
                return self._input(cell.value)
            if cell.tensor is None:
                self._replay_stage(cell.value)
            assert cell.tensor is not None
            return cell.tensor

    def _replay_stage(self, value: int) -> None:
        graph = self.layout.graph
        stage = next((each for each in self._stages if value in each), graph.saved)
        self._stages = [each for each in self._stages if not each <= stage]
        empty = self._empty_cells(stage | {value})
        made = self._compute(frozenset(empty).intersection(graph.producer).difference(self.kept))
        for each in empty.keys() - graph.producer.keys():
            made[each] = self._input(each)
        if self.backward is not None and self.backward >= 0 and not _torch.backward_keeps_graph():
            self._hand_over(empty, made)
        for each, cell in empty.items():
            tensor = made.get(each)
            if tensor is None or (each not in graph.producer and self.calls):
                # A kernel may overwrite what it saved, and a later replay still reads this.
                tensor = private(self.kept[each] if tensor is None else tensor)
            cell.tensor, cell.geometry = tensor, self.layout.geometries[each]

    def _empty_cells(self, values: Iterable[int]) -> dict[int, Cell]:
        empty = {}
        for value in values:
            cell = self._cell(value)
            if cell is None or cell.tensor is not None:
                continue
            if cell.origin is not None and (storage := cell.origin()) is not None:
                # Plain autograd would read this storage as it is now, so do the same.
                cell.geometry = self.layout.geometries[value]
                cell.tensor = view_storage(storage, cell.geometry)
            else:
                empty[value] = cell
        return empty

    def _hand_over(self, filling: dict[int, Cell], made: dict[int, Tensor]) -> None:
        """Give up what no later replay reads, so that backward frees it as it goes."""
        for feed in self.feeds:
            if (guard := feed()) is not None and guard.source:
                self._rebuild(guard)
                guard.source = None
        graph = self.layout.graph
        waiting = [v for v in self._empty_cells(self.cells) if v not in filling]
        waiting = [v for v in waiting if v not in self.weights]
        later = frozenset(waiting)
        still_read = later | graph.program(later, self.optional()).inputs if later else later
        for value in self.kept.keys() - still_read:
            tensor = self.kept.pop(value)
            if value in filling:
                disarm(tensor.untyped_storage())
                made[value] = tensor
        if later:
            # Cells that are handed their tensor now must not be emptied when this backward ends.
            self.cells = {value: self.cells[value] for value in waiting}
        else:
            self.calls, self.guards = [], {}

    def _cell(self, value: int) -> Cell | None:
        found = self.cells.get(value)
        return found() if found else None

    def _compute(self, wanted: frozenset[int]) -> dict[int, Tensor]:
        while wanted:
            try:
                return self._run(wanted)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.host.out_of_memory(error)):
                    raise
        return {}

    def _run(self, wanted: frozenset[int]) -> dict[int, Tensor]:
        optional = self.optional()
        program = self.layout.graph.program(wanted, optional)
        values = {value: self._input(value) for value in program.inputs}
        watched = [each for each in self.weights.values() if each.watch] if self.reads_raw else ()
        watched = [each for each in watched if each.is_untouched()]
        audit = self.fingerprints
        with ExitStack() as stack:
            if _torch.dispatch_modes():
                stack.enter_context(_torch.without_dispatch_modes())
            if _torch.batching_active():
                stack.enter_context(_torch.without_batching())
            if self.stream is not None:
                self._enter_stream(self.stream, stack)
            replay.run(self.layout, self.calls, program, values, audit)
            for weight in watched:
                weight.rearm()
            if audit:
                audit.verify(self.host.name, self.layout.graph)
        self.host.replayed(self, program)
        for value in wanted & optional:
            values[value] = private(self._input(value))
        return {value: values[value] for value in wanted}

    def _enter_stream(self, stream: torch.cuda.Stream, stack: ExitStack) -> None:
        caller = torch.cuda.current_stream(self.device)
        if caller != stream:
            stream.wait_stream(caller)
            stack.callback(caller.wait_stream, stream)
        stack.enter_context(torch.cuda.stream(stream))

    def _input(self, value: int) -> Tensor:
        if (tensor := self.kept.get(value)) is not None:
            return tensor
        if (guard := self.guards.get(value)) is not None:
            if guard.tensor is None and guard.source:
                guard.source[0]._rebuild(guard)
            elif guard.tensor is None and guard.fetch:
                guard.tensor, guard.is_copy = guard.fetch(), True
            assert guard.tensor is not None
            # Forward could not tell whether a call wrote such a value, so replay has to assume it.
            return private(guard.tensor) if guard.is_copy else guard.tensor
        weight = self.weights[value]
        if not weight.sharded:
            return weight.now(self.host.name)
        if not weight.is_untouched():
            raise weight.changed(self.host.name)
        return self._gathered[value]

    def _rebuild(self, guard: Guard) -> None:
        """Replay this tape to its output, for the later tape that dropped it."""
        if guard.tensor is not None:
            return
        with self._lock:
            feeds = [feed() for feed in self.feeds]
            dropped = {g.source[1]: g for g in feeds if g and g.source and g.tensor is None}
            for value, tensor in self._compute(frozenset(dropped)).items():
                each = dropped[value]
                each.tensor, each.is_copy = view(tensor, each.geometry), True
                self.host.rebuilt(each)


def _end(reference: ReferenceType[Tape] | None) -> None:
    if reference is not None and (tape := reference()) is not None:
        tape.end()


class Saved:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("cell", "geometry", "parts", "tape", "template", "version", "witness")

    tape: Tape
    cell: Cell | None
    geometry: Geometry | None
    witness: Tensor | None  # shares the tensor's version counter, and none of its memory
    version: int
    template: Any  # for a wrapper subclass: how to put `parts` together
    parts: "list[Saved] | None"


def modified_in_place(tensor_version: int, expected: int, place: str) -> RuntimeError:
    """Saved-tensor hooks switch off autograd's own check, so this stands in for its error."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor saved in {place} is at version {tensor_version}; expected version "
        f"{expected} instead. This fails without relight too. Hint: "
        "torch.autograd.set_detect_anomaly(True) shows the call that saved it."
    )


# A view of a weight, its version, and the weights of its tape.
SavedWeight = tuple[Tensor, int, dict[int, Weight]]


def _unpack_weight(tensor: Tensor, version: int, weights: dict[int, Weight]) -> Tensor:
    if tensor._version != version:
        raise modified_in_place(tensor._version, version, "a block")
    parameter = tensor._base
    if parameter is None or _torch.data_address(parameter) == _torch.data_address(tensor):
        return tensor
    # The parameter has moved, and its old place may be another weight's by now.
    with _torch.without_torch_function():
        for weight in weights.values():
            if weight.parameter is parameter and weight.storage() is tensor.untyped_storage():
                return view(weight.now("a block"), geometry_of(tensor))
    return tensor


def unpack(saved: Saved | SavedWeight) -> Tensor:
    if isinstance(saved, tuple):
        return _unpack_weight(*saved)
    tape, cell, witness = saved.tape, saved.cell, saved.witness
    if witness is None and cell is not None:
        witness = cell.witness
    if witness is not None and witness._version != saved.version:
        raise modified_in_place(witness._version, saved.version, tape.host.name)
    if saved.parts is not None:
        whole: Tensor = fill(saved.template, [unpack(part) for part in saved.parts])
        return whole.detach()
    if cell is None:
        assert witness is not None
        return witness  # its call is still running
    if tape.finish is not None:
        tape.finish()
    if tape.backward != (backward := _torch.backward_id()):
        tape.begin(backward)
    tensor = cell.tensor
    if tensor is None:
        tensor = tape.supply(cell)
    if saved.geometry is None or saved.geometry == cell.geometry:
        return tensor
    return view(tensor, saved.geometry)


_torch.hide_from_dynamo(unpack)
