"""Tables of benchmark results and of comparisons."""

from collections.abc import Iterator, Mapping
from typing import Any

from rlmech.cli.output import print_table


def print_evaluation_summary(summary: Mapping[str, Any]) -> None:
    """Print the result of `evaluate`, as a table for each benchmark."""
    for name, result in summary.items():
        scores = {"pass@1": result}
        if result["samples"] > 1:
            scores |= {f"pass@{k}": score for k, score in result["pass_at_k"].items()}
            scores["majority vote"] = result["majority_vote"]
        scores |= {f"subject {subject}": score for subject, score in result["by_subject"].items()}
        scores |= {f"level {level.removeprefix('Level ')}": score for level, score in result["by_level"].items()}
        rows = [[label, _format_accuracy(score), str(score["problems"])] for label, score in scores.items()]
        print_table([name, "accuracy % (95% interval)", "problems"], rows)
        rates = [f"{result[key]:.1%} {key.replace('_', ' ')}" for key in ("truncated", "unanswered", "timed_out")]
        print(f"Samples a problem: {result['samples']}; {', '.join(rates)}.")
        for note in _format_notes(result):
            print(note)
        print()
        if result.get("curve"):
            print_table(["step", "accuracy %", "gain on the base model"], map(_format_curve_row, result["curve"]))


def print_comparison(results: Mapping[str, Any]) -> None:
    """Print the result of `compare`, as a table and a verdict for each benchmark."""
    for name, result in results.items():
        rows = [[f"{side.upper()}: {result[side]['model']}", _format_accuracy(result[side])] for side in "ab"]
        rows.append(["B - A, paired", _format_difference(result)])
        print_table([name, "accuracy % (95% interval)"], rows)
        print(
            f"Verdict: {result['verdict']}. Of {result['problems']} problems, B did better on {result['better_on']} "
            f"and worse on {result['worse_on']}."
        )
        for side in "ab":
            for note in _format_notes(result[side]):
                print(f"{side.upper()}: {note}")
        if result["same_weights"]:
            print("Both evaluations are of the same weights.")
        for setting, (value_a, value_b) in result["settings_that_differ"].items():
            print(f"Settings differ: {setting} is {value_a!r} in A and {value_b!r} in B.")
        print()


def _format_notes(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning sentence for each nonzero count of excluded or failed items in `result`."""
    if result.get("refused"):
        yield f"The server filtered or refused {result['refused']:.1%} of the samples, which count as wrong."
    if result.get("grade_errors"):
        yield f"The grader failed on {result['grade_errors']:.1%} of the samples: see `grade_error` in samples.jsonl."
    if result.get("repeated"):
        yield f"Repeated problems count once: {result['repeated']} rows were dropped."
    if result.get("training_overlap"):
        yield f"{result['training_overlap']} of the {result['problems']} problems are in the run's training data."


def _format_curve_row(point: Mapping[str, Any]) -> list[str]:
    difference = _format_difference(point["versus_base"]) if point["step"] else ""
    return [str(point["step"]), _format_accuracy(point), difference]


def _format_accuracy(score: Mapping[str, Any]) -> str:
    low, high = score["interval"]
    return f"{100 * score['accuracy']:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def _format_difference(comparison: Mapping[str, Any]) -> str:
    low, high = comparison["interval"]
    return f"{100 * comparison['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
