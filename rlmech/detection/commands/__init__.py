"""The implementations of `score`, `detect fit`, `detect run` and `prune`."""
