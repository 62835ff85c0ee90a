import itertools
import random

import pytest
from support import loss_of, stack

import relight
from relight.cache import Cache
from relight.ir.graph import Graph, Node
from relight.plan import chain, ladder, pricing
from relight.plan.costs import Cost, seconds_of
from relight.plan.cut import cheapest_to_keep


def random_graph(seed, calls=8):
    draw = random.Random(seed)
    reads = [tuple(draw.sample(range(call + 1), min(call + 1, 2))) for call in range(calls)]
    nodes = tuple(Node("call", each, (call + 1,), ()) for call, each in enumerate(reads))
    saves = tuple((value, value) for value in draw.sample(range(1, calls + 1), 4))
    sizes = [draw.randint(1, 50) for _ in range(calls + 1)]
    costs = [Cost(draw.randint(1, 50) * 1e-6, 0) for _ in range(calls)]
    return Graph(nodes, saves, (), frozenset()), sizes, costs


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_as_cheap_as_the_best_of_all_sets(seed):
    (graph, sizes, costs), price = random_graph(seed), 1e-6

    def total(kept):
        replay = seconds_of(graph.slice(graph.saved, set(kept)), costs)
        return replay + price * sum(sizes[value] for value in kept)

    every = (s for n in range(9) for s in itertools.combinations(graph.producer, n))
    found = cheapest_to_keep(graph, sizes, costs, graph.saved, set(), price)
    assert total(found) == pytest.approx(min(map(total, every)))


@pytest.mark.parametrize("calls", [8, 1000])
def test_a_ladder_is_nested_from_nothing_to_no_replay(calls):
    graph, sizes, costs = random_graph(1, calls)
    rungs = ladder.build_ladder(graph, sizes, costs)
    assert rungs[0] == frozenset()
    assert all(low < high for low, high in itertools.pairwise(rungs))
    assert graph.slice(graph.saved, rungs[-1]).instructions == ()


def test_a_slice_frees_each_value_at_its_last_use():
    nodes = Node("a", (0,), (1,), ()), Node("b", (1,), (2,), ()), Node("c", (1, 2), (3,), ())
    program = Graph(nodes, (), (), frozenset()).slice({3}, set())
    assert [(each.call, each.frees) for each in program.instructions] == [
        (0, (0,)),
        (1, ()),
        (2, (1, 2)),
    ]


@pytest.mark.parametrize("blocks", [1, 2, 3, 7, 32, 80, 126])
def test_a_chain_never_holds_more_than_the_root_of_twice_its_length(blocks):
    dropped, most, run, kept = chain.droppable(blocks), 0, 0, 0
    for place in range(blocks):
        kept, run = (kept, run + 1) if place in dropped else (kept + 1, 0)
        most = max(most, kept + run)
    assert most == chain.fewest_inputs(blocks) <= (2 * blocks) ** 0.5 + 1
    assert len(dropped) == blocks - most


def test_layers_and_lengths_share_ladders(monkeypatch):
    built, build = [], pricing.build_ladder
    monkeypatch.setattr(pricing, "build_ladder", lambda *x: built.append(1) or build(*x))
    model = relight.enable(stack(lambda h: h.erf().erf(), depth=20), 600_000)
    for rows in range(40, 70):
        loss_of(model, rows).backward()
    assert 1 <= len(built) <= 2


def test_a_cache_forgets_its_oldest_entries():
    cache = Cache(10)
    for key in range(100):
        cache.put(key, key, weight=3)
    assert (len(cache), cache.get(96), cache.get(97)) == (3, None, 97)
