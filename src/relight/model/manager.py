"""What the wrappers of one enabled model share."""

from dataclasses import asdict, replace
from typing import Any

from relight.budget.account import Account
from relight.budget.options import Options
from relight.model.compiling import Compiler
from relight.model.expectations import Expectations
from relight.model.swapping import SwapWatch
from relight.trace import recorder, selftest


class Manager:
    def __init__(self, options: Options) -> None:
        self.account = Account(options)
        self.books = self.account.books
        self.expectations = Expectations()
        self.compiler = Compiler(self.books.left_out)
        self.swaps = SwapWatch(self.books)
        self.account.on_step["swaps"] = self.swaps.step_begins
        self.paused = False  # by transformers' own switch
        self.has_run = False  # any of its blocks, in whatever way
        self.failure = selftest.failure()
        self.may_own_casts = True
        self.never_tiled: dict[type, str] = {}  # why, by the class of the block
        self.plain_run: Any = None  # the `PlainRun` of the present forward
        self._saved: dict[str, Any] = {}

    @property
    def options(self) -> Options:
        return self.books.options

    def saved_state(self) -> dict[str, Any]:
        """Plain settings, in one object, so that all wrappers of a copy share one manager."""
        self._saved.clear()
        count = self.books.block_count
        self._saved.update(asdict(self.options), paused=self.paused, block_count=count)
        return self._saved

    def configure(self, options: Options) -> None:
        if options != self.options:
            self.plain_run, self.compiler.first_step = None, 0
        if replace(self.options, budget=options.budget) != options:
            self.compiler = Compiler(self.books.left_out)
        if not self.failure:
            recorder.intercept()
        self.paused = False
        self.account.configure(options)
