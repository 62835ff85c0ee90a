"""Tiles as the rung below the floor: whether a batch needs them, and how large they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from relight.budget import messages, policy
from relight.budget.log import BlockLog
from relight.budget.step import Step
from relight.compat.devices import rates_of
from relight.ir.op import Summary
from relight.plan.profile import profile_of
from relight.rows.tiles.program import TileProgram

SECONDS_PER_COMPILED_CALL = 2e-4  # for the host, with the guards and the node in the graph
_INPUTS_THAT_STAY = 3  # the model's own, the present one, and one on its way
_FEWEST_ROWS = 16  # in a tile: below that, reading the weights is all that a product does
_AMPLE_ROWS = 1024  # with these, a card's products run at nearly their full speed
_MOST_TILES = 64
_TRIFLE = 0.02  # of a stretch's time. To save less, larger tiles are not worth their memory
_LAST_RESORT = messages.last_resort("row-wise work runs in tiles", "tile")


@dataclass(slots=True)
class TileHistory:
    """One block's work without tiles, on the largest input that showed it."""

    input_bytes: int = 0
    work_bytes: int = 0
    is_linear: bool = False  # in that input, as far as is known
    need: tuple[int, int] = 0, 0  # the last step in which it stayed whole, and that one's estimate
    excess: float = 0.0  # that such a step has taken beyond that, per byte of input
    is_bypassed: bool = False  # C++ has read a lazy tensor, which is right but saves nothing


class Size(NamedTuple):
    tiles: int
    is_compiled: bool


