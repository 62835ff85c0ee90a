"""Puts a model and the generators back as they were."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from relight import _torch
from relight.tape import ambient
from relight.tape.arguments import CONSTANT_TYPES, is_dense
from relight.tape.values import Guard, disarm


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Inside, gradients start from None. Afterwards, nothing shows that a step has run."""
    modules, parameters = list(model.modules()), list(model.parameters())
    own = [x for m in modules for x in vars(m).values() if isinstance(x, torch.Generator)]
    draws = ambient.states_of([*ambient.default_generators(), *own])
    numpy: Any = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    attributes = [(m, {k: x for k, x in vars(m).items() if _is_plain(x)}) for m in modules]
    buffers = [(m, dict(m.named_buffers(recurse=False))) for m in modules]
    # A guard costs no memory unless forward writes. Packed integer weights are never written.
    tensors = [*(p for p in parameters if p.is_floating_point()), *model.buffers()]
    guards = [(t, Guard(t, t.untyped_storage(), outside=True)) for t in tensors if is_dense(t)]
    gradients = [parameter.grad for parameter in parameters]
    hooks = [(found, dict(found)) for found in map(_torch.accumulation_hooks, parameters)]
    for parameter, (found, _) in zip(parameters, hooks, strict=True):
        parameter.grad = None
        found.clear()
    try:
        yield
    finally:
        for module, before in (*attributes, *buffers):
            for name, value in before.items():
                if getattr(module, name, None) is not value:
                    setattr(module, name, value)
        for tensor, guard in guards:
            if guard.tensor is not None and not guard.covers(tensor):
                same_kind = (tensor.shape, tensor.dtype) == (guard.tensor.shape, guard.tensor.dtype)
                if same_kind:
                    tensor.data.copy_(guard.tensor)
                else:
                    tensor.data = guard.tensor.clone()
            guard.release()
            disarm(tensor.untyped_storage())
        for parameter, gradient, (found, own_hooks) in zip(
            parameters, gradients, hooks, strict=True
        ):
            parameter.grad = gradient
            found.update(own_hooks)
        ambient.restore(draws)
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _is_plain(value: Any) -> bool:
    """A counter, a flag or a cached tensor. None is left out: lazy set-up replaces it for good."""
    return isinstance(value, Tensor) or (type(value) in CONSTANT_TYPES and value is not None)
