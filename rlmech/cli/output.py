"""Formatting of results on standard output."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from rlmech.utils.logging import escape_control_characters


def format_estimate(
    estimate: Mapping[str, Any], key: str = "value", format_spec: str = ".2f", undefined_text: str = "–"
) -> str:
    """Format `estimate[key]` with `estimate["interval"]`, or return `undefined_text` if the value is None.

    >>> format_estimate({"auc": 0.75, "interval": [0.6, 0.9]}, "auc", ".0%")
    '75% (60% to 90%)'
    """
    if estimate[key] is None:
        return undefined_text
    if estimate["interval"] is None:
        return f"{estimate[key]:{format_spec}}"
    low, high = estimate["interval"]
    return f"{estimate[key]:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def print_counts(counts: Mapping[str, int]) -> None:
    """Print each count before its name, on one line."""
    print(", ".join(f"{count} {name}" for name, count in counts.items()))


def print_json(results: Mapping[str, Any]) -> None:
    """Print `results` as indented JSON."""
    print(json.dumps(results, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` as plain text, with all columns but the first aligned to the right."""
    columns = [Column(header[0], overflow="fold"), *(Column(title, justify="right") for title in header[1:])]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
