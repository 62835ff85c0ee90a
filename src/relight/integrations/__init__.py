"""One file per outside library. None of them imports its library before the user has."""

from relight.integrations import bitsandbytes, deepspeed, flash_attention, liger, transformers

__all__ = ["bitsandbytes", "deepspeed", "flash_attention", "liger", "transformers"]
