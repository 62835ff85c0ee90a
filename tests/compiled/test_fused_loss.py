import pytest
import torch
from support import causal_model, tokens

import relight
from relight.rows.loss import chunks


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_the_chunked_loss_is_one_kernel(autocast, tolerance, monkeypatch):
    model, batch = causal_model(vocab_size=4096, num_hidden_layers=2), tokens(2, 50)
    batch["labels"] = batch["labels"].masked_fill(torch.rand(2, 50) < 0.3, -100)

    def step():
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**batch).loss
        (3 * loss).backward()
        return loss, model.lm_head.weight.grad, model.model.embed_tokens.weight.grad

    want = step()
    relight.enable(
        model, 2**22, blocks=[model.model.layers[0].mlp.up_proj], chunk_loss=True, compile=True
    )
    eager, rows = chunks.overwrite_in_steps, []
    monkeypatch.setattr(
        chunks, "overwrite_in_steps", lambda *x: rows.append(len(x[0])) or eager(*x)
    )
    step()  # at the floor, where a chunk may be a single row
    rows.clear()
    for mine, plain in zip(step(), want, strict=True):
        assert (mine - plain).norm() <= tolerance * plain.norm()
    assert rows in ([], [1]) and relight.report(model).to_dict()["loss_chunks"] > 2
