"""A model without weights, built from its config, and what a tape says of its blocks."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from relight.api import enable
from relight.compat import private
from relight.ir.layout import Layout
from relight.ir.records import OUTSIDE
from relight.plan.frontier import Link
from relight.plan.profile import profile_of
from relight.runtime.forward import manager_of, wrappers_in


class ModelError(Exception):
    """The model cannot be planned for. The message is one line."""


def _first_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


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
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        causes = list(_causes(error))
        statuses = {
            getattr(getattr(each, "response", None), "status_code", None) for each in causes
        }
        if path.exists() or not isinstance(error, OSError):
            why = f"its config is broken or not supported: {_first_line(error)}"
        elif any(isinstance(each, errors.GatedRepoError) for each in causes):
            why = "it is gated. Accept its licence on the hub and run `hf auth login`"
        elif any(isinstance(each, errors.HFValidationError) for each in causes):
            why = "it is neither a folder nor a hub name of the form owner/model"
        elif statuses & {401, 403, 404}:
            why = "the model is unknown, private or gated. Check the name, and `hf auth login`"
        else:
            why = "it is not a folder, and the hub cannot be reached. Give a folder with its config"
        raise ModelError(f"cannot read {name!r}: {why}") from None


class _AsOnDevice(TorchFunctionMode):
    """Makes meta tensors take the paths that a full, unpadded batch takes on the real device."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention:
            if self.device == "cuda" or not kwargs.get("dropout_p"):
                query, key, value = args[:3]
                return private.flash_attention_on_meta(query, key, value, True)
        elif args and isinstance(args[0], Tensor) and args[0].is_meta:
            if name == "all" and len(args) == 1 and not kwargs:
                return torch.ones((), dtype=torch.bool, device="cpu")
            if name == "__bool__":
                return False
            if name in ("_grouped_mm", "grouped_mm") and args[0].dtype is not torch.bfloat16:
                return args[0] @ args[1][0]  # the same result's shape, and the same saved input
        return func(*args, **kwargs)


class Shapes(NamedTuple):
    links: list[Link]
    layouts: list[Layout]  # a profile is valid only while its layout lives
    rows: int
    hidden_bytes: int


class Skeleton:
    def __init__(self, config: Any, dtype: torch.dtype, lora: int | None, device: str) -> None:
        import transformers

        self.device, self.dtype = device, dtype
        try:
            with torch.device("meta"):
                base = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
                self.model: Any = _with_adapters(base, lora) if lora else base
            enable(self.model.train(), "min")
        except Exception as error:
            raise ModelError(
                f"cannot build a causal language model from this config: {_first_line(error)}"
            ) from None
        self.head: nn.Linear = base.get_output_embeddings()
        self.embedding: nn.Embedding = base.get_input_embeddings()
        self.blocks = [
            block for block, wrapper in wrappers_in(self.model) if wrapper.kind == "block"
        ]
        self._alike = {
            block: (
                type(block),
                place == 0,
                *((p.shape, p.requires_grad) for p in block.parameters()),
            )
            for place, block in enumerate(self.blocks)
        }

    def trace(self, batch: int, tokens: int) -> Shapes:
        """Tapes one block of each kind. Those that are alike only pass their input on."""
        manager, results, order = manager_of(self.model), dict[Any, Any](), list[Any]()
        assert manager is not None
        manager.priced_for = self.device
        forwards = {block: block.forward for block in self.blocks}

        def once(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            order.append(kind := self._alike[block])
            if kind not in results:
                results[kind] = forwards[block](*args, **kwargs), manager.log.entries[-1]
            return results[kind][0]

        ids = torch.zeros((batch, tokens), dtype=torch.long, device="meta")
        try:
            for block in self.blocks:
                block.forward = lambda *args, block=block, **kwargs: once(block, *args, **kwargs)
            # Layers switch autocast off for their device, and meta has no such switch.
            no_autocast = mock.patch("torch.autocast", lambda *_, **__: nullcontext())
            with _AsOnDevice(self.device), no_autocast, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.model(input_ids=ids, use_cache=False)
        except Exception as error:
            raise ModelError(
                f"this model cannot be traced without real values: {_first_line(error)}"
            ) from None
        finally:
            for block, forward in forwards.items():
                block.forward = forward
        entries = [results[kind][1] for kind in order]
        links = []
        for place, entry in enumerate(entries):
            # A mask or a rotary table is pinned once, by the first block that reads it.
            own = sum(nbytes for cause, nbytes in entry.pins if cause is not OUTSIDE)
            pinned = own if order[place] in order[:place] else entry.pinned_bytes
            links.append(Link(profile_of(entry.layout), entry.input_bytes, pinned, place > 0))
        layouts = [entry.layout for entry in entries]
        results.clear()
        return Shapes(links, layouts, batch * tokens, entries[-1].input_bytes)


def _with_adapters(model: nn.Module, rank: int) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
