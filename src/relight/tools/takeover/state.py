"""What one process has taken over, and what it says about that."""

import os
import sys
from dataclasses import asdict, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from relight.sizes import format_size, with_unit
from relight.tools.takeover.workers import Board, RunSettings

_TOOK_OVER, _DECLINED = "took over", "declined"


class Takeover:
    def __init__(self, settings: RunSettings, board: Board) -> None:
        self.settings = settings
        self.board = board
        self.last_manager: Any = None
        self.calls: Any = None  # the manager of direct calls of torch's checkpoint
        self.unannounced: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by manager
        self.reasons: set[str] = set()  # why something was left as it is
        self.is_echo = False  # another worker has said the same, and will report
        self.trainer_logs: Any = None  # of the last trainer
        self.finished_in: int | None = None
        self._given: WeakKeyDictionary[Any, RunSettings] = WeakKeyDictionary()  # by manager

    def change(self, settings: RunSettings) -> None:
        """Gives new settings to later models, and to those that had theirs from here."""
        self.settings = settings
        for manager, before in list(self._given.items()):
            now, then = asdict(_options_of(settings)), asdict(_options_of(before))
            new = {name: each for name, each in now.items() if each != then[name]}
            paused = manager.paused
            manager.configure(replace(manager.options, **new))
            manager.paused, self._given[manager] = paused, settings

    def say(self, text: str) -> None:
        if _is_first_rank():
            print(text, file=sys.stderr, flush=True)

    def _say_for_all(self, text: str) -> bool:
        """Says `text` unless another worker of the run has. Tells whether this one did."""
        if speaks := _is_first_rank() and self.board.post(text):
            self.say(text)
        return speaks

    def note_use(self) -> None:
        self.board.post(_TOOK_OVER)

    def decline(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.add(reason)
            self.board.post(_DECLINED)
            self._say_for_all(f"relight: {reason}")

    def take(self, model: Any, offload: bool = False) -> bool:
        """Enable relight on a model that asks for checkpointing. False if it has no blocks."""
        from relight.api import enable
        from relight.integrations.switches import bare_blocks
        from relight.model.discovery import NoBlocksError
        from relight.model.forward import blocks_in, manager_of

        # What is enabled already, in whole or in part, keeps its blocks and its budget.
        known, own = dict(blocks_in(model)), _options_of(self.settings)
        had = next((each.manager.options for each in known.values()), own)
        bare = bare_blocks(model) if known else []
        try:
            enable(
                model,
                with_unit(had.budget),
                blocks=[*known, *bare] or None,
                fast=had.fast or own.fast,
                offload=_first(had.offload, own.offload, offload or None),
                **{
                    x: _first(had.given(x), own.given(x)) for x in ("chunk_loss", "compile", "tile")
                },
            )
        except NoBlocksError:
            name = type(model).__name__
            self.decline(
                f"{name} has no repeated blocks, so it keeps its own checkpointing switch."
            )
            return False
        manager = manager_of(model)
        if not known:
            self._given[manager] = self.settings
        # The opening line waits for the first step. A Trainer will have more to say, and some
        # models turn their switch on and off only to see whether it works.
        if bare or not known or manager in self.unannounced or self.last_manager is None:
            self.unannounced[manager] = type(model).__name__
        self._follow(manager)
        return True

    def take_call(self, function: Any, args: Any, kwargs: dict[str, Any], stock: Any) -> Any:
        """Runs a call of torch's checkpoint under the budget, or leaves it to `stock`."""
        import relight.api  # noqa: F401  (it registers the libraries' rules)
        from relight.model import calls

        has_model = self.last_manager not in (None, self.calls)
        # Beside an enabled model, a bare function is a loss that its trainer has cut into chunks.
        if calls.is_torchs(function) or (has_model and not calls.modules_near(function, args)):
            return stock()
        options = replace(_options_of(self.settings), chunk_loss=False, compile=False)
        if self.calls is None:
            self.calls = calls.CallsManager(options)
        if why := self.calls.failure or calls.obstacle():
            self.decline(f"a call of torch's checkpoint is left to it, because {why}.")
            return stock()
        self.calls.configure(options)
        if self.last_manager is None:
            self._follow(self.calls)
            del self.calls.account.on_step["takeover"]
            self._open("the calls of torch.utils.checkpoint.checkpoint", self.calls)
            if self.settings.flags["chunk_loss"]:
                self.decline("the loss is not chunked: that needs relight.enable on the model.")
            if self.settings.flags["compile"]:
                self.decline("nothing is compiled: that needs relight.enable on the model.")
        return self.calls.run(function, args, kwargs)

    def _follow(self, manager: Any) -> None:
        self.last_manager = manager
        manager.account.on_step["takeover"] = partial(self._step_begins, ref(manager))
        self.note_use()
        if not self.board.is_owner and "multiprocessing.util" in sys.modules:
            # A worker that multiprocessing has forked ends without `atexit`.
            sys.modules["multiprocessing.util"].Finalize(None, self.finish, exitpriority=0)

    def _step_begins(self, manager: Any) -> None:
        self.last_manager = manager()
        self._announce(self.last_manager)

    def _announce(self, manager: Any) -> None:
        if name := self.unannounced.pop(manager, ""):
            self._open(f"{manager.books.block_count} blocks of {name}", manager)

    def _open(self, what: str, manager: Any, facts: str = "") -> None:
        options = manager.options
        budget = options.budget
        self.is_echo = not self._say_for_all(
            f"relight: checkpointing {what}, "
            f"budget {format_size(budget) if isinstance(budget, int) else budget}"
            f"{', chunked loss' * options.chunk_loss}{', offload' * bool(options.offload)}"
            f"{', compiled' * options.compile}{', tiles if needed' * options.tile}{facts}."
        )

    def trainer_begins(self, trainer: Any, facts: str) -> None:
        from relight.model.forward import blocks_in
        from relight.tools.report.trainer_logs import attach

        model, self.trainer_logs = trainer.model, attach(trainer, lambda: self.last_manager)
        on = [each.manager for _, each in blocks_in(model) if not each.off]
        for manager in set(on):
            self.unannounced.pop(manager, None)
            self._follow(manager)
        if on:
            self._open(f"{len(on)} blocks of {type(model).__name__}", on[0], f"; {facts}")

    def finish(self) -> None:
        if self.finished_in == os.getpid():
            return
        self.finished_in = os.getpid()
        for waiting in [each for each in self.unannounced if not each.paused]:
            self._announce(waiting)
        api = sys.modules.get("relight.api")
        manager: Any = self.last_manager or getattr(api, "latest_manager", None)
        if self.board.is_owner and manager is None and not self.board.has(_TOOK_OVER):
            self.say(self._why_not())
        if manager is not None and not self.is_echo:
            self._report(manager)
        if self.board.is_owner:
            self.board.remove()

    def _report(self, manager: Any) -> None:
        if not manager.books.logbook.last.entries:
            if self.settings.report and self.board.is_owner:
                self.say("relight: no step ran in this process.")
            return
        from relight.tools.report import Report

        report = Report(manager)
        self.say(str(report) if self.settings.report else report.summary())
        if self.trainer_logs and (whole_run := self.trainer_logs.whole_run()):
            self.say(whole_run)

    def _why_not(self) -> str:
        """Says why nothing was taken over. A script may checkpoint in ways that cannot be seen."""
        if self.board.has(_DECLINED):
            return "relight: never took over, for the reason given above."
        return (
            "relight: never took over, because it saw no switch or call that it knows. Set "
            "gradient_checkpointing=True, or call relight.enable(model). A worker that does not "
            "inherit the environment needs relight.install()."
        )


def _first(*flags: bool | None) -> Any:
    return next((each for each in flags if each is not None), None)


def _options_of(settings: RunSettings) -> Any:
    from relight.budget.options import Options

    flags: dict[str, Any] = settings.flags
    return Options.of(settings.budget, **flags)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") in ("0", "")
