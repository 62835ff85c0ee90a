"""One warning for a float16 run whose loss scaler skips step after step, under `relight run`."""

from functools import wraps
from typing import Any

# A healthy run skips a few steps at the start, while the scale comes down from 65536.
_SKIPS_IN_A_ROW = 8


class SkipWatch:
    def __init__(self, takeover: Any) -> None:
        self.takeover = takeover
        self.skips = 0
        self.warned = False

    def step(self, skipped: bool, loss: Any = None) -> None:
        self.skips = self.skips + 1 if skipped else 0
        if self.skips < _SKIPS_IN_A_ROW or self.warned:
            return
        self.warned = True
        if loss is not None and not loss.isfinite().all():
            cause = "The loss itself is not finite: forward overflows, which no loss scale can mend"
        else:
            cause = "The gradients overflow at every scale tried"
        self.takeover.say(
            f"relight: the fp16 loss scaler has skipped {self.skips} optimizer steps in a row, so "
            f"the model is not learning. {cause}. This happens with or without checkpointing. "
            "Train in bf16, or run relight.check (--check) to name the first module that overflows."
        )


def patch(torch: Any, takeover: Any) -> None:
    scaler, watch = torch.amp.GradScaler, SkipWatch(takeover)
    scale, update = scaler.scale, scaler.update
    losses: dict[int, Any] = {}

    @wraps(scale)
    def noting_scale(self: Any, outputs: Any) -> Any:
        if isinstance(outputs, torch.Tensor) and outputs.numel() == 1 and self.is_enabled():
            losses[id(self)] = outputs.detach()
        return scale(self, outputs)

    @wraps(update)
    def noting_update(self: Any, *args: Any, **kwargs: Any) -> None:
        before = self.get_scale()
        update(self, *args, **kwargs)
        if self.is_enabled():
            watch.step(self.get_scale() < before, losses.pop(id(self), None))

    scaler.scale, scaler.update = noting_scale, noting_update
