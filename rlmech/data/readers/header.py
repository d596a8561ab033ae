"""Detects and parses the header of a delimited file or a sheet."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rlmech.data.values import normalize_column_name
from rlmech.errors import UserError

MAX_HEADER_ROW = 30


def count_expected_columns(cells: Iterable[Any], expected_keys: Collection[str]) -> int:
    """Count the `expected_keys` that `cells` name."""
    return len({normalize_column_name(cell) for cell in cells if isinstance(cell, str)}.intersection(expected_keys))


def score_header(cells: Sequence[Any], expected_keys: Collection[str]) -> tuple[int, bool]:
    """Score `cells` as a header: by the count of `expected_keys`, then by whether there is more than one cell."""
    return count_expected_columns(cells, expected_keys), sum(bool(str(cell).strip()) for cell in cells) > 1


def parse_header(cells: Iterable[str], location: str) -> list[str]:
    """Return the column names, and reject a duplicate."""
    names = [cell.strip() for cell in cells]
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{location}: two columns are named {duplicates[0]!r}. Rename or remove one.")
    return names


def build_row(names: Sequence[str], cells: Sequence[Any]) -> dict[str, Any]:
    """Pair `cells` with `names`. A filled cell without a name, such as pandas' index, is named by its position."""
    return {
        name or f"column {column_number}": cell
        for column_number, (name, cell) in enumerate(zip(names, cells, strict=True), 1)
        if name or cell != ""
    }
