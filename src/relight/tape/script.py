"""Recording a block whose layout is expected: each call is only checked against the last run.

A pure call with the same function, constants, settings and input layouts makes the same values,
so its wiring is shared and not built again. Every line stands alone: one that does not match goes
to the writer, and the next may match again.

Between two kernels the interpreter runs on cold caches, where each call of a helper or of torch
costs a microsecond or two. That is why `follow` is one long function.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.nn import Parameter

from relight._torch import (
    any_autocast,
    dispatch_modes,
    is_copy_on_write,
    lazy_clone,
    transforms_active,
)
from relight.tape import ambient, rules
from relight.tape.arguments import Positional, is_constant
from relight.tape.layout import RESULT, SAVED, Geometry, Layout, Wiring
from relight.tape.ops import Op
from relight.tape.replay import Call
from relight.tape.storages import GUARDED, MADE, WEIGHT, Slot, is_weight
from relight.tape.tape import Cell, Tape
from relight.tape.views import geometry_of
from relight.tape.weights import Weight
from relight.tape.writer import Arguments, Keywords, Writer


class Line(NamedTuple):
    func: Any
    arity: int
    constants: tuple[tuple[int, Any], ...]
    kwargs: Keywords
    # (place, value, geometry, whether that is the value's own, requires_grad)
    reads: tuple[tuple[int, int, Geometry, bool, bool], ...]
    core: tuple[bool, bool, int]  # grad mode, any autocast, threads
    checks: tuple[ambient.Checks, ambient.Checks] | None  # further settings: on a GPU, on the CPU
    wiring: Wiring
    call: Call
    # What autograd saves, and whether that is an argument. Filled when the line is first followed.
    saves: list[tuple[Geometry, bool]]


Script = list[Line | None]

scripts: WeakKeyDictionary[Layout, Script] = WeakKeyDictionary()


def learn(tape: Tape) -> None:
    """Writes the script of a new layout. An audit also renews lines that have stopped matching."""
    layout, script = tape.layout, scripts.get(tape.layout)
    if script is None:
        pairs = zip(layout.wiring, tape.calls, strict=True)
        scripts[layout] = [_line(layout, wiring, call) for wiring, call in pairs]
    elif tape.host.audits:
        for index, (line, call) in enumerate(zip(script, tape.calls, strict=True)):
            if line is not None and line.call is not call:
                script[index] = _line(layout, layout.wiring[index], call)


def _line(layout: Layout, wiring: Wiring, call: Call) -> Line | None:
    op, reads, makes = wiring
    func, template, kwargs, settings, _, _ = call
    if not op.scriptable or isinstance(func, Positional):
        return None
    places = {read[0] for read in reads}
    geometries = [layout.geometry_of(read) for read in reads]
    dtypes = {geometry[3] for geometry in geometries if not geometry[3].is_floating_point}
    is_usual = (
        not kwargs.get("inplace")
        # Two arguments that look alike may be one object on one run and two on the next.
        and len(set(zip([read[1] for read in reads], geometries, strict=True))) == len(reads)
        and not any(type(read[2]) is int for read in reads)
        and makes[0][:2] == (RESULT, 0)
        and all(make[0] == SAVED for make in makes[1:])
        # An index can decide its result's shape, and complex views carry bits that no geometry has.
        and (not dtypes or (dtypes == {torch.bool} and op.takes_masks))
        # A tensor with no dimensions may stand for a rate, and so decide whether the call draws.
        and not (op.draws and any(not geometry[0] for geometry in geometries))
    )
    if not is_usual:
        return None
    on_gpu, on_cpu = (ambient.checks(settings, is_cpu, bool(dtypes)) for is_cpu in (False, True))
    return Line(
        func,
        len(template),
        tuple((place, x) for place, x in enumerate(template) if place not in places),
        kwargs,
        tuple(
            (place, value, geometry, view is None, requires_grad)
            for (place, value, view, requires_grad), geometry in zip(reads, geometries, strict=True)
        ),
        ambient.outline(settings),
        (on_gpu, on_cpu) if on_gpu or on_cpu else None,
        wiring,
        call,
        [],
    )


def follow(
    writer: Writer, script: Script, op: Op, func: Any, args: Arguments, kwargs: Keywords
) -> Any:
    storages = writer.storages
    wiring, slots, sizes = storages.wiring, storages.slots, storages.sizes
    at = len(wiring)
    line = script[at] if at < len(script) else None
    if line is None or line[0] is not func:
        return writer.call(op, func, args, kwargs)
    _, arity, constants, keywords, reads, core, checks, wires, call, saves = line
    if (
        len(args) != arity
        or ((kwargs or keywords) and not _same_keywords(kwargs, keywords))
        or core != (is_grad_enabled(), any_autocast(), get_num_threads())
        or dispatch_modes()
        or transforms_active()
        or (writer.stream is not None and not writer.on_own_stream())
    ):
        return writer.call(op, func, args, kwargs)
    for place, constant in constants:
        if args[place] is not constant and not _same_constant(args[place], constant):
            return writer.call(op, func, args, kwargs)

    tensor: Any = None
    for place, value, geometry, is_own, requires_grad in reads:
        tensor = args[place]
        slot = storages.results.get(id(tensor))
        # `set_` reaches no mode, but it moves the version.
        if slot is not None and slot.result() is tensor and slot.version == tensor._version:
            matches = is_own and slot.geometry == geometry and is_copy_on_write(tensor)
        elif (kind := type(tensor)) is Tensor or kind is Parameter:
            try:
                key = ref(storage := tensor.untyped_storage())
                shape = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            except RuntimeError:
                return writer.call(op, func, args, kwargs)
            if shape != geometry or tensor.is_neg():
                return writer.call(op, func, args, kwargs)
            slot = slots.get(key)
            if kind is Parameter and slot is None:
                if not is_own or (rules.gatherers and rules.gatherer(tensor)):
                    return writer.call(op, func, args, kwargs)
                slot = slots[key] = Slot(WEIGHT, len(sizes), geometry)
                weight = storages.tape.weights[slot.value] = Weight(tensor, tensor, key)
                if not storages.tape.host.trusts_weights:
                    weight.start_watching(storage, geometry)
                sizes.append(tensor.nbytes)
                storages.geometries.append(geometry)
            elif slot is None or slot.state > GUARDED or not is_copy_on_write(tensor):
                slot = storages.read(tensor)
                if slot.state == WEIGHT and storages.tape.weights[slot.value].sharded:
                    return writer.call(op, func, args, kwargs)
            matches = is_own == (slot.geometry == geometry)
        else:
            return writer.call(op, func, args, kwargs)
        if not (matches and slot.value == value and tensor.requires_grad is requires_grad):
            return writer.call(op, func, args, kwargs)
    makes = wires[2]
    _, _, value, geometry, _ = makes[0]
    if value != len(sizes):
        return writer.call(op, func, args, kwargs)
    if checks:
        for read, expected in checks[tensor.is_cpu]:
            if read() != expected:
                return writer.call(op, func, args, kwargs)

    if call[4]:  # it drew random numbers, which its constants decide
        result, draws, pending = writer.run(op, func, args, kwargs, retry=True)
        call = (*call[:4], draws, call[5])
    else:
        pending = writer.pending = []
        try:
            result = func(*args, **kwargs)
        except BaseException as error:
            if not writer.recover(error, pending):
                raise
            return writer.call(op, func, args, kwargs)
        finally:
            writer.pending = None

    if (
        type(result) is not Tensor  # as for `where` with one argument
        or len(pending) != call[5]
        or (key := ref(storage := result.untyped_storage())) in slots
    ):
        return writer.finish_call(op, call, list(wires[1]), result, pending)
    lazy_clone(result)  # arms it
    slot = slots[key] = storages.results[id(result)] = Slot(MADE, value, geometry)
    slot.result, slot.version = ref(result), result._version
    sizes.append(storage.nbytes())
    storages.geometries.append(geometry)
    if storages.keeps and value in storages.keeps:
        storages.keep(value, result)
    wiring.append(wires)
    storages.tape.calls.append(call)

    if pending:
        if not saves:
            saves[:] = [(geometry_of(each), id(each) in map(id, args)) for _, each in pending]
        made = [makes[0]]
        for place, (saved, tensor) in enumerate(pending):
            if saved is None:
                continue
            slot = slots.get(ref(tensor.untyped_storage()))
            if slot is None and not is_weight(tensor):
                # What autocast saves depends on its cache, so this is looked at afresh.
                slot = writer.note(SAVED, place, tensor, made)
            if slot is None or not slot.is_untouched or saved.version != slot.version:
                storages.settle(saved, tensor, result)
                continue
            if slot.cell is None:
                slot.cell = Cell()
            saved.cell, saved.witness = slot.cell, None
            saved.geometry, is_argument = saves[place]
            storages.saves.append((at + 1, slot))
            if is_argument:
                storages.saved_inputs.append((ref(tensor), saved))
        if (len(made) > 1 or len(makes) > 1) and tuple(made) != makes:
            wires = wiring[at] = op, wires[1], tuple(made)
    if fingerprints := storages.tape.fingerprints:
        fingerprints.note(wires, args, result)
    return result


def _same_constant(given: Any, expected: Any) -> bool:
    if type(given) is not type(expected) or not is_constant(given) or given != expected:
        return False
    return given != 0 or repr(given) == repr(expected)  # 0.0 equals -0.0


def _same_keywords(given: Keywords, expected: Keywords) -> bool:
    if len(given) != len(expected):
        return False
    for name, value in expected.items():
        if name not in given or not (given[name] is value or _same_constant(given[name], value)):
            return False
    return True