class TileChoice:
    """For one run of a block. Once a batch is known not to fit, all that follows is tiled.

    Where the user has not allowed tiles, they are a last resort for what the card cannot hold.
    """

    def __init__(self, step: Step, history: TileHistory, block_bytes: int, drops_inputs: bool):
        self._step, self.history, self.block_bytes = step, history, block_bytes
        # A step that is at the floor only to be careful has its whole budget to fit in.
        self._limit, self._drops_inputs = min(step.budget, step.ledger.ceiling), drops_inputs
        self._is_allowed, self._rates = step.books.options.tile, rates_of(step.device.place.type)
        self._is_card = step.device.is_card or step.books.priced_for == "cuda"
        self.compile: Callable[..., Any] | None = None  # runs a tile as one graph

    @property
    def is_tiled(self) -> bool:
        return self._step.log.is_tiled

    def may_tile(self) -> bool:
        """Whether this block may need tiles. If not, the usual recorder spares the host's time."""
        history, before = self.history, self._step.books.logbook.before
        if before.peak_in_blocks and history.need[0] == before.number:
            nbytes = max(max(each.input_bytes for each in before.entries), 1)
            history.excess = max(history.excess, (before.peak_in_blocks - history.need[1]) / nbytes)
        ratio = self.block_bytes / max(history.input_bytes, 1)
        growths = ratio, ratio if history.is_linear else ratio**2
        least, most = sorted(history.work_bytes * each for each in growths)
        self._step.log.is_tiled |= self._is_allowed and not self._fits(least)
        return self.is_tiled or not history.work_bytes or not self._fits(most)

    def sizes(self, programs: list[TileProgram | None]) -> list[Size | None]:
        """Decides how each of these stretches is tiled. None for one that stays whole."""
        if not any(programs):
            return []
        whole_bytes = max(each.whole_bytes for each in programs if each)
        self._learn(whole_bytes + self.block_bytes)  # with what the stretch reads
        step = self._step
        if not (self.is_tiled or self._is_allowed) and step.ledger.cannot_hold(whole_bytes):
            step.books.warner.once("tiles", _LAST_RESORT)
            step.log.is_tiled = True
        return [self._size(each) if each and self.is_tiled else None for each in programs]

    def recorded(self, log: BlockLog) -> None:
        """Learns a block's work from a tape with no tiles, which shows all of it."""
        if log.layout is not None and not log.layout.summaries:
            self._learn(profile_of(log.layout).backward_peak(staged=True))

    def _learn(self, work: int) -> None:
        history, log = self.history, self._step.log
        known = max((history.input_bytes, history.work_bytes), (self.block_bytes, work))
        history.input_bytes, history.work_bytes = known
        log.is_tiled |= self._is_allowed and not self._fits(work)
        if self._is_allowed and not log.is_tiled:
            history.need = max(history.need, (log.number, self._held() + work))

    def _fits(self, work: float) -> bool:
        return self._held() + work + self.history.excess * self.block_bytes <= self._limit

    def _held(self) -> int:
        """What the step holds at its floor, beside one block's work."""
        step, nbytes = self._step, self.block_bytes
        entries, books = step.log.entries, step.books
        earlier = entries[-step.blocks_run :][1:-1]
        drops_inputs = self._drops_inputs and (not earlier or any(x.chained for x in earlier))
        inputs = policy.inputs_at_the_floor(max(books.block_count, 1), drops_inputs)
        inputs *= max(books.lessons.most_forwards, step.forwards())
        pins = sum(entry.pinned_bytes for entry in entries)
        if step.offloads and step.ledger.shipping.could_take(books.block_count * nbytes + pins):
            inputs, pins = min(inputs, _INPUTS_THAT_STAY), 0
        # A mask is unseen before the first block, and a pin after it.
        return inputs * nbytes + max(pins, step.intervals.most_unseen(nbytes))

    def _size(self, program: TileProgram) -> Size | None:
        """How many tiles, and whether they are compiled. None if the stretch stays whole."""
        if self.compile and program.to_compile:
            count = self._count(program, program.compiled_facts)
            spared = (program.facts.moved_bytes - program.compiled_facts.moved_bytes) / count
            if spared > SECONDS_PER_COMPILED_CALL * self._rates.bandwidth:
                return Size(count, True)
        count, price = self._count(program, program.facts), 2 * program.facts.sum_bytes
        saved = min(program.inner_bytes, program.whole_bytes)
        return Size(count, False) if count > 1 and saved > price + self.block_bytes // 2 else None

    def _count(self, program: TileProgram, facts: Summary) -> int:
        """Chooses the number of tiles: the fewest that fit, while fewer still save time."""
        work, rows, length = facts.scratch_bytes, program.rows, program.output_rows.length
        count, ample = 1, min(length, rows // _AMPLE_ROWS)
        # At the floor a tile takes twice the block's input, or an eighth if it stays long.
        most = min(length, rows // _FEWEST_ROWS, _MOST_TILES)
        while work > 2 * count * self.block_bytes and 2 * count <= most:
            count *= 2
        while 8 * work > count * self.block_bytes and 2 * count <= ample:
            count *= 2
        # Beside the stretch's edges lies a residual's gradient. The tape gets half of the rest.
        spare = self._limit - self._held() - program.edge_bytes - self.block_bytes - facts.sum_bytes
        while count > 1:
            larger = 2 * work / count
            is_short = self._is_card and count > ample
            pays = 2 * larger <= spare and self._overhead(facts, rows) * count > 2 * _TRIFLE
            if not (pays or (is_short and (larger <= spare or not self._limit))):
                break
            count //= 2
        return count

    def _overhead(self, facts: Summary, rows: int) -> float:
        """What each tile costs the host and the weights' traffic, in the stretch's own time."""
        rates = self._rates
        weights = facts.flops / rows + facts.sum_bytes  # a weight has 2 bytes, and 2 FLOPs a row
        each = weights / rates.bandwidth + facts.calls * rates.per_call
        return each / (facts.flops / rates.half_flops + facts.moved_bytes / rates.bandwidth)

    def splits_attention(self, work: int) -> bool:
        """Whether its backward, which takes so much, would set the floor above the budget."""
        return self.is_tiled and self._step.device.is_card and not self._fits(work)
