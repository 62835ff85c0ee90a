"""What to keep and what to replay: plain data in, plain data out, no tensors."""
