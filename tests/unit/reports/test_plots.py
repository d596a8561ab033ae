import pytest

from rlmech.errors import UserError
from rlmech.reports.plots import plot_calibration


def test_plot_calibration_writes_literal_titles_and_rejects_empty_input(tmp_path):
    bins = [{"predicted": 0.1, "observed": 0.2, "count": 30}, {"predicted": None, "observed": None, "count": 0}]
    plot_calibration({"a $probe_$": bins, "empty": []}, tmp_path / "plot.svg")
    assert "a $probe_$ (n = 30)" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(UserError, match="at least one probe"):
        plot_calibration({}, tmp_path / "plot.png")
