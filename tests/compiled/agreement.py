"""The comparison that tests of `compile=True` make."""

import torch
from support import BUDGETS, history

import relight


def assert_compiled(model):
    facts = relight.report(model).to_dict()
    assert facts["not_compiled"] == {}
    assert all("compiled" in row["notes"] for row in facts["rows"])


def assert_all_budgets_agree(make, step, budgets=BUDGETS, tolerance=2e-5, check=assert_compiled):
    """With eager training, within rounding."""

    def run(budget):
        def checked(model):
            loss = step(model)
            check(model)
            return loss

        return history(make, checked, lambda m: relight.enable(m, budget, compile=True), 4)

    wanted = history(make, step, lambda model: None, 4)
    for budget in budgets:
        for got, want in zip(run(budget), wanted, strict=True):
            assert torch.equal(got["generator"], want["generator"])
            assert got["gradients"].keys() == want["gradients"].keys()
            torch.testing.assert_close(got["state"], want["state"], rtol=1e-4, atol=1e-5)
            for name, gradient in want["gradients"].items():
                error = (got["gradients"][name] - gradient).norm()
                assert error <= tolerance * gradient.norm(), (budget, name)
