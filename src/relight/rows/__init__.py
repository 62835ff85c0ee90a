"""Work that is done a few rows at a time: tiles, and the chunked loss."""
