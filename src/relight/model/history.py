"""What one block has learnt from its earlier runs."""

from collections.abc import Callable, Hashable

from torch import nn

from relight.budget.books import Books
from relight.budget.log import BlockLog
from relight.compat import modules
from relight.ir.layout import Layout
from relight.ir.trace import Trace
from relight.model.expectations import Expectations
from relight.replay import audit
from relight.replay.tape import Tape
from relight.rows.tiles.choice import TileHistory
from relight.values import engines


class History:
    """Of any checkpointed function."""

    def __init__(self) -> None:
        self.tape: Callable[[], Tape | None] = lambda: None  # its last one, while that lives
        self.audits = audit.Schedule()

    def runs_again(self) -> None:
        if (tape := self.tape()) is not None:
            tape.expect_pointers()


class BlockHistory(History):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.layout: Layout | None = None  # of its last taped run
        self.traces: dict[Hashable, Trace] = {}  # the last one for each form of its arguments
        self.input_bytes = 1
        self.log = BlockLog(name)  # of its last taped run
        self.extra_audits = 0
        self.kind = -1
        self.talks = False  # to other ranks, so that its backward may begin with collectives
        self.has_backward_hooks = False
        self.tiling = TileHistory()
        self.is_tiled = False  # the step of its last run was

    def may_be_rebuilt_from(self, books: Books, module: nn.Module) -> bool:
        """Whether its weights are there before its backward, to rebuild its output from."""
        return not (
            engines.is_sharded(module) or self.has_backward_hooks or books.lessons.weights_move
        )

    def look_at(self, module: nn.Module, expectations: Expectations) -> None:
        self.kind = expectations.kind_of(module)
        self.has_backward_hooks = any(map(modules.has_backward_hooks, module.modules()))
