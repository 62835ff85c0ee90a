"""Seeing the storages that torch's kernels make, on any device.

A CPU has no allocator counters, and only one profiler can run. A `TorchDispatchMode` would do, but
under one torch picks other formulas, which round differently. So this is a fallback for a dispatch
key below autograd that torch leaves free. It is switched by one bit of thread-local state, which
backward inherits, and costs nothing while that is off.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from relight.compat import private
from relight.compat.private import without_torch_function

_C: Any = torch._C
_KEY_NAME = "Fake"
# These make no storage, though not all their schemas say so, and are common enough to skip.
_VIEWS = (
    "_lazy_clone _unsafe_view _reshape_alias alias as_strided detach expand permute select.int "
    "set_.source_Storage_storage_offset slice.Tensor split.Tensor squeeze.dim t transpose.int "
    "unbind.int unsafe_split.Tensor unsafe_split_with_sizes unsqueeze view view.dtype"
)

Listener = Callable[[Any, bool], None]  # takes an op's results, and whether they alias its inputs


class Observer:
    def __init__(self, listener: Listener) -> None:
        self._key = _C._dispatch_key_parse(_KEY_NAME)
        if _C._dispatch_has_backend_fallback(self._key):
            raise RuntimeError(f"the dispatch key {_KEY_NAME} is taken")
        keys, exclude = _C.DispatchKeySet(self._key), _C._ExcludeDispatchKeyGuard

        def kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            with exclude(keys), without_torch_function():
                result = op(*args, **kwargs)
                listener(result, _aliases(op))
            return result

        private.hide_from_dynamo(kernel)
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries[0].fallback(kernel, _KEY_NAME)
        for name in _VIEWS.split():
            self._libraries[1].impl(name, torch.library.fallthrough_kernel, _KEY_NAME)

    def is_on(self) -> bool:
        return bool(_C._dispatch_tls_is_dispatch_key_included(self._key))

    def switch(self, on: bool) -> None:
        """For this thread."""
        _C._dispatch_tls_set_dispatch_key_included(self._key, on)


@cache
def _aliases(op: Any) -> bool:
    return any(each.alias_info for each in op._schema.returns)
