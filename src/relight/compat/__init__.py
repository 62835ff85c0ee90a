"""Each private name of torch that relight uses: its reason, and a probe of its behaviour."""
