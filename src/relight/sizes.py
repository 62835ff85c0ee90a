"""Sizes in bytes, as people type and read them."""

import math
import numbers
import re
from collections.abc import Callable
from decimal import Decimal

from relight.errors import warn

Budget = int | str  # bytes, "min", "auto", or a share of the device such as "80%"

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?")
_EXAMPLES = 'a number of bytes, or a size such as "20GiB" or "1.5 GB"'
_SHARE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%")
_FRACTION = re.compile(r"0*\.0*[1-9]\d*")
_MOST_BYTES = 2**63  # so that sys.maxsize is a size
_FEW_BYTES = 1000  # no step fits in fewer, and no card has as many GiB
_NOT_THE_CARD = (
    "The budget is what a step may take beyond weights, gradients and optimizer state, not the "
    "size of the card."
)


def parse_size(size: object) -> int:
    """Bytes. "GB" is decimal; "GiB", "Gi" and a bare "G" are binary."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        text = str(size) if isinstance(size, int) else repr(float(size))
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
    base = 1000 if suffix and not binary else 1024
    unit: int = base ** ("kmgt".index(prefix) + 1 if prefix else 0)
    if float(number) * unit > _MOST_BYTES:
        raise ValueError(f"{size!r} is more than any machine has: give at most 1000000TB")
    if not prefix and Decimal(number) % 1:
        raise ValueError(
            f"{size!r} is not a whole number of bytes: add a unit, as in '{number}GiB'"
        )
    return int(Decimal(number) * unit)


def parse_budget(budget: object) -> Budget:
    word = str(budget).strip().lower() if isinstance(budget, str | numbers.Real) else ""
    if word in ("min", "auto"):
        return word
    if match := _SHARE.fullmatch(word):
        if not 0 < (percent := float(match[1])) <= 100:
            raise ValueError(
                f'budget {budget!r} is no share of a device: give one above 0 and up to "100%", or '
                f'a size such as "20GiB". {_NOT_THE_CARD}'
            )
        return f"{percent:g}%"
    if _FRACTION.fullmatch(word):
        raise ValueError(
            f'budget {budget!r} is a bare fraction: write "{100 * float(word):g}%" for a share of '
            f'the device, or "{word}GiB" for a size. {_NOT_THE_CARD}'
        )
    try:
        return parse_size(budget)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f'budget {error}; "80%", "min" and "auto" work too. {_NOT_THE_CARD}'
        ) from None


def warn_of_missing_unit(typed: object) -> None:
    """`typed` is a budget that `parse_budget` takes."""
    budget = parse_budget(typed)
    if isinstance(budget, int) and 0 < budget < _FEW_BYTES and not str(typed).strip()[-1].isalpha():
        warn(
            f"a budget of {budget} means {budget} bytes, so every step runs at the floor. You "
            f'probably meant "{budget}GiB". {_NOT_THE_CARD}'
        )


def with_unit(budget: Budget) -> str:
    """To hand on a budget that has been warned of already."""
    return f"{budget}B" if isinstance(budget, int) else budget


def share_in(budget: Budget) -> float | None:
    return float(budget[:-1]) / 100 if isinstance(budget, str) and budget.endswith("%") else None


def format_size(size: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size:.0f} B"


def rounded_up(size: int) -> str:
    """As a budget to type. It has 2% to spare, since a step plans with a little less."""
    return _to_type(size * 51 // 50, math.ceil)


def rounded_down(size: int) -> str:
    return _to_type(size, math.floor)


def _to_type(size: int, to_whole: Callable[[float], int]) -> str:
    """In the largest unit that leaves two digits."""
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 10 * 1024**power:
            return f"{to_whole(size / 1024**power)}{unit}"
    return f"{size}B"
