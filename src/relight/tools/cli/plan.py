"""Will it fit, and how fast? Answers from a model's config, with no weights and no GPU."""

import argparse
import json
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from relight.errors import warn
from relight.sizes import parse_size
from relight.tools.cli.cards import find_card

_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "half"),
    "float32": ("fp32", "float"),
}
_QUANTIZATIONS = {"4bit": ("4", "nf4", "int4"), "8bit": ("8", "int8")}
_DEVICES = {"cuda": ("gpu", "cuda:0"), "cpu": ()}
_SHARDS = {"ddp": (), "zero1": (), "zero2": (), "zero3": (), "fsdp": ("fsdp1", "fsdp2")}
_METHODS: dict[str, tuple[str, ...]] = {"sft": (), "dpo": (), "grpo": ()}
_OPTIMIZERS = {
    "adamw": ("adam", "adamwtorch"),
    "adamw-fused": ("adamwfused", "adamwtorchfused"),
    "adamw-8bit": ("adamw8bit", "adam8bit", "adamwbnb8bit", "pagedadamw8bit"),
    "adafactor": (),
    "sgd": (),
}


def _explained(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Keeps a parser's own message. argparse would put one in its place that names no fix."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _count(text: str) -> int:
    digits = text.strip().lower()
    digits, factor = (digits[:-1], 1024) if digits.endswith("k") else (digits, 1)
    if not digits.replace("_", "").isdecimal() or int(digits) < 1:
        raise ValueError(
            f"{text!r} is not a count: give a whole number above 0, such as 8192 or 8k"
        )
    return int(digits) * factor


def _memory(text: str) -> int:
    if text.strip().isdecimal() and 0 < int(text) < 1000:
        warn(f"--memory {text} means {text} bytes. You probably meant {text}GiB.")
    return parse_size(text)


def _one_of(spellings: dict[str, tuple[str, ...]], text: str) -> str:
    word = text.strip().lower().removeprefix("torch.").replace("-", "").replace("_", "")
    for name, others in spellings.items():
        if word in (name, *others):
            return name
    raise ValueError(f"{text!r} is not one of {', '.join(spellings)}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, _explained(_count)

    def choice(flag: str, spellings: dict[str, tuple[str, ...]], text: str, **more: Any) -> None:
        add(flag, type=_explained(partial(_one_of, spellings)), help=text, **more)

    add("model", help="a hub name, or a folder with a config.json")
    add("--tokens", type=count, default=2048, help="sequence length (default 2048)")
    add("--batch", type=count, default=1, help="micro-batch of each device (default 1)")
    add("--lora", type=count, metavar="RANK", help="train LoRA on all linear layers")
    about = "4bit or 8bit base weights; needs --lora"
    choice("--quantize", _QUANTIZATIONS, about, nargs="?", const="4bit")
    about = "bfloat16 (the default on cuda), float16 (on older cards) or float32 (on cpu)"
    choice("--dtype", _DTYPES, about)
    choice("--device", _DEVICES, "cuda (the default) or cpu", default="cuda")
    card = _explained(find_card)
    add("--gpu", type=card, metavar="CARD", help='such as H100, a100-40gb or "RTX 4090"')
    add("--memory", type=_explained(_memory), help="all the memory of one device, such as 24GiB")
    add("--gpus", type=count, default=1, metavar="N", help="how many devices (default 1)")
    choice("--shard", _SHARDS, "ddp (the default on several devices), zero1, zero2, zero3 or fsdp")
    about = "adamw (the default), adamw-fused, adamw-8bit, adafactor or sgd"
    choice("--optimizer", _OPTIMIZERS, about, default="adamw")
    choice("--method", _METHODS, "sft (the default), dpo or grpo", default="sft")
    add("--tile", action="store_true", help="plan for tile=True, which lowers the floor")
    add("--offload", action=argparse.BooleanOptionalAction, help="more host memory, or none")
    add("--effective-batch", type=count, metavar="N", help="give the accumulation that keeps N")
    add("--plot", type=Path, metavar="FILE", help="draw the frontier")
    add("--json", action="store_true", help="print JSON")


def execute(options: argparse.Namespace) -> int:
    if options.quantize and not options.lora:
        options.fail("quantised weights cannot be trained: add --lora RANK")
    if options.gpu and options.device == "cpu":
        options.fail("--gpu names a card, but --device is cpu: leave one of them out")
    if options.effective_batch and options.effective_batch % options.gpus:
        options.fail(f"--effective-batch must be a multiple of --gpus, which is {options.gpus}")
    if options.plot and not options.plot.parent.is_dir():
        options.fail(f"--plot: there is no folder {str(options.plot.parent)!r}")
    needs = ["transformers", *["peft"] * bool(options.lora), *["matplotlib"] * bool(options.plot)]
    if missing := [name for name in needs if find_spec(name) is None]:
        options.fail(f"this needs {' and '.join(missing)}: pip install {' '.join(missing)}")

    from relight.tools.forecast import ModelError, Question, forecast

    settled: dict[str, Any] = vars(options) | {
        "speeds": options.gpu and options.gpu[2:],
        "shard": options.shard or ("ddp" if options.gpus > 1 else None),
        "gpu": options.gpu and options.gpu.name,
        "memory": options.gpu.memory if options.gpu and not options.memory else options.memory,
    }
    question = Question(**{each.name: settled[each.name] for each in fields(Question)})
    usual = (
        "float32" if options.device == "cpu" else "float16" if question.is_old_card else "bfloat16"
    )
    try:
        answer = forecast(replace(question, dtype=options.dtype or usual))
    except ModelError as error:
        options.fail(str(error))
    if options.plot:
        try:
            answer.plot(options.plot)
        except (OSError, ValueError) as error:
            options.fail(f"--plot: {error}")
    print(json.dumps(answer.to_dict(), indent=1) if options.json else answer)
    return 0
