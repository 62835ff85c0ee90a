"""`relight.check`: a model as it is set up, beside a plain run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from relight.errors import is_out_of_memory
from relight.tools.check import diagnoses
from relight.tools.check.findings import Finding, Verdict
from relight.tools.check.runs import LossFunction, caching_configs, run_step
from relight.values import engines

_DOES_NOT_FIT = Finding(
    "plain-does-not-fit",
    "warning",
    "the plain run",
    "without checkpointing this batch does not fit in memory, so nothing was compared",
    "Check a shorter batch: a few dozen tokens show the same faults.",
)
_CACHE_DIFFERS = Finding(
    "cache-differs",
    "warning",
    "config.use_cache",
    "the gradients are those of plain training without a key-value cache, which checkpointing "
    "turns off. With the cache they differ, as on packed rows, whose samples then attend to each "
    "other",
    "This run is right. Set model.config.use_cache = False, so that one without checkpointing is.",
)


def check(model: nn.Module, loss_fn: Callable[[Any], Tensor]) -> Verdict:
    """Run `loss_fn(model)` and its backward as the model is set up, and again plainly.

    It works with relight, with stock checkpointing and with none. Weights, gradients, buffers and
    generators are left as they were. The result has `.ok` and `.findings`, and prints well.
    """
    if not isinstance(model, nn.Module) or not callable(loss_fn):
        raise TypeError("relight.check takes a model, and a function from that model to its loss")
    return compare(model, loss_fn)


def compare(
    model: nn.Module,
    loss_fn: LossFunction,
    owners: Sequence[Any] = (),
    left_out: Sequence[Any] = (),
) -> Verdict:
    """Does `check`, and also puts back what `owners` hold, such as a trainer, except `left_out`."""
    if any(map(engines.is_sharded, model.modules())):
        raise ValueError(
            "relight.check cannot run a sharded model: the engine would take its gradients for "
            "real ones. Check the model before it is sharded."
        )
    if finding := diagnoses.nothing_trainable(model):
        return Verdict([finding])
    step = partial(run_step, model, loss_fn, owners, left_out)
    run, plain_step = step(plainly=False), partial(step, plainly=True)
    if run.error is not None and is_out_of_memory(run.error):
        raise run.error
    try:
        plain = plain_step()
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_memory(error) or isinstance(error, MemoryError)):
            raise
        finding = diagnoses.overflow(run) or diagnoses.no_gradient(model, run, None)
        return Verdict([*filter(None, [finding]), _DOES_NOT_FIT], compared=False)

    fault = (
        diagnoses.overflow(plain)
        or diagnoses.no_gradient(model, run, plain)
        or diagnoses.gradients_differ(model, run, plain, plain_step)
    )
    if fault is not None and fault.code != "gradients-differ":
        return Verdict([fault])
    if fault is not None and (configs := caching_configs(model)):
        uncached_step = partial(plain_step, uncached=configs)
        plain = uncached_step()
        fault = diagnoses.gradients_differ(model, run, plain, uncached_step) or _CACHE_DIFFERS
    found = [fault, *diagnoses.state_differs(model, run, plain)]
    return Verdict([each for each in (*found, diagnoses.no_saving(model, run, plain)) if each])
