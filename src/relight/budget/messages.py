"""What a step says when memory does not suffice."""

from relight.budget import policy
from relight.budget.log import StepLog
from relight.budget.options import Options
from relight.sizes import format_size


def below_floor(budget: int, log: StepLog, advice: str) -> str:
    return (
        f"a budget of {format_size(budget)} is below this batch's floor of "
        f"{format_size(log.floor)}{_batch(log)}, so this step runs at the floor. {advice} The "
        "budget counts what a step takes beyond weights, gradients and optimizer state."
    )


def went_over(budget: int, peak: int, place: str) -> str:
    return (
        f"a step took {format_size(peak)} as measured, over its budget of {format_size(budget)} "
        f"by {format_size(peak - budget)}. The cause is {place}, which took more than on any step "
        "before. Later steps make room for it."
    )


def about_pass(log: StepLog, options: Options) -> str:
    cure = "a smaller batch" if options.chunk_loss else "chunk_loss=True"
    return (
        f"A pass without gradients takes {format_size(log.pass_peak)}, which recomputing cannot "
        f"lower. Try {cure}."
    )


def allocation_failed(ceiling: float) -> str:
    return (
        "an allocation failed, so what was kept was dropped or offloaded, and the budget lowered "
        f"to {format_size(ceiling)} for a while. The numbers are the same."
    )


def last_resort(what: str, option: str) -> str:
    return (
        f"a batch cannot fit on the card as it is, so for such batches the {what}. That changes "
        f"rounding. {option}=False (--no-{option.replace('_', '-')}) forbids it."
    )


def no_fit(log: StepLog, weights: int, held: int, advice: str) -> str:
    return (
        f"relight: even the floor does not fit{_batch(log)}. Weights take {format_size(weights)}, "
        f"with gradients and optimizer state on top, and the step holds {format_size(held)} that "
        f"cannot be replayed. {advice}"
    )


def advice(log: StepLog, options: Options, is_gpu: bool) -> str:
    """Names what sets a step's floor, and the change that would lower it."""
    if cause := cause_outside(log):
        return cause
    outside, is_mostly_outside = format_size(log.head_bytes), 2 * log.head_bytes > log.peak
    # The work after the blocks may be the head's gradient instead, which chunks do not lower.
    is_by_logits = policy.WHOLE_COPIES * log.logits_bytes > log.head_bytes
    if is_mostly_outside and is_by_logits and not options.chunk_loss:
        return f"The logits take {outside} of it: try chunk_loss=True."
    if not (is_mostly_outside or options.tile) and log.has_rows():
        return "One block's own work sets it: try tile=True (--tile)."
    first = f"Work outside the blocks takes {outside} of it. " * is_mostly_outside
    offload = ", or leave out offload=False" * (is_gpu and options.offload is False)
    return f"{first}Try a smaller or shorter batch{offload}."


def cause_outside(log: StepLog) -> str:
    fullest = log.fullest()
    if fullest is None or not policy.is_set_outside(log.measured or log.peak, fullest.beside or 0):
        return ""
    return (
        f"Recomputing cannot lower the peak: {format_size(fullest.beside or 0)} of it is in use "
        f"outside the blocks, during or after the backward of {fullest.name or 'the model'}. That "
        "may be gradients that wait to be added up, or tensors that your code holds."
    )


def _batch(log: StepLog) -> str:
    shape = " x ".join(map(str, log.batch))
    return f" (block inputs of {shape})" if shape else ""
