import numpy as np
import pytest

from scripts.study.metrics import compute_metric_tables, compute_moving_average, find_first_step


def test_find_first_step_starts_at_first_complete_window():
    curve = compute_moving_average(np.array([1.0, 0.0, 0.5, 1.0]), 2)
    assert [find_first_step([2, 3, 4], curve, level) for level in (0.5, 0.75, 0.8)] == [2, 4, None]


def test_wrong_equations_metric_is_fraction_of_all_equations():
    counts = np.array([[[1, 9, 0, 1, 1], [1, 9, 0, 3, 0], [0, 9, 0, 0, 0]]], dtype=float)
    assert compute_metric_tables(counts)["wrong_equations"].mean() == pytest.approx(0.25)
