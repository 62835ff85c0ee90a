"""`compile=True`. Blocks that are alike share their compilation, so the tests use few kinds."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_all_budgets_agree, assert_compiled
from support import (
    BUDGETS,
    ROWS,
    WIDE,
    WIDTH,
    Block,
    assert_same_as_plain,
    batch,
    causal_model,
    flops,
    held_bytes,
    loss_of,
    one_step,
    peak,
    quantised,
    stack,
    tokens,
    with_lora,
)
from torch import nn

import relight
from relight.budget.options import Options
from relight.compat import inductor
from relight.compiled import tiles
from relight.model import compiling
from relight.model.forward import manager_of
from relight.rows.tiles import choice

pytestmark = pytest.mark.filterwarnings("ignore:.*below this batch's floor")


def dropping(depth=6):
    return stack(nn.Dropout(0.25), depth)


def compiled(budget="min", make=dropping):
    return relight.enable(make(), budget, compile=True)


def test_every_budget_gives_eager_numbers_and_eager_dropout():
    assert_all_budgets_agree(dropping, one_step)


def test_two_forwards_and_a_graph_that_is_kept():
    def step(model):
        loss = loss_of(model) + loss_of(model, ROWS // 2)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    assert_all_budgets_agree(dropping, step)


class Fresh(Block):
    """A class that no other test has compiled."""


def test_no_length_rung_or_further_layer_compiles_again(capsys):
    model = stack(nn.Dropout(0.25), block=Fresh)
    for budget in BUDGETS:
        relight.enable(model, budget, compile=True)
        for rows in (WIDTH, 7, 300, ROWS, ROWS, ROWS):
            loss_of(model, rows).backward()
    assert capsys.readouterr().err.count("relight: compiling") == 1


def test_late_in_a_run_new_code_is_compiled_only_once_that_pays(capsys, monkeypatch):
    class Late(Block):
        pass

    def is_compiled(*shape):
        model(torch.randn(*shape, WIDTH, requires_grad=True)).sum().backward()
        return {"compiled" in row["notes"] for row in relight.report(model).to_dict()["rows"]}

    model = relight.enable(stack(depth=2, block=Late), "1GiB", compile=True)
    assert [is_compiled(ROWS + step) for step in range(6)] == [{True}] * 6
    assert (is_compiled(2, ROWS), is_compiled(7), is_compiled(2, ROWS)) == (
        {False},
        {True},
        {False},
    )
    assert capsys.readouterr().err.count("relight: compiling") == 1
    monkeypatch.setattr(compiling, "SECONDS_TO_COMPILE", 5e-4)
    assert [is_compiled(2, ROWS) for _ in range(9)][-1] == {True}


def test_each_option_overrides_fast():
    def options(**given):
        found = manager_of(relight.enable(stack(), **given)).options
        return found.chunk_loss, found.compile, found.tile

    assert options(fast=True) == (True, True, True)
    assert options(fast=True, compile=False) == (True, False, True)
    assert options(fast=True, budget="min") == (True, True, False)
    assert options(fast=False, tile=True) == (False, False, True)
    at_the_floor = Options.of("min", True, None, tile=True, chunk_loss=False, compile=None)
    assert [*map(at_the_floor.given, ("tile", "chunk_loss", "compile"))] == [True, False, None]


def test_fast_leaves_a_call_eager_that_would_be_slower_compiled():
    class Small(Block):
        pass

    model = relight.enable(stack(depth=2, block=Small), "1GiB", fast=True)
    for rows in (8, 2**15, 8):
        loss_of(model, rows).backward()
        assert ("compiled" in relight.report(model).to_dict()["rows"][0]["notes"]) == (rows > 8)


def test_the_report_names_the_modules_of_a_forward_that_was_patched_in():
    def forward(self, x):
        return self.down(self.up(x).sin())

    class Patched(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Module()
            self.mlp.up, self.mlp.down = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH)
            self.mlp.forward = forward.__get__(self.mlp)

        def forward(self, x):
            return x + self.mlp(x)

    model = relight.enable(nn.Sequential(Patched(), Patched()), "1GiB", compile=True)
    one_step(model)
    one_step(model)
    rows = str(relight.report(model).to_dict()["rows"])
    assert "mlp.up" in rows and "__self__" not in rows


def test_the_budget_holds_and_buys_compute():
    rows, model = 4096, dropping(depth=8)
    plain = peak(lambda: loss_of(model, rows).backward())
    costs = []
    for share in (0.3, 0.4):
        budget = int(share * plain)
        relight.enable(model, budget, compile=True)
        for each in (rows, rows // 3, rows, rows, rows):
            assert peak(lambda n=each: loss_of(model, n).backward()) <= budget
        costs.append(flops(lambda: loss_of(model, rows).backward()))
        assert 0.7 * budget < relight.report(model).to_dict()["measured_peak_bytes"] <= budget
    assert costs[1] < costs[0]


def test_what_the_floor_measures_holds_for_a_block_that_keeps_everything():
    model = with_lora(causal_model(intermediate_size=512), lora_dropout=0.0)
    model.enable_input_require_grads()
    inputs = tokens(2, 256)
    (step := lambda: model(**inputs).loss.backward())()
    for budget in range(10 * 2**20, 14 * 2**20, 2**20):
        relight.enable(relight.disable(model), budget, compile=True)
        assert max(peak(step) for _ in range(2)) <= budget


def test_with_tiles_a_batch_that_fits_is_compiled_and_one_that_does_not_is_tiled():
    model = stack(depth=4)
    budget = peak(lambda: loss_of(model, 4096).backward()) // 5
    relight.enable(model, budget, compile=True, tile=True)
    one_step(model)
    for rows in (ROWS, 4096, ROWS, 4096):
        assert peak(lambda n=rows: loss_of(model, n).backward()) <= budget
        facts = relight.report(model).to_dict()
        assert bool(facts["tiled"]) == (rows > ROWS) != ("compiled" in facts["rows"][0]["notes"])


def test_a_tile_is_one_graph_for_all_lengths(monkeypatch):
    def step(model, rows=1000, again=False):
        torch.manual_seed(rows)
        weights, loss = list(model.parameters()), loss_of(model, rows)
        found = torch.autograd.grad(loss, weights, create_graph=again)
        found = torch.autograd.grad(found[0].square().sum(), weights[:2]) if again else found
        return torch.cat([each.flatten() for each in found])

    def middle(h):
        return (2 * h).tanh() * h.sin()

    graphs, whole = [], inductor.compile_training

    def noting(graph, *others):
        graphs.extend([graph] * ("tiles" in others[1].__module__))
        return whole(graph, *others)

    monkeypatch.setattr(inductor, "compile_training", noting)
    plain = stack(middle, depth=2)
    step(relight.enable(copy.deepcopy(plain), "min", compile=True, tile=True))
    assert not graphs  # tiles this small would not pay for the calls
    monkeypatch.setattr(choice, "SECONDS_PER_COMPILED_CALL", 0)
    model = relight.enable(copy.deepcopy(plain), "min", compile=True, tile=True)
    for given in [(), (1200,), (901,), (1000, True)]:
        got, want = step(model, *given), step(plain, *given)
        assert (got - want).norm() < 1e-5 * want.norm()
    # One for forward, and one for backward.
    assert len(graphs) == 2 and all("tanh" in x.code and "linear" in x.code for x in graphs)
    assert [x["call"] for x in relight.report(model).to_dict()["rows"][-1]["pinned"]] == ["input"]


@pytest.mark.parametrize("kind", ["lora", "4-bit", "mixtral"])
def test_compiled_tiles_of_a_language_model_give_eager_gradients(kind, monkeypatch):
    made, run = [], tiles.run
    monkeypatch.setattr(choice, "SECONDS_PER_COMPILED_CALL", 0)
    monkeypatch.setattr(tiles, "run", lambda *given: made.append(run(*given)) or made[-1])
    build = (
        quantised
        if kind == "4-bit"
        else partial(causal_model, "mixtral" if kind == "mixtral" else "llama")
    )
    model, found = with_lora(build(num_hidden_layers=2), lora_dropout=0.1 * (kind == "lora")), []
    model.enable_input_require_grads()
    for budget in (None, "min"):
        torch.manual_seed(0)
        model.zero_grad()
        if budget:
            relight.enable(model, budget, compile=True, tile=True)
        model(**tokens(2, 250)).loss.backward()
        found.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert (found[1] - found[0]).norm() < 1e-5 * found[0].norm()
    assert made and (kind == "mixtral" or all(each is not None for each in made))


def test_the_very_first_run_saves_memory_too():
    class First(Block):
        pass

    model = stack(nn.Dropout(0.25), block=First)
    plain = held_bytes(lambda: loss_of(model))
    relight.enable(model, "min", compile=True)
    assert held_bytes(lambda: loss_of(model)) < plain / 8


def test_a_hook_on_one_block_is_not_lost_in_a_shared_compilation():
    def step(model):
        one_step(model)
        handle = model[2].norm.register_forward_hook(lambda _, __, result: 2 * result)
        loss = one_step(model)
        handle.remove()
        return loss

    assert_all_budgets_agree(dropping, step, ["min"])


def test_a_global_hook_that_comes_after_compiling_runs_and_goes():
    def double(module, _, result):
        return 2 * result if isinstance(module, nn.LayerNorm) else None

    def step(model):
        one_step(model)
        with nn.modules.module.register_module_forward_hook(double):
            one_step(model)
        return one_step(model)

    with pytest.warns(relight.RelightWarning, match="global module hook"):
        assert_all_budgets_agree(dropping, step, ["min"])


class Thresholds(Block):
    """Backward must find the very elements that forward found."""

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        least = hidden.topk(2).values[..., -1:]
        return x + self.down(hidden * (hidden >= least)) / hidden.max() + hidden.amax(1, True)


def test_comparisons_under_autocast_come_out_in_backward_as_in_forward():
    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        return loss

    make = partial(stack, depth=2, block=Thresholds)
    assert_all_budgets_agree(make, step, ("min", 2**30), tolerance=0.02)


class InFloat32(Block):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            hidden = self.down(self.up(x).tanh())
        return hidden, (2 * hidden).sin()


def test_a_float32_region_stays_so_in_backward_and_a_result_may_be_written():
    def step(model):
        hidden = batch()
        with torch.autocast("cpu", torch.bfloat16):
            for block in model:
                hidden, other = block(hidden)
                hidden += other
        (loss := hidden.square().mean()).backward()
        return loss

    assert_all_budgets_agree(partial(stack, depth=2, block=InFloat32), step, ("min", 2**30))


class Shifted(Block):
    def __init__(self, middle):
        super().__init__(middle)
        self.register_buffer("shift", torch.rand(WIDE))

    def forward(self, x):
        return self.down((self.up(self.norm(x.sigmoid())) + self.shift).tanh())


@pytest.mark.parametrize("seen", [False, True])
def test_what_eager_backward_does_not_read_may_change_before_it(seen):
    def step(model):
        hidden = batch().clone()
        for block in model:
            update = block(hidden)
            (hidden if seen else hidden.data).add_(update if seen else 0.5)
            hidden = hidden + update
            (block.shift if seen else block.shift.data).add_(0.5)
        (loss := hidden.square().mean()).backward()
        return loss

    assert_all_budgets_agree(partial(stack, depth=3, block=Shifted), step, ("min", 2**30))


def test_a_bias_that_changes_before_backward_is_not_read_by_it():
    def step(model):
        loss = loss_of(model)
        model[1].norm.bias.data.add_(0.5)
        loss.backward()
        return loss

    make = partial(stack, depth=3, block=Shifted)
    assert_all_budgets_agree(make, lambda model: one_step(model) + step(model), [2**30])


class ScaledByACopy(Shifted):
    def forward(self, x):
        return x + self.down(self.up(x) * self.shift.clone())


class Divide(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, divisor):
        ctx.save_for_backward(1 / divisor)
        return x / divisor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


class Divided(Shifted):
    def forward(self, x):
        return x + self.down(Divide.apply(self.up(x), self.shift))


def step_that_updates_buffers(model):
    loss = loss_of(model)
    for buffer in model.buffers():
        buffer.data.add_(0.5)
    loss.backward()
    return loss


def test_backward_reads_the_copy_of_a_buffer_and_not_the_buffer():
    make = partial(stack, depth=2, block=ScaledByACopy)
    assert_all_budgets_agree(make, step_that_updates_buffers, ("min", 2**30))


def test_a_block_stays_eager_if_its_backward_would_redo_work_on_a_buffer():
    make = partial(stack, depth=2, block=Divided)
    with pytest.warns(relight.RelightWarning, match="would redo aten.reciprocal"):
        assert_same_as_plain(make, step_that_updates_buffers, ["min"], compile=True)


class AttendsByHand(Block):
    def __init__(self, middle):
        super().__init__(middle)
        self.register_buffer("mask", torch.zeros(1, 1, ROWS, ROWS))
        self.mask[:, :, :2] = torch.finfo(torch.float32).min  # as left padding gives
        self.key, self.value = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE)
        self.key.bias = None  # softmax cancels its gradient

    def forward(self, x):
        query, key, value = (each(x)[None, None] for each in (self.up, self.key, self.value))
        weights = torch.softmax(query @ key.transpose(-2, -1) / 4.0 + self.mask, dim=-1)
        return x + self.down((weights @ value)[0, 0])


def test_attention_by_hand_keeps_its_gradient_on_a_row_that_is_masked_throughout():
    assert_all_budgets_agree(partial(stack, depth=2, block=AttendsByHand), one_step, ["min"])


class DropsPaths(Block):
    def forward(self, x):
        kept = x.new_empty(len(x), 1).bernoulli_(0.8)
        return x + kept * self.down(self.up(x * torch.empty_like(x).uniform_(0.9, 1.1)).tanh())


def test_uninitialised_memory_is_no_fault_to_the_audit():
    assert_all_budgets_agree(partial(stack, block=DropsPaths), one_step, ["min"])


def test_weights_that_move_and_a_new_seed_before_backward():
    def step(model):
        loss = loss_of(model)
        for weight in model.parameters():
            weight.data = weight.data.clone()
        torch.manual_seed(torch.initial_seed() + 1)
        loss.backward()
        return loss

    assert_all_budgets_agree(dropping, step)


def test_a_weight_that_changes_before_backward_is_refused():
    loss = loss_of(model := compiled())
    model[3].up.weight.data.mul_(2)
    with pytest.raises(relight.ReplayError, match="modified"):
        loss.backward()


def test_the_callers_own_mistake_raises_as_it_does_in_eager_mode():
    model = compiled()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.randn(ROWS, WIDTH + 1))
    one_step(model)
    assert_compiled(model)


def test_a_result_that_the_loss_leaves_unused_gives_no_gradient():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.side = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.main(x), self.side(x)

    model = relight.enable(nn.ModuleList([Forked(), Forked()]), "min", compile=True)
    for used, unused in ((0, model[0].side), (1, model[0].main)):
        model.zero_grad()
        sum(model[1](model[0](batch())[used])).sum().backward()
        missing = {id(each) for each in model.parameters() if each.grad is None}
        assert missing == set(map(id, unused.parameters()))
    assert_compiled(model)


class GivesItsInputBack(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


class GivesAFigure(nn.Linear):
    def forward(self, x):
        return super().forward(x), x.mean()


@pytest.mark.parametrize("kind", [GivesItsInputBack, GivesAFigure])
def test_the_first_layers_input_stays_what_it_was(kind):
    model = nn.ModuleList([kind(WIDTH, WIDTH, bias=False) for _ in "12"])
    relight.enable(model, "min", compile=True)
    for x in (torch.randn(ROWS, WIDTH), (2 * batch())[1:]):
        result, other = model[0](x)
        assert other.requires_grad == x.requires_grad
        assert (other is x) == (kind is GivesItsInputBack)
        result.sum().backward()
    assert_compiled(model)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_skipped_block_hands_out_its_very_input(is_frozen, writes):
    class Skippable(nn.Linear):
        def forward(self, x, sink=None):
            if sink is None:
                return super().forward(x), None
            sink.append(x)
            return x, None

    def gradients(model):
        x, sink = torch.ones(ROWS, WIDTH, requires_grad=not is_frozen), []
        base = 2 * (x if is_frozen else model[0](x)[0])
        result, _ = model[1](given := base[1:], sink)
        assert result is given and sink[0] is given
        if writes:
            result.mul_(3)
        return torch.autograd.grad(model[0](result)[0].sum() + base.sum(), model[0].weight)

    model = nn.ModuleList([Skippable(WIDTH, WIDTH, bias=False) for _ in "12"])
    want = gradients(model)
    torch.testing.assert_close(gradients(relight.enable(model, "min", compile=True)), want)


def test_check_leaves_the_blocks_compiled():
    model = compiled()
    assert relight.check(model, loss_of).ok
    one_step(model)
    assert_compiled(model)


def test_a_saved_or_copied_model_stays_compiled():
    one_step(model := compiled())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in (torch.load(file, weights_only=False), copy.deepcopy(model)):
        one_step(each)
        assert_compiled(each)


def test_the_tape_shows_the_kernels_and_their_modules():
    one_step(model := compiled())
    lines = relight.report(model).tape("1").splitlines()
    assert any("fused(" in line and "tanh" in line for line in lines)
    assert any("addmm(" in line and " up " in line for line in lines)


@pytest.mark.parametrize("compile_first", [False, True])
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_the_budget_holds_under_the_users_own_compile(backend, compile_first):
    x, model = batch(4096), dropping(depth=8)

    def gradient(function):
        torch.manual_seed(1)
        return torch.autograd.grad(F.mse_loss(function(x), x.detach()), x)

    want, budget = gradient(model), peak(lambda: gradient(model)) // 2
    if compile_first:
        whole = relight.enable(torch.compile(model, backend=backend), budget)
    else:
        whole = torch.compile(relight.enable(model, budget), backend=backend)
    for _ in range(4):
        assert peak(lambda: gradient(whole)) <= budget
    torch.testing.assert_close(gradient(whole), want, rtol=1e-4, atol=1e-8)
    rows = relight.report(model).to_dict()["rows"]
    assert {"compiled" in row["notes"] for row in rows} == {backend == "inductor"}
    torch.testing.assert_close(gradient(model), want, rtol=0, atol=0)


def test_the_chunked_loss_holds_under_the_users_own_compile():
    model = with_lora(causal_model(vocab_size=8192), lora_dropout=0.0)
    inputs = tokens(length=256)

    def step(function):
        model.zero_grad()
        function(**inputs).loss.backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    want, budget = step(model), peak(lambda: step(model)) // 4
    whole = torch.compile(relight.enable(model, budget, chunk_loss=True), backend="aot_eager")
    for _ in range(3):
        assert peak(lambda: step(whole)) <= budget
    torch.testing.assert_close(step(whole), want)
    assert relight.report(model).to_dict()["loss_chunks"] > 1
