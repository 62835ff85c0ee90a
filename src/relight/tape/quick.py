"""The writer's work for the common call, in one function: a pure one with a single result.

Nine calls in ten are like that, and Python's own function calls were most of their cost. Audited
tapes never come here, and both ways must give the same layout.
"""

from typing import Any
from weakref import ref

import torch
from torch import Tensor, is_autocast_enabled
from torch.nn import Parameter

from relight._torch import dispatch_modes, is_copy_on_write, lazy_clone, transforms_active
from relight.tape import ambient, rules
from relight.tape.arguments import CONSTANT_TYPES, Unrepeatable
from relight.tape.layout import RESULT, Read
from relight.tape.ops import Kind, Op
from relight.tape.storages import MADE, WEIGHT, Slot, witness_of
from relight.tape.tape import Cell
from relight.tape.values import Weight
from relight.tape.writer import Arguments, Keywords, Writer

_POINTWISE = Kind.POINTWISE
_get_default_dtype, _is_grad_enabled = torch.get_default_dtype, torch.is_grad_enabled


def quick_call(writer: Writer, op: Op, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    template, places, place = list(args), [], 0
    for argument in args:
        kind = type(argument)
        if kind is Tensor or kind is Parameter:
            template[place] = None
            places.append(place)
        elif kind not in CONSTANT_TYPES:
            return writer.nested_call(op, func, args, kwargs)
        place += 1  # noqa: SIM113
    if (
        not (places and _is_grad_enabled())
        or dispatch_modes()
        or transforms_active()
        or (kwargs and _is_unusual(kwargs))
        or (writer.stream is not None and not writer.on_own_stream())
    ):
        return writer.call(op, func, args, kwargs)

    # It writes nothing, so its arguments can be looked at afterwards, if it makes anything.
    pending = writer.pending = []
    try:
        result = func(*args, **kwargs)
    except BaseException as error:
        if not writer.recover(error, pending):
            raise
        return writer.call(op, func, args, kwargs)
    finally:
        writer.pending = None
    if result is args[0] and not pending:
        return result

    storages = writer.storages
    slots, results, sizes = storages.slots, storages.results, storages.sizes
    reads: list[Read] = []
    for place in places:
        tensor = args[place]
        slot = results.get(id(tensor))
        if slot is not None and slot.result() is tensor and is_copy_on_write(tensor):
            if reads and (len(reads) > 1 or reads[0][1] == slot.value):
                break
            reads.append((place, slot.value, None, tensor.requires_grad))
        elif type(tensor) is Parameter and not rules.gatherer(tensor) and _is_plain(tensor):
            key = ref(tensor.untyped_storage())
            if key in slots:
                break
            shape = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            slots[key] = Slot(WEIGHT, value := len(sizes), shape)
            sizes.append(tensor.nbytes)
            storages.geometries.append(shape)
            storages.tape.weights[value] = Weight(tensor, tensor, False)
            reads.append((place, value, None, tensor.requires_grad))
        else:
            break
    if len(reads) < len(places):
        try:
            reads, _ = writer.read(args, places)
        except Unrepeatable as why:
            return writer.pin_afterwards(op, str(why), args, result, pending)

    if type(result) is not Tensor or not _is_plain(result):
        return writer.finish_call(op, (func, template, kwargs), reads, result, pending)
    storage = result.untyped_storage()
    key = ref(storage)
    if key in slots or not _saves_nothing_new(pending, result, slots):
        return writer.finish_call(op, (func, template, kwargs), reads, result, pending)

    lazy_clone(result)  # arms it
    shape = result.shape, result.stride(), result.storage_offset(), result.dtype
    slots[key] = results[id(result)] = slot = Slot(MADE, value := len(sizes), shape)
    slot.result = ref(result)
    sizes.append(storage.nbytes())
    storages.geometries.append(shape)
    if storages.keeps and value in storages.keeps:
        storages.keep(value, result)

    settings = writer.core_settings
    if (
        settings[1] is not None
        or settings[2] is not None
        or is_autocast_enabled("cpu")
        or is_autocast_enabled("cuda")
        or settings[3] is not _get_default_dtype()
    ):
        settings = ambient.core_settings()
    if op.kind is not _POINTWISE:
        settings += ambient.product_switches()
    if settings != writer.settings:
        writer.settings = settings
    wiring = storages.wiring
    wiring.append((op, tuple(reads), ((RESULT, 0, value, shape, result.requires_grad),)))
    storages.tape.calls.append((func, template, kwargs, writer.settings, (), len(pending)))

    for saved, tensor in pending:
        slot = slots.get(ref(tensor.untyped_storage()))
        if slot is None or slot.state != MADE or storages.keeps is None:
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


def _is_unusual(kwargs: Keywords) -> bool:
    return kwargs.get("inplace") or not CONSTANT_TYPES.issuperset(map(type, kwargs.values()))


def _is_plain(tensor: Tensor) -> bool:
    # Only complex tensors and their parts carry the lazy conjugate and negative bits.
    return (
        tensor.layout is torch.strided
        and tensor.is_floating_point()
        and not (tensor.is_nested or tensor.is_neg())
    )


def _saves_nothing_new(pending: list[Any], result: Tensor, slots: Any) -> bool:
    for _, tensor in pending:
        if tensor is not result and not (
            _is_plain(tensor) and ref(tensor.untyped_storage()) in slots
        ):
            return False
    return True
