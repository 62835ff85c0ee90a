"""`compile=True`: a block as whole graphs, for its forward, its backward and each rung's replay."""
