"""From a block's torch calls to a layout and its stored values."""
