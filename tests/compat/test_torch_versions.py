"""On a torch whose private behaviour has changed, the numbers stay right."""

import pytest
from support import python

PROGRAM = """
import sys, warnings, torch
exec(sys.argv[1])
import relight, support

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", relight.RelightWarning)
    make = lambda: support.stack(torch.nn.Dropout(0.2))
    support.assert_same_as_plain(make, budgets=["min"])
    assert support.share_held(make) < 0.25
    relight.checkpoint(make(), support.batch()).sum().backward()
    support.one_step(model := relight.enable(make()))
(warning,) = [each for each in caught if each.category is relight.RelightWarning]
assert len(relight.report(model).to_dict()["fallbacks"]) == 6
print(warning.message)
"""

BREAKS = {
    "copy-on-write": "torch._C._is_cow_tensor = lambda _: True",
    "torch._lazy_clone": "del torch._lazy_clone",
    "interception of Functions": (
        "torch.autograd.Function.__init_subclass__ = classmethod(lambda cls: setattr("
        "cls, 'apply', torch._C._FunctionBase.__dict__['apply'].__get__(None, cls)))"
    ),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_failed_probe_falls_back_to_stock_checkpointing_and_warns_once(name):
    result = python("-c", PROGRAM, BREAKS[name])
    assert result.returncode == 0, result.stderr
    assert name in result.stdout and "non-reentrant" in result.stdout


UNDONE = """
import torch, torch.utils.checkpoint, relight, support
from torch.optim import optimizer as hooks

def state():
    owners = torch.Tensor, torch.UntypedStorage, torch.nn.Module, torch.autograd, torch.overrides
    owners += torch._C._autograd, *torch.autograd.Function.__mro__[:-1]
    counts = len(hooks._global_optimizer_pre_hooks), len(hooks._global_optimizer_post_hooks)
    return [{name: id(x) for name, x in vars(each).items()} for each in owners], counts

torch.optim.SGD(support.stack().parameters()).step()  # torch patches itself on first use
before = state()
for _ in range(2):
    model = relight.enable(support.stack())
    for _ in range(3):
        support.one_step(model)
    assert state() != before
    relight.disable(model)
    assert state() == before
support.assert_same_as_plain(support.stack, budgets=["min"])
"""


def test_the_last_disable_leaves_torch_as_it_was():
    result = python("-c", UNDONE)
    assert result.returncode == 0, result.stderr
