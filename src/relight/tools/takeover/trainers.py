"""The trainers of transformers and Lightning: the opening line, the logs, and --check."""

from typing import Any

from relight.integrations.intercept import intercept
from relight.tools.takeover.state import Takeover


def patch_lightning(takeover: Takeover, module: Any) -> None:
    def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from relight.tools.report.lightning_logs import attach

        attach(trainer, lambda: takeover.last_manager)
        return original(trainer, *args, **kwargs)

    intercept(module.Trainer, "fit", fit)


def patch_transformers(takeover: Takeover, module: Any) -> None:
    def training_step(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(trainer).get("_relight_run") is not trainer.state:  # new for every train()
            trainer._relight_run = trainer.state
            takeover.trainer_begins(trainer, _facts(trainer))
            if takeover.settings.check:
                _check_next_loss(trainer, takeover)
        return original(trainer, *args, **kwargs)

    intercept(module.Trainer, "training_step", training_step)


def _facts(trainer: Any) -> str:
    args = trainer.args
    steps = args.gradient_accumulation_steps
    micro = trainer.state.train_batch_size or args.train_batch_size
    if hasattr(trainer, "get_total_train_batch_size"):  # it knows which ranks share a batch
        batch = trainer.get_total_train_batch_size(args)
    else:
        batch = micro * steps * args.world_size
    return (
        f"effective batch {batch} ({micro} per rank x {steps} accumulation steps x "
        f"{batch // (micro * steps)} ranks), {trainer.state.max_steps} optimizer steps"
    )


def _check_next_loss(trainer: Any, takeover: Takeover) -> None:
    from relight.tools.check import compare

    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        takeover.say(
            "relight: --check is skipped under DeepSpeed and FSDP, which would take its gradients "
            "for real ones. Run it once on a single process."
        )
        return
    compute_loss, own = trainer.compute_loss, vars(trainer).get("compute_loss")

    def checked(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        del trainer.compute_loss
        if own is not None:
            trainer.compute_loss = own
        # A loss may log, and what a callback has sent away cannot be taken back.
        handler = trainer.callback_handler
        callbacks, handler.callbacks = handler.callbacks, []
        try:
            # On the bare model, so that DDP reduces nothing.
            verdict = compare(
                trainer.model,
                lambda bare: compute_loss(bare, inputs, *args, **kwargs),
                owners=(trainer, inputs, args, kwargs),
                left_out=(trainer.train_dataset, trainer.eval_dataset),
            )
        finally:
            handler.callbacks = callbacks
        takeover.say(str(verdict))
        return compute_loss(model, inputs, *args, **kwargs)

    trainer.compute_loss = checked
