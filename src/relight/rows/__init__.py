"""Row-wise calls are put off, and then run a few rows at a time: as tiles, or as a chunked loss."""
