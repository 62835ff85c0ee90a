"""Argument types that both commands use."""

import argparse
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def explained(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse replaces a ValueError's message with its own, which names no fix."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
