"""The overthinking threshold, and the classification of steps by their Reasoning Score."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

OVERTHINKING_QUANTILE = 0.95
OVERTHINKING_SAMPLE_SIZE = 20_000


def compute_overthinking_threshold(traces: Iterable[Floats]) -> float | None:
    """Compute τ, the 95th percentile of step scores, or return None if there are no steps.

    Args:
        traces: The step scores of each response. They are consumed until `OVERTHINKING_SAMPLE_SIZE` steps are read.
    """
    scores: list[float] = []
    for trace in traces:
        scores += trace.tolist()
        if len(scores) >= OVERTHINKING_SAMPLE_SIZE:
            break
    return float(np.quantile(scores, OVERTHINKING_QUANTILE)) if scores else None


def classify_steps(scores: Floats, threshold: float) -> list[str | None]:
    """Label each step "overthinking" if its score exceeds `threshold`, or "shallow" if it is in the lowest quartile.

    No step is shallow if `scores`, shape (num_steps,), has fewer than 4 values or is constant.

    >>> classify_steps(np.array([2.0, 1.0, 3.0, 5.0]), threshold=4)
    [None, 'shallow', None, 'overthinking']
    """
    first_quartile = np.quantile(scores, 0.25) if len(scores) >= 4 and np.ptp(scores) else -np.inf
    return ["overthinking" if score > threshold else "shallow" if score <= first_quartile else None for score in scores]
