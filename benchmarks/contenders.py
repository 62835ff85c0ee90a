"""Ways to take a batch forward and backward. Each sets a model up, and gives a function for that.

The function takes the tokens, and the length of a prompt that the loss leaves out.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils import checkpoint as stock_checkpoint

import relight

LOSS_CHUNKS = 16
MLP_TILES = 8


def plain(model, autocast):
    def backward(ids, prompt=1):
        labels = ids.clone()
        labels[:, :prompt] = -100
        with autocast():
            loss = model(input_ids=ids, labels=labels).loss
        loss.backward()

    return backward


def stock(model, autocast):
    _checkpoint(model, 1.0)
    return plain(model, autocast)


def with_relight(model, autocast, budget, **options):
    return plain(relight.enable(model, budget, chunk_loss=True, **options), autocast)


def by_hand(model, autocast, share, **options):
    _checkpoint(model, share, **options)
    return _with_chunked_loss(model, autocast)


def hand_tiled(model, autocast):
    """Every layer checkpointed, and inside it each MLP again, for a few tokens at a time."""

    def in_tiles(mlp, hidden):
        run = partial(stock_checkpoint.checkpoint, mlp, use_reentrant=False)
        return torch.cat([run(rows) for rows in hidden.chunk(MLP_TILES, 1)], 1)

    for layer in model.get_decoder().layers:
        layer.mlp.forward = partial(in_tiles, layer.mlp.forward)
    return by_hand(model, autocast, 1.0)


def selective(model, autocast, keep):
    """torch's selective checkpointing, keeping the results of the operators named in `keep`."""
    policies = stock_checkpoint.CheckpointPolicy

    def policy(_, op, *args, **kwargs):
        kept = any(word in op.__name__ for word in keep)
        return policies.MUST_SAVE if kept else policies.PREFER_RECOMPUTE

    contexts = partial(stock_checkpoint.create_selective_checkpoint_contexts, policy)
    return by_hand(model, autocast, 1.0, context_fn=contexts)


def compiled(model, autocast, share):
    """Inductor on each block, told to keep `share` of what it would keep by itself."""

    def backend(graph, inputs):  # a backend of its own, so that each share is compiled afresh
        with torch._functorch.config.patch(activation_memory_budget=share):
            return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    torch.compiler.config.recompile_limit = 64  # all shares have one code object
    for layer in model.get_decoder().layers:
        layer.compile(backend=backend, dynamic=True)
    return _with_chunked_loss(model, autocast)


def _checkpoint(model, share, **options):
    layers = model.get_decoder().layers
    run = partial(stock_checkpoint.checkpoint, use_reentrant=False, **options)
    for layer in layers[: int(share * len(layers))]:
        layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, run


def _with_chunked_loss(model, autocast):
    """What a careful user writes: each chunk of the head goes backward at once."""
    body, head = model.get_decoder(), model.get_output_embeddings()
    size = 0

    def backward(ids, prompt=1):
        nonlocal size
        size = size or -(-ids.shape[1] // LOSS_CHUNKS)  # the first batch is the longest
        with autocast():
            states = body(input_ids=ids).last_hidden_state[0, prompt - 1 : -1]
        leaf, targets = states.detach().requires_grad_(), ids[0, prompt:]
        for start in range(0, len(targets), size):
            rows = slice(start, start + size)
            with autocast():
                total = F.cross_entropy(head(leaf[rows]).float(), targets[rows], reduction="sum")
            total.div(len(targets)).backward()
        states.backward(leaf.grad)

    return backward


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
