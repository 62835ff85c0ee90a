"""Sizes in bytes, as people type and read them."""

import numbers
import re
from decimal import Decimal
from typing import Literal

Budget = int | Literal["min", "auto"]

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?")
_EXAMPLES = 'a number of bytes, or a size such as "20GiB" or "1.5 GB"'


def parse_size(size: object) -> int:
    """Bytes. "GB" is decimal; "GiB", "Gi" and a bare "G" are binary."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        text = repr(float(size))
    elif isinstance(size, str):
        text = size.strip().lower().replace("_", "")
    else:
        raise TypeError(f"{size!r} is not a size: give {_EXAMPLES}")
    if text.startswith("-"):
        raise ValueError(f"{size!r} is negative: give {_EXAMPLES}")
    if not (match := _SIZE.fullmatch(text)):
        hint = ", with a point for decimals and no commas" if "," in text else ""
        raise ValueError(f"{size!r} is not a size: give {_EXAMPLES}{hint}")
    number, prefix, binary, suffix = match.groups()
    if not prefix and Decimal(number) % 1:
        raise ValueError(
            f"{size!r} is not a whole number of bytes: add a unit, as in '{number}GiB'"
        )
    base = 1000 if suffix and not binary else 1024
    return int(Decimal(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0))


def parse_budget(budget: object) -> Budget:
    word = budget.strip().lower() if isinstance(budget, str) else None
    if word == "min":
        return "min"
    if word == "auto":
        return "auto"
    try:
        return parse_size(budget)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f'budget {error}; "min" and "auto" work too. The budget is what a step may take '
            "beyond weights, gradients and optimizer state, not the size of the card."
        ) from None


def format_size(size: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size:.0f} B"
