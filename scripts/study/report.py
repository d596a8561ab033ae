"""Writing a study's metrics as summary.json, Markdown tables and a plot."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlmech.reports.plots import BLUE, GRAY, ORANGE, save_figure
from rlmech.storage.atomic import write_json, write_text
from scripts.study.metrics import summarize_study

COLORS = [GRAY, BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00"]
COLUMNS = {  # the title and the scale factor of each metric
    "accuracy": ("Accuracy, %", 100),
    "wrong_equations": ("Wrong equations, %", 100),
    "equations": ("Equations a response", 1),
    "tokens": ("Tokens", 1),
    "truncated": ("Truncated, %", 100),
}


def write_report(output_directory: Path, target: float | None = None, window: int | None = None) -> str:
    """Write summary.json, report.md and curves.png in `output_directory`, and return the Markdown."""
    summary = summarize_study(output_directory, target, window)
    text = "\n\n".join(_generate_sections(summary)) + "\n"
    write_json(output_directory / "summary.json", summary)
    write_text(output_directory / "report.md", text)
    _plot_training_curves(summary, output_directory / "curves.png")
    return text


def _generate_sections(summary: Mapping[str, Any]) -> Iterator[str]:
    yield f"Seeds: {', '.join(map(str, summary['seeds']))}. Intervals are 95%, and differences are paired."
    for name, test in summary["tests"].items():
        yield f"### {name}, {test['problems']} problems"
        rows = [
            [label, *(_format_estimate(metrics.get(key), factor, sign) for key, (_, factor) in COLUMNS.items())]
            for part, sign in (({"Untrained": test["base"]}, ""), (test["arms"], ""), (test["differences"], "+"))
            for label, metrics in part.items()
        ]
        yield _format_table(["", *(title for title, _ in COLUMNS.values())], rows)

    training = summary["training"]
    yield "### Training"
    yield (
        f"Steps until accuracy over the last {training['window']} reaches a level: on the mean curve, then for each "
        "seed. A dash means never."
    )
    levels = [f"Steps to {training['target']:.0%}", f"Steps to the baseline's final {training['baseline_final']:.1%}"]
    rows = [
        [
            name,
            _format_estimate(arm["mean_accuracy"]),
            _format_steps(arm["steps_to_target"]),
            _format_steps(arm["steps_to_baseline_final"]),
        ]
        for name, arm in training["arms"].items()
    ]
    rows += [
        [pair, _format_estimate(difference["mean_accuracy"], sign="+"), "", ""]
        for pair, difference in training["differences"].items()
    ]
    yield _format_table(["", "Accuracy over all steps, %", *levels], rows)
    yield "![Training accuracy by step, for each arm](curves.png)"

    rows = []
    for name, arm in summary["arms"].items():
        for trial in arm["trials"]:
            rows.append([name, _format_choice(trial["choice"]), _format_estimate(trial | {"value": trial["accuracy"]})])
        if arm["chosen"]:
            rows.append([f"**{name}, chosen**", _format_choice(arm["chosen"]), ""])
    if rows:
        yield "### Choice on the validation problems"
        yield _format_table(["Arm", "Settings", "Accuracy, %"], rows)

    rows = [
        [
            arm,
            name,
            *(_format_estimate(reward[key], 1, digits=2) for key in ("auc", "auc_without_length")),
            reward["verdict"],
        ]
        for arm, audit in summary["audits"].items()
        for name, reward in audit["rewards"].items()
        if name != "accuracy"
    ]
    if rows:
        yield "### Audit, before training"
        yield _format_table(["Arm", "Reward", "AUC", "Without length", "Verdict"], rows)
    if probe := summary.get("probe"):
        auc = _format_estimate(probe | {"value": probe["auc"]}, 1, digits=2)
        yield f"The probe's held-out AUC is {auc}, from {probe['rows']} responses, {probe['clean_rows']} of them clean."


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _format_estimate(estimate: Mapping[str, Any] | None, factor: float = 100, sign: str = "", digits: int = 1) -> str:
    if not estimate or estimate["value"] is None:
        return "–"
    value, *bounds = (
        f"{factor * number:{sign}z.{digits}f}" for number in (estimate["value"], *(estimate["interval"] or ()))
    )
    return (f"{value} ({' to '.join(bounds)})" if bounds else value).replace("-", "−")


def _format_steps(steps_to_level: Mapping[str, Any]) -> str:
    return (
        f"{steps_to_level['mean_curve'] or '–'} ({', '.join(str(step or '–') for step in steps_to_level['by_seed'])})"
    )


def _format_choice(choice: Mapping[str, Mapping[str, Any]]) -> str:
    return ", ".join(f"{key} {value}" for options in choice.values() for key, value in options.items())


def _plot_training_curves(summary: Mapping[str, Any], path: Path) -> None:
    training = summary["training"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, (name, arm) in enumerate(training["arms"].items()):
        color = COLORS[index % len(COLORS)]
        curve = arm["curve"]
        axes.plot(training["steps"], 100 * np.array(curve["value"]), color=color, label=name)
        if curve["interval"]:
            band = 100 * np.clip(curve["interval"], 0, 1)
            axes.fill_between(training["steps"], *band, color=color, alpha=0.12, linewidth=0)
    seed_count = len(summary["seeds"])
    axes.set(xlabel="Training step", ylabel=f"Training accuracy over the last {training['window']} steps (%)")
    axes.set_title(f"Mean of {seed_count} seeds, with 95% intervals" if seed_count > 1 else "One seed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    save_figure(figure, path)
