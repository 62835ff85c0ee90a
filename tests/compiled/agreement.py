"""The comparison that tests of `compile=True` make."""

import torch
from support import BUDGETS, history

import relight


def assert_compiled(model):
    facts = relight.report(model).to_dict()
    assert facts["not_compiled"] == facts["compiled_in_parts"] == {}
    assert all("compiled" in row["notes"] for row in facts["rows"])


def assert_all_budgets_agree(make, step, budgets=BUDGETS, tolerance=2e-5, check=assert_compiled):
    """With each other bit for bit, and with eager training within rounding."""

    def run(budget):
        def checked(model):
            loss = step(model)
            check(model)
            return loss

        return history(make, checked, lambda m: relight.enable(m, budget, compile=True), 4)

    first, *others = map(run, budgets)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    for got, want in zip(first, history(make, step, lambda model: None, 4), strict=True):
        assert torch.equal(got["generator"], want["generator"])
        assert got["gradients"].keys() == want["gradients"].keys()
        torch.testing.assert_close(got["state"], want["state"], rtol=1e-4, atol=1e-5)
        for name, gradient in want["gradients"].items():
            assert (got["gradients"][name] - gradient).norm() <= tolerance * gradient.norm(), name
