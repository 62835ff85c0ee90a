"""A model's config, from a folder or the hub, or one line that says why not."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MOST_LAYERS = 512
_DEPTH = re.compile(r"(layers?|blocks|depth)$")


class ModelError(Exception):
    """The model cannot be planned for. The message is one line."""


def first_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _refuse_absurd_depth(config: dict[str, Any]) -> None:
    """Before transformers sees it, which makes lists of that length."""
    for key, value in config.items():
        if isinstance(value, dict):
            _refuse_absurd_depth(value)
        elif _DEPTH.search(key) and type(value) is int and value > MOST_LAYERS:
            raise ModelError(f"its {key} is {value}, and relight plans for at most {MOST_LAYERS}")


def load_config(name: str) -> Any:
    import transformers
    from huggingface_hub import errors

    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise ModelError(f"the folder {name!r} has no config.json")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ModelError(f"there is no folder {name!r}")
    try:
        source = str(path) if path.exists() else name.strip()
        _refuse_absurd_depth(transformers.PretrainedConfig.get_config_dict(source)[0])
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except ModelError:
        raise
    except Exception as error:
        causes = list(_causes(error))
        statuses = {
            getattr(getattr(each, "response", None), "status_code", None) for each in causes
        }
        if path.exists() or not isinstance(error, OSError):
            why = f"its config is broken or not supported: {first_line(error)}"
        elif any(isinstance(each, errors.GatedRepoError) for each in causes):
            why = "it is gated. Accept its licence on the hub and run `hf auth login`"
        elif any(isinstance(each, errors.HFValidationError) for each in causes):
            why = "it is neither a folder nor a hub name of the form owner/model"
        elif statuses & {401, 403, 404}:
            why = "the model is unknown, private or gated. Check the name, and `hf auth login`"
        else:
            why = "it is not a folder, and the hub cannot be reached. Give a folder with its config"
        raise ModelError(f"cannot read {name!r}: {why}") from None
