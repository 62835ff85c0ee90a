"""`compile=True`: a block's forward as compiled pieces, which are the calls of its tape."""
