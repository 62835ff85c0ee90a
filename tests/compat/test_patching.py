"""The patches of torch tell relight of each call."""

import torch

from relight.compat import patching


def test_a_call_is_announced_after_a_graph_break_too():
    class Group:
        def send(self, tensor):
            print(end="")  # the compiler cannot trace this

    def block(x):
        group.send(y := x.sin())
        return y.cos()

    group, told = Group(), []
    patching.announce(Group, "send", told.append, told.append)
    torch.compile(block, backend="eager")(torch.ones(3))
    assert told == [group, group]
