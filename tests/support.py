"""Small models, and the comparison with plain training that most tests make."""

import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import measure
import torch
import torch.nn.functional as F
from torch import nn

import relight

CPU = torch.device("cpu")
ROWS, WIDTH, WIDE, VOCAB = 64, 16, 64, 96
# The floor, a budget in which some tensors are kept, one that keeps all, one that runs plainly.
BUDGETS = ("min", 220_000, 600_000, 2**30)
ROOT = Path(__file__).parent.parent


class Block(nn.Module):
    def __init__(self, middle=F.gelu):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, WIDE)
        self.middle = copy.deepcopy(middle)
        self.down = nn.Linear(WIDE, WIDTH)

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))).sin().tanh())


def stack(middle=F.gelu, depth=6, block=Block):
    return nn.Sequential(*[block(middle) for _ in range(depth)])


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, requires_grad=True)


def loss_of(model, rows=ROWS):
    return model(batch(rows)).square().mean()


def one_step(model):
    loss = loss_of(model)
    loss.backward()
    return loss


def snapshot(model, extra=None):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    found = {"gradients": gradients, "state": model.state_dict()}
    found["generator"] = torch.get_rng_state()
    found["extra"] = () if extra is None else extra
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), found)


def history(make, step, prepare, steps):
    torch.manual_seed(0)
    model = make()
    prepare(model)
    return [snapshot(model, step(model)) for _ in range(steps)]


def assert_same_as_plain(make, step=one_step, budgets=BUDGETS, steps=3, tolerance=0.0, **options):
    """Steps 1 and 2 are audited and step 3 is not, which changes what replay checks."""
    want = history(make, step, lambda model: None, steps)
    for budget in budgets:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(below this batch's floor|more than twice its)")
            got = history(make, step, lambda m, b=budget: relight.enable(m, b, **options), steps)
        torch.testing.assert_close(
            got,
            want,
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text, b=budget: f"at budget {b}: {text}",
        )


def held_bytes(forward):
    """What `forward` leaves allocated for its backward, which then runs."""
    losses = []
    held = measure.allocations(lambda: losses.append(forward()))[-1]
    losses.pop().backward()
    return held


def share_held(make, forward=loss_of, steps=3):
    """Of plain training's memory after forward, the share that relight holds at the floor."""
    model = make()
    plain = held_bytes(lambda: forward(model))
    relight.enable(model, "min")
    return [held_bytes(lambda: forward(model)) for _ in range(steps)][-1] / plain


def pinned_calls(make, steps=3):
    """Those whose results a steady step pins at the floor."""
    model = relight.enable(make(), "min")
    for _ in range(steps):
        one_step(model)
    rows = relight.report(model).to_dict()["rows"]
    return {pin["call"] for row in rows for pin in row["pinned"]} - {"input"}


def peak(step):
    return measure.peak_bytes(step, CPU)


def flops(step):
    return measure.flops(step, CPU)


def causal_model(kind="llama", **changes):
    import transformers

    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "use_cache": False,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def quantised(dtype=torch.float32, **changes):
    import transformers

    model = causal_model(**changes)
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=True
    )
    given = {"config": model.config, "state_dict": model.state_dict(), "device_map": "cpu"}
    return model.from_pretrained(None, quantization_config=packing, dtype=dtype, **given).train()


def with_lora(model, **changes):
    import peft

    options = {"target_modules": "all-linear", "lora_dropout": 0.1, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options | changes))


def tokens(rows=2, length=24):
    ids = torch.randint(3, VOCAB, (rows, length))
    return {"input_ids": ids, "labels": ids}


def language_step(model):
    loss = model(**tokens()).loss
    loss.backward()
    return loss


def python(*arguments, processes=1, cwd=None, env=None, timeout=600):
    """Runs Python, or several ranks of it on loopback."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    own = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
    paths = own.get("PYTHONPATH"), ROOT / "tests", ROOT / "benchmarks", os.environ.get("PYTHONPATH")
    own["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return subprocess.run(
        [sys.executable, *launcher * (processes > 1), *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | own,
        timeout=timeout,
        check=False,
    )
