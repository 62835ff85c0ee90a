"""`tile=True`: the row-wise work of a block, done a few rows at a time."""
