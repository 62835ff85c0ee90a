"""A model without weights, built from its config, and what a tape says of its blocks."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from relight.api import enable
from relight.budget.log import BlockLog
from relight.budget.options import Options
from relight.compat import private
from relight.ir.layout import Layout
from relight.model.forward import blocks_in, manager_of, swapped_forward
from relight.plan.frontier import Link
from relight.rows.tiles import attention
from relight.tools.forecast.config import ModelError, first_line
from relight.tools.forecast.question import Question

_USUAL_IMAGE = 224
_AUTOCAST = "linear", "addmm", "matmul", "__matmul__", "bmm", "scaled_dot_product_attention"


def _grouped_product(rows: Tensor, experts: Tensor) -> Tensor:
    """The sizes and FLOPs of a product with stacked experts, which meta has only for bfloat16."""
    size = len(experts), -(-len(rows) // len(experts)), rows.shape[1]
    groups = rows.as_strided(size, (0, *rows.stride()))
    return torch.bmm(groups, experts).flatten(0, 1)[: len(rows)]


def _dtype_of(item: Any) -> torch.dtype | None:
    return item.dtype if isinstance(item, Tensor) else None


class _AsOnDevice(TorchFunctionMode):
    """Makes meta tensors take the paths that a full, unpadded batch takes on the real device."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self.autocast: torch.dtype | None = None  # which torch's own does not do for meta tensors
        self.splits_heads = False  # as a tiled step does on a card
        self.is_quadratic = False  # some attention has found no fused kernel

    def _is_fused(self, query: Tensor, kwargs: dict[str, Any]) -> bool:
        if self._question.device == "cpu":
            mask = kwargs.get("attn_mask")
            return not (kwargs.get("dropout_p") or getattr(mask, "requires_grad", False))
        if self._question.is_old_card and query.dtype is torch.bfloat16:
            return False
        # Before torch 2.14, only flash attention takes fewer heads of keys than of queries.
        has_flash = query.dtype.itemsize == 2 and not self._question.is_old_card
        return has_flash or torch.__version__ >= "2.14" or not kwargs.get("enable_gqa")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self.autocast and name in _AUTOCAST and torch.float32 in map(_dtype_of, args):
            narrow = [x.to(self.autocast) if _dtype_of(x) is torch.float32 else x for x in args]
            result = self.__torch_function__(func, types, narrow, kwargs)
            is_packed = any(type(x) is nn.Parameter and x.dtype is self.autocast for x in args)
            return result.float() if is_packed else result  # as bitsandbytes gives it back
        if func is F.scaled_dot_product_attention:
            query, key, value = args[:3]
            if self._is_fused(query, kwargs) and self.splits_heads:
                with mock.patch.object(self, "splits_heads", False), self:
                    if (made := attention.in_groups(args, kwargs)) is not None:
                        return made
            if self._is_fused(query, kwargs):
                return private.flash_attention_on_meta(query, key, value, True)
            self.is_quadratic = True
        elif args and isinstance(args[0], Tensor) and args[0].is_meta:
            if name == "all" and len(args) == 1 and not kwargs:
                return torch.ones((), dtype=torch.bool, device="cpu")
            if name in ("__bool__", "__contains__"):
                return False
            if name in ("_grouped_mm", "grouped_mm") and args[0].dtype is not torch.bfloat16:
                return _grouped_product(*args[:2])
        return func(*args, **kwargs)


class Shapes(NamedTuple):
    links: list[Link]
    layouts: list[Layout]  # a profile is valid only while its layout lives
    rows: int
    hidden_bytes: int


