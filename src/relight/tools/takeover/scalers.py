"""One warning for a float16 run whose loss scaler skips step after step, under `relight run`."""

from typing import Any

from relight.integrations.intercept import intercept
from relight.tools.takeover.state import Takeover

# A healthy run skips a few steps at the start, while the scale comes down from 65536.
_SKIPS_IN_A_ROW = 8


class _SkipWatch:
    def __init__(self, takeover: Takeover) -> None:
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


def patch_torch(takeover: Takeover, torch: Any) -> None:
    watch, losses = _SkipWatch(takeover), dict[int, Any]()

    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        if isinstance(outputs, torch.Tensor) and outputs.numel() == 1 and scaler.is_enabled():
            losses[id(scaler)] = outputs.detach()
        return original(scaler, outputs)

    def update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            watch.step(scaler.get_scale() < before, losses.pop(id(scaler), None))

    intercept(torch.amp.GradScaler, "scale", scale)
    intercept(torch.amp.GradScaler, "update", update)


def patch_deepspeed(takeover: Takeover, _: Any) -> None:
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    watch = _SkipWatch(takeover)

    def update_scale(original: Any, scaler: Any, overflow: bool) -> None:
        watch.step(bool(overflow))
        original(scaler, overflow)

    intercept(DynamicLossScaler, "update_scale", update_scale)
