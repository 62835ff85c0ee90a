"""Seeing the calls that reach torch's kernels, and the storages that those make, on any device.

A CPU has no allocator counters, and only one profiler can run. A `TorchDispatchMode` would do, but
under one torch picks other formulas, which round differently. So these are kernels for a dispatch
key below autograd that torch leaves free. It is switched by one bit of thread-local state, which
backward inherits, and costs nothing while that is off. A second key shows a kernel's own scratch.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch

from relight.compat import private
from relight.compat.private import without_torch_function

_C: Any = torch._C
_OUTER, _INNER = "Fake", "DeferredInit"
# These make no storage, and are common enough to skip.
_VIEWS = (
    "_lazy_clone _reshape_alias alias as_strided detach expand permute select.int slice.Tensor "
    "set_.source_Storage_storage_offset split.Tensor squeeze.dim t transpose.int unbind.int "
    "unsqueeze view view.dtype"
)
# These make none either. They give it an owner that does not hold the one before.
_ALIASES = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_NO_SCRATCH = ("_to_copy", "empty", "empty_like", "empty_strided", "fill_", "zeros")
_ALLOCATIONS = "empty.memory_format", "empty_strided", "resize_"
# Compiled code calls these past the dispatcher. For each, whether it gives an alias.
_COMPILED = {"_empty_strided_cpu": False, "_empty_strided_cuda": False, "_reinterpret_tensor": True}

_lock = threading.RLock()
_made: "list[Observer | None]" = []

Listener = Callable[[Any, bool], None]  # takes an op's results, and whether they alias its inputs
Interceptor = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # makes the call itself
Supplier = Callable[[Any, Callable[[], Any]], Any]  # takes a size, and a way to allocate it


class _Listening(threading.local):
    is_listening = False
    interceptor: Interceptor | None = None
    supplier: Supplier | None = None
    collectives = 0  # that were called under a supplier


class Observer:
    def __init__(self) -> None:
        self.listener: Listener = lambda *_: None
        self._thread = thread = _Listening()
        self._key, inner = (_C._dispatch_key_parse(name) for name in (_OUTER, _INNER))
        if any(map(_C._dispatch_has_backend_fallback, (self._key, inner))):
            raise RuntimeError(f"the dispatch key {_OUTER} or {_INNER} is taken")
        self._inner = inner
        outers, inners = _C.DispatchKeySet(self._key), _C.DispatchKeySet(inner)
        exclude, include = _C._ExcludeDispatchKeyGuard, _C._IncludeDispatchKeyGuard

        def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
            op, run, aliases, has_scratch = _facts_of(name)
            interceptor = thread.interceptor
            if interceptor is not None and not private.function_modes_enabled():
                interceptor = None
            with exclude(outers), without_torch_function():
                if interceptor is not None:
                    result = interceptor(op, args, kwargs)
                elif has_scratch:
                    with include(inner):
                        result = run(*args, **kwargs)
                else:
                    result = run(*args, **kwargs)
                self.listener(result, aliases)
            return result

        def allocate(name: str, /, *args: Any, **kwargs: Any) -> Any:
            _, run, aliases, _ = _facts_of(name)
            with exclude(inners), without_torch_function():
                if thread.supplier is None or aliases:
                    result = run(*args, **kwargs)
                else:
                    result = thread.supplier(args[0], partial(run, *args, **kwargs))
                self.listener(result, aliases)
            return result

        def communicate(name: str, /, *args: Any, **kwargs: Any) -> Any:
            thread.collectives += 1
            with exclude(inners), without_torch_function():
                return _facts_of(name)[1](*args, **kwargs)

        private.hide_from_dynamo(kernel, allocate, communicate)
        self._communicate, self._operators = communicate, set[str]()
        # Not one fallback for all: torch cannot call that inside a subclass's or a mode's handler.
        every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries = {"_": every, "aten": aten}
        for key in (_OUTER, _INNER):
            every.fallback(torch.library.fallthrough_kernel, key)
        for name in set(_C._dispatch_get_all_op_names()) - {f"aten::{v}" for v in _VIEWS.split()}:
            self._register(name, _OUTER, kernel)
        for name in _ALLOCATIONS:
            self._register(f"aten::{name}", _INNER, allocate)
        for name, aliases in _COMPILED.items():
            setattr(_C._dynamo.guards, name, self._seen(getattr(_C._dynamo.guards, name), aliases))

    def know_new_operators(self) -> None:
        """Finds the collectives among those that have been defined since the last call."""
        with _lock:
            for name in set(_C._dispatch_get_all_op_names()) - self._operators:
                self._operators.add(name)
                with suppress(AttributeError):  # it has a kernel, and no schema
                    if not name.startswith("aten::") and private.is_collective(_facts_of(name)[0]):
                        self._register(name, _INNER, self._communicate)

    def _seen(self, allocate: Callable[..., Any], aliases: bool) -> Callable[..., Any]:
        key, is_on = self._key, _C._dispatch_tls_is_dispatch_key_included

        def seen(*args: Any) -> Any:
            result = allocate(*args)
            if is_on(key):
                with without_torch_function():
                    self.listener(result, aliases)
            return result

        private.hide_from_dynamo(seen)
        return seen

    def _register(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        """Registers a kernel past `Library.impl`, whose checks would take ten times as long."""
        space = name.partition("::")[0]
        if space not in self._libraries:
            self._libraries[space] = torch.library.Library(space, "IMPL")
        library: Any = self._libraries[space].m
        library.impl(name, key, partial(kernel, name), False)

    def listen(self, on: bool) -> None:
        """Turns the reporting of allocations on or off, on this thread."""
        self._thread.is_listening = on
        self._switch()

    def intercept(self, interceptor: Interceptor | None) -> None:
        """On this thread, hand over the calls that are made while a torch function mode is on.

        A mode is off while it handles a call, so these are the ones that it cannot see.
        """
        self._thread.interceptor = interceptor
        self._switch()

    @contextmanager
    def supplied(self, supplier: Supplier) -> Iterator[None]:
        before, self._thread.supplier = self._thread.supplier, supplier
        try:
            with _C._IncludeDispatchKeyGuard(self._inner):
                yield
        finally:
            self._thread.supplier = before

    def works(self) -> bool:
        """Whether a call is seen once, with its scratch, and still gives its result."""
        seen: list[Any] = []
        self.listener = lambda result, _: seen.append(result)
        ones = torch.ones(4, dtype=torch.float32, device="cpu")
        self.listen(True)
        try:
            twos = ones + ones
        finally:
            self.listen(False)
        is_seen = len(seen) == 1 and seen[0] is twos
        with self.supplied(lambda *_: twos):
            is_supplied = torch.empty(4, device="cpu").tolist() == [2, 2, 2, 2]
        self.listener = lambda *_: None
        return is_seen and is_supplied

    def _switch(self) -> None:
        on = self._thread.is_listening or self._thread.interceptor is not None
        _C._dispatch_tls_set_dispatch_key_included(self._key, on)


def observer() -> Observer | None:
    """None on a torch that has taken its dispatch keys, or treats them in another way."""
    if not _made:
        with _lock, ThreadPoolExecutor(1) as pool:  # outside the caller's modes
            _made[:] = _made or [pool.submit(_make).result()]
    return _made[0]


def _make() -> Observer | None:
    try:
        return made if (made := Observer()).works() else None
    except Exception:
        return None


def supplied(supplier: Supplier) -> AbstractContextManager[None]:
    """On this thread, `supplier` gives each new empty tensor, those that C++ asks for too."""
    return found.supplied(supplier) if (found := observer()) else nullcontext()


def know_new_operators() -> None:
    if found := observer():
        found.know_new_operators()


def collectives_seen() -> int:
    """Counts this thread's collectives under a supplier. A backend does not number all."""
    return found._thread.collectives if (found := observer()) else 0


def hidden(is_hidden: bool) -> AbstractContextManager[None]:
    """Hides work from the gauge, whose dispatch key would also fail the compiler's guards."""
    guard: AbstractContextManager[None] = _C._SetExcludeDispatchKeyGuard(_outer_key(), is_hidden)
    return guard


@cache
def _outer_key() -> Any:
    return _C._dispatch_key_parse(_OUTER)


@cache
def _facts_of(name: str) -> tuple[Any, Callable[..., Any], bool, bool]:
    """The op, its kernel, whether it gives an alias, and whether to look inside it.

    Most calls are pointwise, and looking doubles their cost.
    """
    space, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
    aliases = any(each.alias_info for each in op._schema.returns) or packet in _ALIASES
    has_scratch = space == "aten" and torch.Tag.pointwise not in op.tags and not aliases
    is_usual = type(op) is private.OPERATOR_TYPES[0]
    return op, op._op if is_usual else op, aliases, has_scratch and packet not in _NO_SCRATCH


@cache
def below_autograd(op: Any) -> Callable[..., Any]:
    """`op` as an interceptor gets it, when autograd has already done its part."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)

    return call