class Skeleton:
    def __init__(self, config: Any, question: Question) -> None:
        self.config, self.device, self._mode = config, question.device, _AsOnDevice(question)
        self._rows = question.rows
        self.dtype: torch.dtype = getattr(torch, question.dtype)
        try:
            with torch.device("meta"):
                base = _auto_class(config).from_config(config, dtype=self.dtype)
                self.model: Any = _with_adapters(base, question.lora) if question.lora else base
            enable(self.model.train(), "min")
        except Exception as error:
            raise ModelError(
                "cannot build a language model, an encoder or an image classifier from this "
                f"config: {first_line(error)}"
            ) from None
        self.takes_images = base.main_input_name == "pixel_values"
        self.head: nn.Linear | None = base.get_output_embeddings()
        self.embedding: nn.Embedding | None = (
            None if self.takes_images else base.get_input_embeddings()
        )
        # `prepare_model_for_kbit_training` makes the embedding float32, and so the hidden states.
        is_mixed = question.lora and question.device == "cuda" and self.dtype.itemsize < 4
        self._mode.autocast = self.dtype if is_mixed else None  # as trainers have it
        self.is_widened = bool(question.quantize) and self.dtype.itemsize < 4
        if self.is_widened and self.embedding is not None:
            self.embedding.register_forward_hook(lambda _, __, x: x.float().requires_grad_())
            self._mode.autocast = self.dtype
        # A bias that is added after the head needs the whole logits.
        self.chunks_loss = self.head is not None and not hasattr(base, "final_logits_bias")
        self._stacks = {
            block: wrapper.name.rpartition(".")[0] for block, wrapper in blocks_in(self.model)
        }
        self.blocks = list(self._stacks)
        firsts = {stack: block for block, stack in reversed(self._stacks.items())}
        self._alike = {
            block: (
                type(block),
                stack,
                block is firsts[stack],
                *((p.shape, p.requires_grad) for p in block.parameters()),
            )
            for block, stack in self._stacks.items()
        }
        self.has_tower = getattr(config, "vision_config", None) is not None
        self._tower = self._traceable_tower(base) if self.has_tower else None

    @property
    def has_quadratic_attention(self) -> bool:
        return self._mode.is_quadratic

    @property
    def image_size(self) -> int | None:
        """Of the one image in each sample. None if no image is traced."""
        return self.config.vision_config.image_size if self._tower is not None else None

    def _traceable_tower(self, base: nn.Module) -> nn.Module | None:
        """Finds the vision tower, if its images have one size. Others cut them by their values."""
        vision = self.config.vision_config
        towers = (m for m in base.modules() if type(getattr(m, "config", None)) is type(vision))
        if (tower := next(towers, None)) is not None and hasattr(vision, "image_size"):
            with suppress(ModelError):
                self._tape(partial(self._look, tower, 1, vision))
                return tower
        return None

    def _look(self, tower: nn.Module, batch: int, vision: Any) -> None:
        size = getattr(vision, "image_size", _USUAL_IMAGE)
        sides = size if isinstance(size, list | tuple) else (size, size)
        shape = batch, getattr(vision, "num_channels", 3), *sides
        tower(pixel_values=torch.empty(shape, dtype=self.dtype, device="meta"))

    def _forward(self, batch: int, tokens: int) -> None:
        config, ids = self.config, torch.zeros((batch, tokens), dtype=torch.long, device="meta")
        if self.takes_images:
            self._look(self.model, batch, config)
            return
        if self._tower is not None:
            self._look(self._tower, batch, config.vision_config)
        inputs = {"input_ids": ids}
        if hasattr(config, "num_mel_bins"):  # speech comes in windows of one length
            shape = batch, config.num_mel_bins, 2 * config.max_source_positions
            inputs = {"input_features": torch.empty(shape, dtype=self.dtype, device="meta")}
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        self.model(**inputs, use_cache=False)

    def trace(self, batch: int, tokens: int, tile: bool = False) -> Shapes:
        batch *= self._rows
        ran = self._tape(partial(self._forward, batch, tokens), tile)
        links, seen, stack = [], set[Any](), None
        for block, entry in ran:
            link = entry.link()._replace(chained=stack == self._stacks[block])
            if self._alike[block] in seen:  # a mask or a rotary table is pinned only once
                link = link._replace(pinned_bytes=link.own_pinned_bytes)
            elif self.config.is_encoder_decoder:  # its encoder's output and biases get gradients
                link = link._replace(pinned_bytes=2 * link.pinned_bytes - link.own_pinned_bytes)
            seen.add(self._alike[block])
            stack = self._stacks[block]
            links.append(link)
        layouts = [entry.layout for _, entry in ran if entry.layout]
        return Shapes(links, layouts, batch * tokens, links[-1].input_bytes)

    def _tape(
        self, forward: Callable[[], None], tile: bool = False
    ) -> list[tuple[nn.Module, BlockLog]]:
        """Tapes one block of each kind. Those that are alike only pass its result on."""
        manager, results, order = manager_of(self.model), dict[Any, Any](), list[nn.Module]()
        assert manager is not None
        manager.books.priced_for = self.device
        manager.configure(Options("min", tile=tile))
        self._mode.splits_heads = tile and self.device == "cuda"

        def once(block: nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
            order.append(block)
            if (kind := self._alike[block]) not in results:
                results[kind] = own(*args, **kwargs), manager.books.logbook.last.entries[-1]
            return results[kind][0]

        # Layers switch autocast off for their device, and meta has no such switch.
        no_autocast = mock.patch("torch.autocast", lambda *_, **__: nullcontext())
        with self._mode, no_autocast, warnings.catch_warnings(), ExitStack() as undo:
            warnings.simplefilter("ignore")
            undo.callback(results.clear)  # or a traceback would keep their tapes waiting
            for block in self.blocks:
                undo.enter_context(swapped_forward(block, partial(once, block, block.forward)))
            try:
                forward()
            except Exception as error:
                raise ModelError(
                    f"this model cannot be traced without real values: {first_line(error)}"
                ) from None
            ran = [(block, results[self._alike[block]][1]) for block in order]
        return [(block, entry) for block, entry in ran if entry.layout]


def _auto_class(config: Any) -> Any:
    """The whole model, where a causal class would build its language half or its decoder alone."""
    import transformers

    is_pair = getattr(config, "is_encoder_decoder", False)
    is_decoder = getattr(config, "is_decoder", False)
    if hasattr(config, "vision_config"):
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    elif is_pair and hasattr(config, "num_mel_bins"):
        return transformers.AutoModelForSpeechSeq2Seq
    elif type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForImageClassification
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (is_pair or is_decoder):
        # An encoder is mostly tuned with a small head, whatever it was trained with.
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM


def _with_adapters(model: nn.Module, rank: int) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
