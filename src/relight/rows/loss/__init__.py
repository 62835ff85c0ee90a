"""A cross-entropy loss that never holds the full logits."""
