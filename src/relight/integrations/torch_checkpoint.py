"""Direct calls of torch's checkpoint under `relight run`, and so all that is built on them.

That is `checkpoint_sequential`, `checkpoint_wrapper` and `apply_activation_checkpointing`.
"""

from typing import Any

from relight.compat.checkpoints import intercept_checkpoint


def patch(_: Any, takeover: Any) -> None:
    if not intercept_checkpoint(takeover.take_call):
        takeover.decline(
            "torch.utils.checkpoint.checkpoint is not torch's own, so its calls are left to it."
        )
