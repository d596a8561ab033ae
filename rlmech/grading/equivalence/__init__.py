"""Compares an extracted answer with the gold answer: numerically in-process, or symbolically in a worker process."""
