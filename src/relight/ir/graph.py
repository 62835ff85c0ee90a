"""The dataflow of a trace, as plain data."""

from collections.abc import Iterable, Set
from typing import NamedTuple

from relight.cache import Cache


class Node(NamedTuple):
    """One call, without its shapes."""

    name: str
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    early: tuple[int, ...]  # what it makes before its kernel starts, such as autocast's copies
    communicates: bool = False  # then the last value that it makes stands for that


class Instruction(NamedTuple):
    call: int
    stores: tuple[int, ...]
    frees: tuple[int, ...]
    stops_early: bool


class Program(NamedTuple):
    """The slice of a tape that leads from `inputs` to some wanted values."""

    instructions: tuple[Instruction, ...]
    inputs: frozenset[int]

    @property
    def made(self) -> set[int]:
        return {value for each in self.instructions for value in each.stores}


class Stages(NamedTuple):
    """Groups of saved values, each replayed when backward first needs one of them."""

    groups: tuple[frozenset[int], ...] = ()  # none: all at once
    carried: frozenset[int] = frozenset()  # the first replay keeps these for the later ones


class Graph:
    def __init__(
        self,
        nodes: tuple[Node, ...],
        saves: tuple[tuple[int, int], ...],
        outputs: tuple[int, ...],
        unkeepable: frozenset[int],
        nested: tuple[range, ...] = (),
    ) -> None:
        self.nodes = nodes
        self.saves = saves
        self.outputs = outputs
        self.unkeepable = unkeepable
        self.nested = nested
        self.producer = {value: call for call, node in enumerate(nodes) for value in node.makes}
        self.saved = frozenset(value for _, value in saves if value in self.producer)
        self.collectives = [node for node in nodes if node.communicates]
        # A collective is replayed under every plan, so what it reads is wanted as well.
        sent = [v for node in self.collectives if node.makes[-1] in self.saved for v in node.reads]
        self.worth_keeping = self.saved.union(self.producer.keys() & sent) - unkeepable
        self._programs: Cache[Program] = Cache(96)

    def program(self, wanted: frozenset[int], kept: frozenset[int] = frozenset()) -> Program:
        key = wanted, kept
        return self._programs.get(key) or self._programs.put(key, self.slice(wanted, kept))

    def slice(self, wanted: Iterable[int], kept: Set[int]) -> Program:
        """Walks the calls backwards once, so that the first read seen is a value's last use."""
        missing = {value for value in wanted if value not in kept}
        seen, inputs, instructions = set(missing), set[int](), []
        for call in range(len(self.nodes) - 1, -1, -1):
            node = self.nodes[call]
            if missing.isdisjoint(node.makes):
                continue
            stores = tuple(value for value in node.makes if value in missing)
            frees = tuple(value for value in dict.fromkeys(node.reads) if value not in seen)
            seen.update(frees)
            for value in frees:
                (inputs if value in kept or value not in self.producer else missing).add(value)
            stops_early = all(value in node.early for value in stores)
            instructions.append(Instruction(call, stores, frees, stops_early))
        return Program(tuple(reversed(instructions)), frozenset(inputs))
