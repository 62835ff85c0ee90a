"""Ways to run one training step. Each takes a model and a batch, and gives the step.

A step may be given a shorter batch instead, and the length of a prompt that the loss leaves out.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils import checkpoint as stock_checkpoint

import relight

LOSS_CHUNKS = 16
MLP_TILES = 8


def plain(model, ids):
    def step(ids=ids, prompt=1):
        labels = ids.clone()
        labels[:, :prompt] = -100
        model(input_ids=ids, labels=labels).loss.backward()

    return step


def stock(model, ids):
    _checkpoint(model, 1.0)
    return plain(model, ids)


def with_relight(model, ids, budget, **options):
    relight.enable(model, budget, chunk_loss=True, **options)
    step = plain(model, ids)
    if budget == "auto":  # it stays at the floor until an optimizer has stepped
        step()
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.0).step()
    return step


def by_hand(model, ids, share, **options):
    _checkpoint(model, share, **options)
    return _with_chunked_loss(model, ids)


def hand_tiled(model, ids):
    """Every layer checkpointed, and inside it each MLP again, for a few tokens at a time."""

    def in_tiles(mlp, hidden):
        run = partial(stock_checkpoint.checkpoint, mlp, use_reentrant=False)
        return torch.cat([run(rows) for rows in hidden.chunk(MLP_TILES, 1)], 1)

    for layer in model.get_decoder().layers:
        layer.mlp.forward = partial(in_tiles, layer.mlp.forward)
    return by_hand(model, ids, 1.0)


def selective(model, ids, keep):
    """torch's selective checkpointing, keeping the results of the operators named in `keep`."""
    policies = stock_checkpoint.CheckpointPolicy

    def policy(_, op, *args, **kwargs):
        kept = any(word in op.__name__ for word in keep)
        return policies.MUST_SAVE if kept else policies.PREFER_RECOMPUTE

    contexts = partial(stock_checkpoint.create_selective_checkpoint_contexts, policy)
    return by_hand(model, ids, 1.0, context_fn=contexts)


def compiled(model, ids, share, dynamic=None):
    """Inductor on each block, told to keep `share` of what it would keep by itself."""

    def backend(graph, inputs):  # a backend of its own, so that each share is compiled afresh
        with torch._functorch.config.patch(activation_memory_budget=share):
            return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    torch.compiler.config.recompile_limit = 64  # all shares have one code object
    for layer in model.get_decoder().layers:
        layer.compile(backend=backend, dynamic=dynamic)
    return _with_chunked_loss(model, ids)


def _checkpoint(model, share, **options):
    layers = model.get_decoder().layers
    run = partial(stock_checkpoint.checkpoint, use_reentrant=False, **options)
    for layer in layers[: int(share * len(layers))]:
        layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, run


def _with_chunked_loss(model, ids):
    """What a careful user writes: each chunk of the head goes backward at once."""
    body, head = model.get_decoder(), model.get_output_embeddings()
    size = -(-ids.shape[1] // LOSS_CHUNKS)

    def step(ids=ids, prompt=1):
        states, targets = body(input_ids=ids).last_hidden_state[0, prompt - 1 : -1], ids[0, prompt:]
        leaf = states.detach().requires_grad_()
        for start in range(0, len(targets), size):
            rows = slice(start, start + size)
            total = F.cross_entropy(head(leaf[rows]).float(), targets[rows], reduction="sum")
            total.div(len(targets)).backward()
        states.backward(leaf.grad)

    return step


PEERS = {
    "stock": stock,
    "every-layer": partial(by_hand, share=1.0),
    "hand-tiled": hand_tiled,
    "three-quarters": partial(by_hand, share=0.75),
    "half": partial(by_hand, share=0.5),
    "keep-attention": partial(selective, keep=["scaled_dot_product"]),
    "keep-products": partial(selective, keep=["scaled_dot_product", "mm"]),
    "compile-0": partial(compiled, share=0.0),
    "compile-0.5": partial(compiled, share=0.5),
}
