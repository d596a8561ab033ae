"""Formats the survey's results as the Markdown page docs/results/models.md."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from .signals import MIN_SCALE, PROMPT_AND_RESPONSE_LENGTHS, SIGNAL_NAMES, TOLERANCE

Result = dict[str, dict[str, Any]]  # of one model type, by the name of the check

STATUS_ORDER = ("wrong", "crashed", "unchecked", "rejected", "verified")  # the worse backend's status counts
INTRODUCTION = """\
This page is the output of `python scripts/survey_models.py`, on a CPU in float32, with {versions}.
It tries each causal language model type of transformers, with a small random model of that type's default config.
To check a real model on your own device, run `rlmech check-model MODEL`.

A type trains if one GRPO step changes its weights and leaves them finite. rlmech's step uses GRPO-R where the model has
a logit lens, and the outcome reward alone otherwise. Each signal is compared, layer by layer,
with a reference from the model's own forward pass and eager attention maps. The comparison uses a batch of two
sequences, of {lengths} tokens, and runs on both backends where `packed` is selected. A signal is verified if its
largest error is at most {tolerance:g} of the largest reference value, or of {min_scale:g} if that is larger.
The survey does not cover trained weights, GPUs, half precision or several ranks."""


def is_trained(result: Result, check_name: str) -> bool:
    return check_name in result and "error" not in result[check_name]


def get_signal_result(result: Result, signal_name: str) -> dict[str, Any]:
    if "error" in result["signals"]:
        return {"status": "crashed", "reason": result["signals"]["error"]}
    candidates = [signals[signal_name] for signals in result["signals"].values()]
    return min(candidates, key=lambda candidate: (STATUS_ORDER.index(candidate["status"]), -candidate.get("error", 0)))


def list_failures(result: Result) -> list[str]:
    """Return rlmech's failures on one type: an exception where stock TRL trains, or a wrong signal on any type."""
    if "error" in result["build"]:
        return []
    statuses = ("wrong", "crashed") if is_trained(result, "trl") else ("wrong",)
    signals = {name: get_signal_result(result, name) for name in SIGNAL_NAMES}
    failures = [f"{name}: {signal['reason']}" for name, signal in signals.items() if signal["status"] in statuses]
    if is_trained(result, "trl") and not is_trained(result, "rlmech"):
        failures.append(f"training: {result['rlmech']['error']}")
    return failures


def format_page(results: dict[str, Result], versions: dict[str, str]) -> str:
    built = {name: result for name, result in results.items() if "error" not in result["build"]}
    introduction = INTRODUCTION.format(
        versions=", ".join(f"{library} {version}" for library, version in versions.items()),
        lengths=" and ".join(str(sum(lengths)) for lengths in PROMPT_AND_RESPONSE_LENGTHS),
        tolerance=TOLERANCE,
        min_scale=MIN_SCALE,
    )
    trained = {name: result for name, result in built.items() if is_trained(result, "rlmech")}
    sections = [
        "# Model types that train",
        *(textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in introduction.split("\n\n")),
        "## Counts",
        _format_counts(results, built),
        "This table counts the types that stock TRL trains. A rejected signal is named in an error before training.",
        _format_signal_counts([result for result in built.values() if is_trained(result, "trl")]),
        "## Types that rlmech trains",
        _format_groups(["Backend", "Verified signals"], trained, _list_capabilities),
        "## Signals that are not verified",
        _format_groups(["Signals", "Status", "Reason"], built, _list_unverified_signals),
        "## Types that do not train",
        _format_groups(["Stage", "Error"], results, _list_training_errors),
    ]
    return "\n\n".join(sections) + "\n"


def _format_counts(results: dict[str, Result], built: dict[str, Result]) -> str:
    baseline = [result for result in built.values() if is_trained(result, "trl")]
    backends = [result["rlmech"]["backend"] for result in baseline if is_trained(result, "rlmech")]
    lens_count = sum(get_signal_result(result, "LensDivergence")["status"] == "verified" for result in baseline)
    wrong_count = sum(
        any(get_signal_result(result, name)["status"] == "wrong" for name in SIGNAL_NAMES) for result in built.values()
    )
    rows = [
        ("Causal language model types", len(results)),
        ("A small model builds and runs", len(built)),
        ("Stock TRL trains it", len(baseline)),
        ("Of those, rlmech trains it", f"{len(backends)} ({len(backends) / len(baseline):.1%})"),
        ("Of those, on the `packed` backend", backends.count("packed")),
        ("Stock TRL trains it, and its logit lens is verified", f"{lens_count} ({lens_count / len(baseline):.1%})"),
        ("It builds, and a signal differs from its reference", wrong_count),
    ]
    return _format_table(["Outcome", "Types"], rows)


def _format_signal_counts(results: list[Result]) -> str:
    rows = []
    for name in SIGNAL_NAMES:
        signals = [get_signal_result(result, name) for result in results]
        counts = [sum(signal["status"] == status for signal in signals) for status in reversed(STATUS_ORDER)]
        rows.append((f"`{name}`", *counts, f"{max(signal.get('error', 0) for signal in signals):.0e}"))
    header = ["Signal", "Verified", "Rejected", "No reference", "Exception", "Wrong", "Largest verified error"]
    return _format_table(header, rows)


def _list_capabilities(result: Result) -> list[tuple[str, ...]]:
    missing = [f"`{name}`" for name in SIGNAL_NAMES if get_signal_result(result, name)["status"] != "verified"]
    signals = "none" if len(missing) == len(SIGNAL_NAMES) else f"all but {', '.join(missing)}" if missing else "all"
    return [(f"`{result['rlmech']['backend']}`", signals)]


def _list_unverified_signals(result: Result) -> list[tuple[str, ...]]:
    names_by_outcome = defaultdict(list)
    for name in SIGNAL_NAMES:
        if (signal := get_signal_result(result, name))["status"] != "verified":
            names_by_outcome[signal["status"], _format_code(signal["reason"])].append(f"`{name}`")
    return [(", ".join(names), *outcome) for outcome, names in names_by_outcome.items()]


def _list_training_errors(result: Result) -> list[tuple[str, ...]]:
    errors = {name: result[name]["error"] for name in ("build", "trl", "rlmech") if "error" in result.get(name, {})}
    if errors.keys() == {"trl", "rlmech"}:
        return [("Stock TRL and rlmech", _format_code(errors["trl"]))]
    stages = {"build": "Building a small model", "trl": "Stock TRL only", "rlmech": "rlmech only"}
    return [(stages[name], _format_code(error)) for name, error in errors.items()]


def _format_groups(
    header: list[str], results: dict[str, Result], list_keys: Callable[[Result], list[tuple[str, ...]]]
) -> str:
    """Return a table with a row for each key that `list_keys` returns, and the types that have it."""
    types_by_key = defaultdict(list)
    for model_type, result in results.items():
        for key in list_keys(result):
            types_by_key[key].append(model_type)
    groups = sorted(types_by_key.items(), key=lambda group: (group[0][0], -len(group[1]), group[0]))
    return _format_table([*header, "Count", "Types"], [(*key, len(types), ", ".join(types)) for key, types in groups])


def _format_code(message: str) -> str:
    """Return a library's `message` as literal text in a table cell."""
    return "`" + " ".join(message.split()).replace("`", "'").replace("|", "\\|") + "`"


def _format_table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
