"""A stretch in tiles, as one node of the graph that saves only its inputs."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relight.compat import generators, private, settings
from relight.errors import ReplayError
from relight.rows.loop import Loop, is_plain_backward

_DRAWS = (
    "relight: a kernel that is declared with rows= has drawn random numbers in a tile, which its "
    "backward could not draw again. Declare it without rows=."
)


class Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, *inputs: Tensor) -> Tensor:
        ctx.loop, program = loop, loop.program
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        device = next(each.device for each in inputs if each.ndim)
        size, stride, dtype, _ = program.lines[-1].operation.results[-1]
        output = torch.empty_strided(size, stride, dtype=dtype, device=device)
        with private.without_torch_function(), settings.LOCK:
            sources = generators.generators_for(inputs, {}) if program.is_raw else ()
            before = generators.states_of(sources)
            if device.type != "meta":
                loop.forward(inputs, partial(program.output_rows.write, output))
            if generators.moved(before):
                raise ReplayError(_DRAWS)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if gradient is None:
            return (None,) * (1 + len(inputs))
        # Compiled code has no second derivative, and takes no batch of gradients.
        loop = ctx.loop if is_plain_backward() else replace(ctx.loop, compiled=None)
        return None, *loop.backward(inputs, wanted, gradient)
