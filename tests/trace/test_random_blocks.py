"""Random blocks of views, writes, dropout and shared inputs equal plain training on every rung."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st
from support import peak

import relight
from relight.ir.graph import Stages
from relight.plan.profile import profile_of
from relight.replay.tape import Owner
from relight.trace import recorder
from relight.trace.request import Request

SIDE, LARGE = 6, 64


def write_part(a, b):
    a[1:, ::2] = b[:-1, 1::2].clone()
    return a


def write_unseen(a, _):
    with torch._C.DisableTorchFunction():
        a.detach().numpy()[0] = 0.5
    return a


def write_without_grad(a, b):
    with torch.no_grad():
        return a.add_(b.clone())


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a @ b / len(a),
    lambda a, b: torch.cat([a, b], 0)[::2],
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, _: a.sin(),
    lambda a, _: a.tanh(),
    lambda a, _: a.softmax(-1),
    lambda a, _: F.layer_norm(a, [len(a)]),
    lambda a, _: F.dropout(a, 0.3),
    lambda a, _: a.t(),
    lambda a, _: a.reshape(-1).view(a.shape),
    lambda a, _: a.detach(),
    lambda a, _: a[:1].expand(a.shape) + 0,
    lambda a, _: a.relu_(),
    lambda a, _: F.dropout(a, 0.3, inplace=True),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.mul_(b.clone()),
    lambda a, _: (a.data.mul_(0.5), a)[1],
    write_part,
    write_unseen,
    write_without_grad,
]
INDICES = st.integers(0, 40)
PROGRAMS = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), INDICES, INDICES), min_size=3, max_size=14
)


class Fixed(Request, Owner):
    """Keeps what it is told, and remembers the layout."""

    def __init__(self, keeps=frozenset(), expects=None, staged=False):
        self.keeps, self.expects, self.staged = keeps, expects, staged
        self.allowance, self.audits = 2**30, expects is None

    def recorded(self, tape, example):
        self.example, self.layout, tape.owner = example, tape.layout, self

    def backward_begins(self, tape):
        return profile_of(tape.layout).stages if self.staged else Stages()


def train(program, request):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(SIDE, SIDE, requires_grad=True),
        torch.nn.Parameter(torch.randn(SIDE, SIDE)),
    )
    outside = x * 1

    def block():
        pool = [outside, outside.sin() @ weight, (x + 1).cos()]
        for step, first, second in program:
            pool.append(STEPS[step](pool[-1 - first % len(pool)], pool[second % len(pool)]))
        return sum((each * 1).sin() for each in pool[1::2])

    result = recorder.record(request, x.device, block) if request else block()
    result.sum().backward()
    return result.detach(), outside.detach(), x.grad, weight.grad, torch.get_rng_state()


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(PROGRAMS)
@example([(0, 0, 0), (0, 0, 0), (STEPS.index(write_unseen), 0, 0)])
def test_every_rung_equals_plain_training(program):
    try:
        want = train(program, None)
    except RuntimeError:
        assume(False)  # it overwrote something that autograd had saved
    torch.testing.assert_close(train(program, first := Fixed()), want, rtol=0, atol=0)
    first.example.guide.sightings += 1
    for rung in profile_of(first.layout).rungs:
        for staged in (False, True):
            request = Fixed(rung.keeps, first.example, staged)
            request.looks_closely = first.looks_closely
            torch.testing.assert_close(train(program, request), want, rtol=0, atol=0)
            # A follower meets an unseen write later than the writer, and may number it otherwise.
            is_seen = all(STEPS[step] is not write_unseen for step, _, _ in program)
            assert request.layout is first.layout or not is_seen


def test_a_kept_value_that_is_written_unseen_is_not_replayed_from():
    program = [*[(0, 0, 0)] * 4, (STEPS.index(write_unseen), 2, 0)]
    want = train(program, None)
    train(program, first := Fixed())
    first.example.guide.sightings += 1
    for value in first.layout.graph.producer:
        request = Fixed(frozenset([value]), first.example)
        torch.testing.assert_close(train(program, request), want, rtol=0, atol=0)


class RandomBlock(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.weight = program, torch.nn.Parameter(torch.randn(LARGE, LARGE) / LARGE)

    def forward(self, x):
        pool = [x * 1, x.sin() @ self.weight, (x + 1).cos()]
        for step, first, second in self.program:
            pool.append(STEPS[step](pool[-1 - first % len(pool)], pool[second % len(pool)]))
        return sum((each * 1).sin() for each in pool[1::2])


def train_stack(program, budget):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[RandomBlock(program) for _ in range(6)])
    for block in model:
        block.weight.grad = torch.zeros_like(block.weight)
    if budget:
        relight.enable(model, budget, blocks=RandomBlock)
    x = torch.randn(LARGE, LARGE)
    peaks = [peak(lambda: model(x).sum().backward()) for _ in range(3)]
    return [block.weight.grad for block in model], max(peaks)


@pytest.mark.filterwarnings("ignore::relight.RelightWarning")
@settings(max_examples=6, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(PROGRAMS, st.floats(0.1, 1))
def test_a_random_budget_holds_as_measured(program, share):
    try:
        want, plain = train_stack(program, None)
    except RuntimeError:
        assume(False)
    _, floor = train_stack(program, "min")
    budget = int(floor + share * max(plain - floor, 0))
    got, used = train_stack(program, budget)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert used <= 1.05 * budget  # which is so small that one tensor is 4% of it
