"""Matplotlib plots: accuracy curves and comparisons with their 95% intervals, and probe calibration."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlmech.errors import UserError
from rlmech.storage.atomic import write_atomically

GRAY = "#6b7280"
BLUE = "#0072b2"
ORANGE = "#d55e00"
_VERDICT_COLORS = {"B is better": BLUE, "B is worse": ORANGE}
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": GRAY, "linestyle": "--", "linewidth": 1}
_MAX_CALIBRATION_COLUMNS = 4


def plot_curves(curves: Mapping[str, Sequence[Mapping[str, Any]]], output_path: Path) -> None:
    """Plot accuracy by training step, in a subplot per benchmark.

    `curves` maps a benchmark's name to points with `step`, `accuracy` and `interval`. The first is the base model's.
    """
    figure, subplots = _create_subplots(len(curves), row_count=1, size=(1 + 4.2 * len(curves), 3.6))
    for axes, (name, curve) in zip(subplots, curves.items(), strict=True):
        steps = [point["step"] for point in curve]
        accuracies = [100 * point["accuracy"] for point in curve]
        lower_bounds = [100 * point["interval"][0] for point in curve]
        upper_bounds = [100 * point["interval"][1] for point in curve]
        axes.plot(steps, accuracies, "o-", color=BLUE, clip_on=False)
        axes.fill_between(steps, lower_bounds, upper_bounds, color=BLUE, alpha=0.15, linewidth=0, label="95% interval")
        axes.axhline(accuracies[0], label="base model", **_REFERENCE_LINE_STYLE)
        axes.set(title=name, xlabel="Training step", ylabel="Accuracy (%)", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
    save_figure(figure, output_path)


def plot_comparison(results: Mapping[str, Mapping[str, Any]], names: tuple[str, str], output_path: Path) -> None:
    """Plot a row per benchmark: both accuracies on the left, their paired difference and the verdict on the right.

    `results` maps a benchmark's name to its comparison. `names` are those of the evaluations A and B.
    """
    figure = Figure(figsize=(10, 1.9 + 0.7 * len(results)), layout="constrained")
    accuracy_axes, difference_axes = figure.subplots(1, 2, sharey=True)
    for y, result in enumerate(results.values()):
        result_a, result_b = result["a"], result["b"]
        _plot_interval(accuracy_axes, y - 0.13, result_a["accuracy"], result_a["interval"], GRAY, f"A: {names[0]}")
        _plot_interval(accuracy_axes, y + 0.13, result_b["accuracy"], result_b["interval"], BLUE, f"B: {names[1]}")
        color = _VERDICT_COLORS.get(result["verdict"], GRAY)
        _plot_interval(difference_axes, y, result["difference"], result["interval"], color)
        caveat = "\n(settings differ)" if result["settings_that_differ"] else ""
        verdict = f"{100 * result['difference']:+.1f}: {result['verdict']}{caveat}"
        transform = difference_axes.get_yaxis_transform()
        difference_axes.text(1.02, y, verdict, color=color, va="center", transform=transform)
    tick_labels = [f"{name}\n{result['problems']} problems" for name, result in results.items()]
    accuracy_axes.set_yticks(range(len(results)), tick_labels)
    accuracy_axes.set(xlabel="Accuracy (%), with 95% interval", xlim=(0, None), ylim=(len(results) - 0.5, -0.5))
    difference_axes.axvline(0, color="black", linewidth=0.8)
    difference_axes.set(xlabel="B − A (points), paired by problem")
    handles, labels = accuracy_axes.get_legend_handles_labels()
    legend = figure.legend(handles[:2], labels[:2], loc="outside upper left", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a directory's name may contain `$`
    save_figure(figure, output_path)


def plot_calibration(curves: Mapping[str, Sequence[Mapping[str, Any]]], output_path: Path) -> None:
    """Plot the observed rate of a probe's class by its predicted probability, in a subplot per probe.

    `curves` maps a probe's name to bins with `predicted`, `observed` and `count`. A marker's area shows the count.
    """
    if not curves:
        raise UserError("`curves` is empty. A calibration plot requires at least one probe.")
    row_count = math.ceil(len(curves) / _MAX_CALIBRATION_COLUMNS)
    column_count = math.ceil(len(curves) / row_count)
    figure, subplots = _create_subplots(len(curves), row_count, size=(3.2 * column_count, 3.3 * row_count))
    for axes, (name, curve) in zip(subplots, curves.items(), strict=True):
        bins = sorted((entry for entry in curve if entry["count"]), key=lambda entry: entry["predicted"])
        predicted = [entry["predicted"] for entry in bins]
        observed = [entry["observed"] for entry in bins]
        counts = [entry["count"] for entry in bins]
        marker_areas = [8 + 150 * count / max(counts) for count in counts]
        axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
        axes.plot(predicted, observed, color=BLUE, linewidth=1)
        axes.scatter(predicted, observed, marker_areas, BLUE, clip_on=False)
        axes.set_title(f"{name} (n = {sum(counts):,.0f})", fontsize=10, parse_math=False)
        axes.set(xlabel="Predicted probability", ylabel="Observed rate", xlim=(0, 1), ylim=(0, 1), aspect=1)
    save_figure(figure, output_path)


def _create_subplots(count: int, row_count: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """Create a figure of `size` inches with `count` subplots in `row_count` rows."""
    figure = Figure(figsize=size, layout="constrained")
    column_count = math.ceil(count / row_count)
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _plot_interval(axes: Axes, y: float, value: float, interval: Sequence[float], color: str, label: str = "") -> None:
    axes.plot([100 * bound for bound in interval], [y, y], color=color, linewidth=2)
    axes.plot(100 * value, y, "o", color=color, label=label, clip_on=False)


def save_figure(figure: Figure, output_path: Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `output_path` names."""
    if output_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"Cannot infer the image format of {output_path}. Use the suffix .png, .svg or .pdf.")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with write_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path, format=output_path.suffix[1:].lower(), dpi=150)
