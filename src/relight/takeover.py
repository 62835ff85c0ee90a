"""Puts relight behind the checkpointing switches of a script that knows nothing of it.

Nothing heavy is imported here: each library is patched when the script imports it, so that the
environment variables that a script sets first still take effect.
"""

import atexit
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import wrapt

from relight.sizes import Budget, format_size, parse_budget

# The module whose import is waited for, and the integration that then patches it.
_PATCHES = {
    "transformers.modeling_utils": "transformers",
    "transformers.trainer": "trainer",
    "accelerate.accelerator": "accelerate",
    "torch": "scalers",
    "deepspeed": "deepspeed",
}


@dataclass
class Takeover:
    budget: Budget = "auto"
    chunk_loss: bool = False
    offload: bool = False
    check: bool = False
    report: bool = False
    last_manager: Any = None
    unannounced: str = ""

    def say(self, text: str) -> None:
        if int(os.environ.get("RANK", "0")) == 0:
            print(text, file=sys.stderr, flush=True)

    def take(self, model: Any, offload: bool = False) -> bool:
        """Enable relight on a model that asks for checkpointing. False if it has no blocks."""
        from relight.api import enable, has_head
        from relight.runtime.discovery import NoBlocksError
        from relight.runtime.forward import manager_of

        chunk_loss, offload = self.chunk_loss and has_head(model), self.offload or offload
        try:
            enable(model, self.budget, chunk_loss=chunk_loss, offload=offload)
        except NoBlocksError:
            self.say(
                f"relight: {type(model).__name__} has no repeated blocks, and is left as it is."
            )
            return False
        manager = self.last_manager = manager_of(model)
        assert manager is not None
        self.unannounced = self.describe(model, manager)
        if "transformers.trainer" in sys.modules:
            manager.on_step = self.announce  # unless a Trainer starts first, with more to say
        else:
            self.announce()
        return True

    def describe(self, model: Any, manager: Any) -> str:
        options = manager.options
        budget = options.budget
        return (
            f"relight: checkpointing {manager.block_count} blocks of {type(model).__name__}, "
            f"budget {format_size(budget) if isinstance(budget, int) else budget}"
            f"{', chunked loss' * options.chunk_loss}{', offload' * options.offload}"
        )

    def announce(self) -> None:
        line, self.unannounced = self.unannounced, ""
        if line:
            self.say(f"{line}.")

    def trainer_begins(self, model: Any, facts: str) -> None:
        from relight.runtime.forward import manager_of

        if (manager := manager_of(model)) is not None:
            self.last_manager, self.unannounced = manager, ""
            self.say(f"{self.describe(model, manager)}; {facts}.")

    def check_and_say(self, model: Any, loss_fn: Any, owners: Any, but_not: Any) -> None:
        """`owners` are put back afterwards too, as the model is."""
        from relight.doctor import check
        from relight.doctor.snapshot import including

        with including(*owners, but_not=but_not):
            self.say(str(check(model, loss_fn)))

    def finish(self) -> None:
        self.announce()
        api = sys.modules.get("relight.api")
        manager: Any = self.last_manager or (api and api.latest_manager)
        if manager is None:
            self.say(
                "relight: never took over, because nothing turned checkpointing on. Set "
                "gradient_checkpointing=True, or call relight.enable(model)."
            )
        elif self.report:
            from relight.reporting import report_of

            self.say(str(report_of(manager)) if manager.log.entries else "relight: no step ran.")


_takeover: Takeover | None = None


def install(
    budget: int | str = "auto",
    *,
    chunk_loss: bool = False,
    offload: bool = False,
    check: bool = False,
    report: bool = False,
) -> None:
    """From now on, use relight wherever transformers, PEFT or accelerate turn checkpointing on.

    This is `relight run` as one call, for notebooks. `check` runs `relight.check` on a Trainer's
    first batch, and `report` prints the report at exit. The rest is as for `relight.enable`.
    Calling it again changes the settings for the models still to come.
    """
    global _takeover
    parsed = parse_budget(budget)
    is_first = _takeover is None
    takeover = _takeover = _takeover or Takeover()
    takeover.budget, takeover.chunk_loss, takeover.offload = parsed, chunk_loss, offload
    takeover.check, takeover.report = check, report
    if is_first:
        atexit.register(takeover.finish)
        for module, integration in _PATCHES.items():
            wrapt.register_post_import_hook(_patcher(integration, takeover), module)


def _patcher(integration: str, takeover: Takeover) -> Callable[[Any], None]:
    return lambda module: import_module(f"relight.integrations.{integration}").patch(
        module, takeover
    )
