"""Lightning's Trainer under `relight run`, whose loggers get relight's figures."""

from functools import wraps
from typing import Any


def patch(module: Any, takeover: Any) -> None:
    fit = module.Trainer.fit

    @wraps(fit)
    def fit_with_logs(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        takeover.lightning_begins(trainer)
        return fit(trainer, *args, **kwargs)

    module.Trainer.fit = fit_with_logs
