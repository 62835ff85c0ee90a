"""GPUs by the names that people type, with their memory and their speed."""

import re
from typing import NamedTuple

_GIB = 2**30


class Card(NamedTuple):
    name: str
    memory: int
    flops: float  # a second, that large products reach in half precision
    bandwidth: float  # bytes a second


# For each model, the GB in its name and the GiB that CUDA has of them, rounded down. The first
# size is the one that a bare name means. Then its data sheet's dense TFLOPS and TB/s.
_MODELS: dict[str, tuple[dict[int, float], float, float]] = {
    "B200": ({180: 178}, 2250, 8),
    "H200": ({141: 139}, 989, 4.8),
    "H200 NVL": ({141: 139}, 835, 4.8),
    "GH200": ({96: 94, 144: 140, 480: 94}, 989, 4),  # the 480 GB in that name are its host's
    "H100": ({80: 79, 94: 93}, 989, 3.35),
    "H100 NVL": ({94: 93}, 835, 3.9),
    "H800": ({80: 79}, 989, 3.35),
    "H20": ({96: 94}, 148, 4),
    "A100": ({80: 79, 40: 39}, 312, 2),
    "A800": ({80: 79, 40: 39}, 312, 2),
    "A40": ({48: 44}, 150, 0.7),
    "A30": ({24: 23.5}, 165, 0.93),
    "A10": ({24: 22}, 125, 0.6),
    "A10G": ({24: 22}, 70, 0.6),
    "L40S": ({48: 44}, 362, 0.86),
    "L40": ({48: 44}, 181, 0.86),
    "L4": ({24: 22}, 121, 0.3),
    "V100": ({16: 15.5, 32: 31.5}, 125, 0.9),
    "P100": ({16: 15.5}, 19, 0.73),
    "T4": ({16: 14.5}, 65, 0.32),
    "RTX PRO 6000": ({96: 94}, 500, 1.79),
    "RTX 6000 Ada": ({48: 47}, 364, 0.96),
    "RTX A6000": ({48: 47}, 155, 0.77),
    "RTX A5000": ({24: 23.5}, 111, 0.77),
    "RTX A4000": ({16: 15.5}, 77, 0.45),
    "RTX 5090": ({32: 31}, 209, 1.79),
    "RTX 5080": ({16: 15.25}, 113, 0.96),
    "RTX 5070 Ti": ({16: 15.25}, 88, 0.9),
    "RTX 5070": ({12: 11.5}, 62, 0.67),
    "RTX 4090": ({24: 23.5}, 165, 1.01),
    "RTX 4080 Super": ({16: 15.5}, 104, 0.74),
    "RTX 4080": ({16: 15.5}, 97, 0.72),
    "RTX 4070 Ti Super": ({16: 15.5}, 88, 0.67),
    "RTX 4070 Ti": ({12: 11.5}, 80, 0.5),
    "RTX 4070 Super": ({12: 11.5}, 71, 0.5),
    "RTX 4070": ({12: 11.5}, 58, 0.5),
    "RTX 4060 Ti": ({8: 7.5, 16: 15.5}, 44, 0.29),
    "RTX 4060": ({8: 7.5}, 30, 0.27),
    "RTX 3090 Ti": ({24: 23.5}, 80, 1.01),
    "RTX 3090": ({24: 23.5}, 71, 0.94),
    "RTX 3080 Ti": ({12: 11.5}, 68, 0.91),
    "RTX 3080": ({10: 9.5, 12: 11.5}, 60, 0.76),
    "RTX 3070": ({8: 7.5}, 41, 0.45),
    "RTX 3060": ({12: 11.5, 8: 7.5}, 25, 0.36),
    "RTX 2080 Ti": ({11: 10.5}, 54, 0.62),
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
    sizes, tflops, terabytes = _MODELS[name]
    if (size := size or next(iter(sizes))) not in sizes:
        known = " or ".join(f"{each} GB" for each in sizes)
        raise ValueError(f"the {name} comes with {known}, not {size}. For another, use --memory")
    # GeForce cards reach their data sheet's rate. The others run into their power limit first.
    share = 0.95 if re.match(r"RTX \d0[6-9]0", name) else 0.5 if name in ("T4", "L4") else 0.7
    return Card(
        f"{name} {size}GB", int(sizes[size] * _GIB), share * tflops * 1e12, 0.85e12 * terabytes
    )
