"""GPUs by the names that people type, with the memory that each offers."""

import re
from typing import NamedTuple

_GIB = 2**30


class Card(NamedTuple):
    name: str
    memory: int


# For each model, the GB in its name and the GiB that CUDA has of them, rounded down. The first
# size is the one that a bare name means.
_MODELS: dict[str, dict[int, float]] = {
    "B200": {180: 178},
    "H200": {141: 139},
    "H200 NVL": {141: 139},
    "GH200": {96: 94, 144: 140, 480: 94},  # the 480 GB in that name are its host's
    "H100": {80: 79, 94: 93},
    "H100 NVL": {94: 93},
    "H800": {80: 79},
    "H20": {96: 94},
    "A100": {80: 79, 40: 39},
    "A800": {80: 79, 40: 39},
    "A40": {48: 44},
    "A30": {24: 23.5},
    "A10": {24: 22},
    "A10G": {24: 22},
    "L40S": {48: 44},
    "L40": {48: 44},
    "L4": {24: 22},
    "V100": {16: 15.5, 32: 31.5},
    "P100": {16: 15.5},
    "T4": {16: 14.5},
    "RTX PRO 6000": {96: 94},
    "RTX 6000 Ada": {48: 47},
    "RTX A6000": {48: 47},
    "RTX A5000": {24: 23.5},
    "RTX A4000": {16: 15.5},
    "RTX 5090": {32: 31},
    "RTX 5080": {16: 15.25},
    "RTX 5070 Ti": {16: 15.25},
    "RTX 5070": {12: 11.5},
    "RTX 4090": {24: 23.5},
    "RTX 4080 Super": {16: 15.5},
    "RTX 4080": {16: 15.5},
    "RTX 4070 Ti Super": {16: 15.5},
    "RTX 4070 Ti": {12: 11.5},
    "RTX 4070 Super": {12: 11.5},
    "RTX 4070": {12: 11.5},
    "RTX 4060 Ti": {8: 7.5, 16: 15.5},
    "RTX 4060": {8: 7.5},
    "RTX 3090 Ti": {24: 23.5},
    "RTX 3090": {24: 23.5},
    "RTX 3080 Ti": {12: 11.5},
    "RTX 3080": {10: 9.5, 12: 11.5},
    "RTX 3070": {8: 7.5},
    "RTX 3060": {12: 11.5, 8: 7.5},
    "RTX 2080 Ti": {11: 10.5},
}
_NO_PART_OF_A_NAME = re.compile(
    r"nvidia|geforce|tesla|rtx|generation|blackwell|sxm\d?|pcie|hbm\de?|[\W_]"
)
_SIZE = re.compile(r"(?<![a-z\d])(\d{1,3})\s*gi?b?(?![a-z])|(?<=[\s_-])(\d\d)$")


def _key(name: str) -> str:
    return _NO_PART_OF_A_NAME.sub("", name.lower())


def find_card(typed: str) -> Card:
    """From "h100", "a100-40gb" or "RTX 4090", or from the name that nvidia-smi prints."""
    text, models = typed.strip().lower(), {_key(name): name for name in _MODELS}
    found = _SIZE.search(text)
    size = int(found[1] or found[2]) if found else None
    if (name := models.get(_key(_SIZE.sub("", text)))) is None:
        raise ValueError(
            f"{typed!r} is not a card that relight knows. Give its size with --memory, or one of: "
            f"{', '.join(_MODELS)}"
        )
    sizes = _MODELS[name]
    if (size := size or next(iter(sizes))) not in sizes:
        known = " or ".join(f"{each} GB" for each in sizes)
        raise ValueError(f"the {name} comes with {known}, not {size}. For another, use --memory")
    return Card(f"{name} {size}GB", int(sizes[size] * _GIB))
