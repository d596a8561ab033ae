"""Benchmark rlmech against its baselines: python scripts/benchmark [NAME ...]

Each implementation runs in a process of its own, with the same model, dtype, threads, prompts and lengths. Before that,
another process checks rlmech's results against float64. Times are seconds; the median is of the calls after the first.
"""
