"""Recording a block whose layout is expected: each call is only checked against the last run.

A pure call with the same function, constants, settings and input layouts makes the same values,
so its wiring is shared and not built again. Every line stands alone: one that does not match goes
to the writer, and the next may match again. Audited tapes never come here.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, get_default_dtype, get_num_threads, is_autocast_enabled, is_grad_enabled
from torch.nn import Parameter

from relight._torch import dispatch_modes, is_copy_on_write, lazy_clone, transforms_active
from relight.tape import ambient, rules
from relight.tape.arguments import Positional
from relight.tape.layout import RESULT, Geometry, Layout, Wiring
from relight.tape.ops import Kind, Op
from relight.tape.replay import Call
from relight.tape.storages import GUARDED, MADE, WEIGHT, Slot, witness_of
from relight.tape.tape import Cell, Tape
from relight.tape.values import Weight
from relight.tape.writer import Arguments, Keywords, Writer


class Line(NamedTuple):
    func: Any
    arity: int
    constants: tuple[tuple[int, Any], ...]
    kwargs: Keywords
    # (place, value, geometry, whether that is the value's own, requires_grad)
    reads: tuple[tuple[int, int, Geometry, bool, bool], ...]
    autocasts: bool
    switches: ambient.Settings
    wiring: Wiring
    call: Call


Script = list[Line | None]

scripts: WeakKeyDictionary[Layout, Script] = WeakKeyDictionary()


def learn(tape: Tape) -> None:
    layout = tape.layout
    if layout not in scripts or tape.host.audits:  # settings may have changed for good
        pairs = zip(layout.wiring, tape.calls, strict=True)
        scripts[layout] = [*(_line(layout, wiring, call) for wiring, call in pairs), None]


def _line(layout: Layout, wiring: Wiring, call: Call) -> Line | None:
    op, reads, makes = wiring
    func, template, kwargs, settings, _, _ = call
    places = {read[0] for read in reads}
    geometries = [layout.geometry_of(read) for read in reads]
    is_usual = (
        op.scriptable
        and not isinstance(func, Positional)
        and settings[0]
        and not kwargs.get("inplace")
        and len({read[1] for read in reads}) == len(reads)
        and all(make[0] != RESULT for make in makes[1:])
        and makes[0][:2] == (RESULT, 0)
        # A mask decides its result's shape, and complex views carry bits that no geometry has.
        and all(geometry[3].is_floating_point for geometry in geometries)
    )
    if not is_usual:
        return None
    return Line(
        func,
        len(template),
        tuple((place, x) for place, x in enumerate(template) if place not in places),
        kwargs,
        tuple(
            (place, value, geometry, view is None, requires_grad)
            for (place, value, view, requires_grad), geometry in zip(reads, geometries, strict=True)
        ),
        settings[1] is not None or settings[2] is not None,
        settings[len(ambient.core_settings()) :] if op.kind is Kind.PRODUCT else (),
        wiring,
        call,
    )


def follow(
    writer: Writer, script: Script, op: Op, func: Any, args: Arguments, kwargs: Keywords
) -> Any:
    storages = writer.storages
    wiring = storages.wiring
    line = script[len(wiring)] if len(wiring) < len(script) else None
    if line is None or line[0] is not func:
        return writer.call(op, func, args, kwargs)
    _, arity, constants, keywords, reads, autocasts, switches, wires, call = line
    if (
        len(args) != arity
        or ((kwargs or keywords) and not _same_keywords(kwargs, keywords))
        or not is_grad_enabled()
        or dispatch_modes()
        or transforms_active()
        or (
            ambient.core_settings() != call[3][:5]
            if autocasts
            else is_autocast_enabled("cpu")
            or is_autocast_enabled("cuda")
            or get_default_dtype() is not call[3][3]
            or get_num_threads() != call[3][4]
        )
        or (switches and switches != ambient.product_switches())
        or (writer.stream is not None and not writer.on_own_stream())
    ):
        return writer.call(op, func, args, kwargs)
    for place, constant in constants:
        given = args[place]
        if given is not constant and not _same_constant(given, constant):
            return writer.call(op, func, args, kwargs)

    slots, sizes = storages.slots, storages.sizes
    for place, value, geometry, is_own, requires_grad in reads:
        tensor: Any = args[place]
        slot = storages.results.get(id(tensor))
        # `set_` reaches no mode, but it moves the version.
        if slot is not None and slot.result() is tensor and slot.version == tensor._version:
            matches = is_own and slot.geometry == geometry and is_copy_on_write(tensor)
        elif (kind := type(tensor)) is Tensor or kind is Parameter:
            try:
                key = ref(tensor.untyped_storage())
                shape = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            except RuntimeError:
                return writer.call(op, func, args, kwargs)
            slot = slots.get(key)
            matches = shape == geometry and not tensor.is_neg()
            if slot is not None:
                matches &= slot.state <= GUARDED and is_copy_on_write(tensor)
                matches &= is_own == (slot.geometry == geometry)
            elif matches and is_own and kind is Parameter:
                if rules.gatherers and rules.gatherer(tensor):
                    return writer.call(op, func, args, kwargs)
                slot = slots[key] = Slot(WEIGHT, len(sizes), geometry)
                storages.tape.weights[len(sizes)] = Weight(tensor, tensor, False)
                sizes.append(tensor.nbytes)
                storages.geometries.append(geometry)
        else:
            return writer.call(op, func, args, kwargs)
        if not (matches and slot and slot.value == value and tensor.requires_grad is requires_grad):
            return writer.call(op, func, args, kwargs)

    pending = writer.pending = []
    try:
        result = func(*args, **kwargs)
    except BaseException as error:
        if not writer.recover(error, pending):
            raise
        return writer.call(op, func, args, kwargs)
    finally:
        writer.pending = None

    makes = wires[2]
    _, _, value, geometry, _ = makes[0]
    storage = result.untyped_storage()
    if len(makes) > 1 or autocasts or len(sizes) != value or len(pending) != call[5]:
        # What autocast saves depends on its cache, so that is looked at afresh.
        return writer.finish_call(op, call[:3], list(wires[1]), result, pending)
    lazy_clone(result)  # arms it
    slot = slots[ref(storage)] = storages.results[id(result)] = Slot(MADE, value, geometry)
    slot.result, slot.version = ref(result), result._version
    sizes.append(storage.nbytes())
    storages.geometries.append(geometry)
    if storages.keeps and value in storages.keeps:
        storages.keep(value, result)
    wiring.append(wires)
    storages.tape.calls.append(call)
    for saved, tensor in pending:
        if saved is None:
            continue
        # The arguments have just been checked, so a view of one needs no second look.
        slot = slots.get(ref(tensor.untyped_storage()))
        if slot is None or slot.state != MADE:
            storages.settle(saved, tensor, result)
            continue
        if slot.cell is None:
            slot.cell = Cell()
        saved.cell, saved.witness = slot.cell, witness_of(tensor)
        saved.geometry = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        storages.saves.append((len(wiring), slot))
        if tensor is not result:
            storages.saved_inputs.append((ref(tensor), saved))
    return result


def _same_constant(given: Any, expected: Any) -> bool:
    # 0.0 equals -0.0, so a zero has to be the very same object.
    return given is expected or (type(given) is type(expected) and given == expected and given != 0)


def _same_keywords(given: Keywords, expected: Keywords) -> bool:
    return given.keys() == expected.keys() and all(
        _same_constant(value, expected[name]) for name, value in given.items()
    )
