"""Puts a model, all that it holds, and the generators back as they were."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from relight.compat import modules
from relight.values.arming import disarm
from relight.values.kinds import is_dense
from relight.values.reachable import State
from relight.values.snapshots import Snapshot


@contextmanager
def restored(owners: list[Any], left_out: Iterable[Any]) -> Iterator[None]:
    """Puts back all that `owners` hold, except `left_out`. Inside, gradients start from None."""
    with ExitStack() as undo:
        state = State(owners, left_out).with_generators()
        undo.callback(state.mend)
        _set_gradients_aside(state.tensors, undo)
        _guard_values(state.tensors, undo)
        yield


def _set_gradients_aside(tensors: list[Tensor], undo: ExitStack) -> None:
    for tensor in tensors:
        if tensor.is_leaf:
            hooks = modules.accumulation_hooks(tensor)
            undo.callback(hooks.update, dict(hooks))
            undo.callback(_reset_gradient, tensor, tensor.requires_grad, tensor.grad)
            tensor.grad = None
            hooks.clear()


def _reset_gradient(tensor: Tensor, trains: bool, gradient: Tensor | None) -> None:
    if not tensor.is_leaf:  # as after `total += loss`
        with suppress(RuntimeError):  # a view cannot leave its graph
            tensor.detach_()
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = trains, gradient


def _guard_values(tensors: list[Tensor], undo: ExitStack) -> None:
    dense = [(each, each.detach()) for each in tensors if is_dense(each)]
    # A snapshot costs no memory unless forward takes a pointer to write through. The kernels that
    # read packed weights take one, and never write.
    packed = {each.untyped_storage() for each, _ in dense if _is_packed(each)}
    snapshots = [(data, _guard(data)) for _, data in dense if data.untyped_storage() not in packed]

    def put_back() -> None:
        for tensor, data in dense:
            if _placement(tensor) != _placement(data):
                tensor.data = data
        for data, snapshot in snapshots:
            if snapshot.tensor is not None and not snapshot.covers(data):
                _overwrite(data, snapshot.tensor)
        for data, snapshot in snapshots:
            snapshot.release()
            disarm(data.untyped_storage())

    undo.callback(put_back)


def _guard(tensor: Tensor) -> Snapshot:
    # On any other than the current GPU it would be a copy, which would double the weights.
    with torch.cuda.device_of(tensor):
        return Snapshot(tensor, tensor.untyped_storage(), outside=True)


def _is_packed(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.is_floating_point() and tensor.ndim > 1


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    where = tensor.untyped_storage(), tensor.storage_offset()
    return *where, tensor.shape, tensor.stride(), tensor.dtype


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    once = tuple(slice(None if step else 1) for step in tensor.stride())  # it may be expanded
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[once].copy_(values[once])
