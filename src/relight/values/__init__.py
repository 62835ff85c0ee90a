"""Where each value of a tape is, and the only code that changes that."""
