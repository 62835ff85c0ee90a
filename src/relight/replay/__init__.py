"""Replay, the audit, and serving autograd's saved tensors."""
