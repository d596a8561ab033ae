"""Reads the lines of a text file, with a length limit."""

from collections.abc import Iterator
from pathlib import Path

from rlmech.data.values import MAX_LINE_LENGTH
from rlmech.errors import UserError


def read_lines(path: Path) -> Iterator[str]:
    """Stream the lines of a UTF-8 file with their original endings. Reject one longer than `MAX_LINE_LENGTH`."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(f"{path}, line {line_number} has more than {MAX_LINE_LENGTH:,} characters. Shorten it.")
            yield line
