"""What relight raises and warns with."""

import warnings


class ReplayError(RuntimeError):
    """A block cannot be replayed to the numbers that its forward gave."""


class RelightWarning(UserWarning):
    """The numbers are right, but memory or speed is not what was asked for."""


def modified_in_place(tensor_version: int, expected: int, place: str) -> RuntimeError:
    """Saved-tensor hooks switch off autograd's own check, so this stands in for its error."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor saved in {place} is at version {tensor_version}; expected version "
        f"{expected} instead. This fails without relight too, unless the block is compiled. Hint: "
        "torch.autograd.set_detect_anomaly(True) shows the call that saved it."
    )


def warn(message: str) -> None:
    warnings.warn(f"relight: {message}", RelightWarning, stacklevel=3)


class Warner:
    """Says each thing once."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def has_said(self, topic: str) -> bool:
        return topic in self._topics

    def once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    def forget(self, *topics: str) -> None:
        self._topics.difference_update(topics)


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


def is_out_of_memory(error: BaseException) -> bool:
    """By name, so that the command line can answer without importing torch."""
    return type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
