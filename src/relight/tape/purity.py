"""Whether a Function's Python can reach any state besides its arguments.

The audit runs a Function twice, which would itself corrupt one that counts its calls or carries
a scale. So a Function without a rule gets that far only if its code shows that it cannot.
"""

import dis
import enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from relight.tape.arguments import CONSTANT_TYPES

_STATELESS_PACKAGES = {"torch", "triton", "numpy", "math", "operator", "functools", "einops"}
_STATEFUL_NAMES = {"random", "distributed", "ops", "Generator", "seed", "manual_seed", "print"}
_STATEFUL_OPCODES = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
_MAX_FUNCTIONS = 64


def is_self_contained(function: Any) -> bool:
    seen: set[FunctionType] = set()
    roots = [function.forward, function.setup_context]
    return all(_is_stateless(root, "", seen) for root in roots)


def _is_stateless(item: Any, name: str, seen: set[FunctionType]) -> bool:
    if type(item) in CONSTANT_TYPES:
        return name.isupper() or not name  # a lower-case global is a variable
    if isinstance(item, tuple | frozenset):
        return all(_is_stateless(each, name, seen) for each in item)
    if isinstance(item, ModuleType):
        return _is_trusted(item.__name__)
    if isinstance(item, FunctionType) and not _is_trusted(item.__globals__.get("__name__", "")):
        return _function_is_stateless(item, seen)
    if isinstance(item, FunctionType) and hasattr(item, "__wrapped__"):  # such as amp.custom_fwd
        return _is_stateless(item.__wrapped__, name, seen)
    if isinstance(item, enum.EnumMeta):
        return True
    if isinstance(item, FunctionType | BuiltinFunctionType | type):
        return _is_trusted(item.__module__ or "")
    return type(item).__module__.startswith("triton.")  # a kernel


def _is_trusted(module: str) -> bool:
    parts = module.split(".")
    return parts[0] in _STATELESS_PACKAGES and _STATEFUL_NAMES.isdisjoint(parts)


def _function_is_stateless(function: FunctionType, seen: set[FunctionType]) -> bool:
    if function in seen:
        return True
    seen.add(function)
    code = function.__code__
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return (
        len(seen) <= _MAX_FUNCTIONS
        and not vars(function).keys() - {"__wrapped__"}
        and all(_is_stateless(item, "", seen) for item in defaults)
        and all(_is_stateless(x, n, seen) for x, n in zip(closure, code.co_freevars, strict=True))
        and _code_is_stateless(code, function.__globals__, seen)
    )


def _code_is_stateless(code: CodeType, scope: dict[str, Any], seen: set[FunctionType]) -> bool:
    if not _STATEFUL_NAMES.isdisjoint(code.co_names):
        return False
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in _STATEFUL_OPCODES:
            return False
        reads_global = instruction.opname == "LOAD_GLOBAL" and name in scope
        if reads_global and not _is_stateless(scope[name], name, seen):
            return False
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return all(_code_is_stateless(each, scope, seen) for each in inner)
