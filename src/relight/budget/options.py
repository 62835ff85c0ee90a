"""One model's settings."""

from dataclasses import dataclass

from relight.sizes import Budget


@dataclass(frozen=True)
class Options:
    budget: Budget = "auto"
    chunk_loss: bool = False
    offload: bool | None = None
    compile: bool = False
    tile: bool = False
    fast: bool = False  # so an option that does not apply is left out in silence
    forbidden: tuple[str, ...] = ()  # the options that were given as False

    @classmethod
    def of(cls, budget: Budget, fast: bool, offload: bool | None, **rounding: object) -> "Options":
        """Resolves `enable`'s arguments. One that changes rounding follows `fast` if None."""
        forbidden = tuple(sorted(name for name, x in rounding.items() if x is not None and not x))
        if rounding.get("tile") is None and budget == "min":  # no batch could be said to need them
            rounding["tile"] = False
        chosen = {name: bool(fast if flag is None else flag) for name, flag in rounding.items()}
        offload = None if offload is None else bool(offload)
        return cls(budget, offload=offload, fast=bool(fast), forbidden=forbidden, **chosen)

    def may_resort_to(self, name: str) -> bool:
        """Whether a step on a card may take that option by itself, where it would die without."""
        return self.budget == "auto" and name not in self.forbidden

    def given(self, name: str) -> bool | None:
        """Gives the option's value as a user would pass it to `enable`."""
        # What `fast` has turned on stays None, so that it is left out where it does not apply.
        is_by_fast = self.fast and not (name == "tile" and self.budget == "min")
        return False if name in self.forbidden else (getattr(self, name) and not is_by_fast) or None
