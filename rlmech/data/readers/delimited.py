"""Reads CSV and TSV files."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, tee
from pathlib import Path

from rlmech.data.readers.header import MAX_HEADER_ROW, build_row, parse_header, score_header
from rlmech.data.readers.lines import read_lines
from rlmech.data.values import FORMULA, MAX_LINE_LENGTH, LocatedRow, normalize_column_name
from rlmech.errors import UserError

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the first applies to a header with a single column


def read_delimited(path: Path, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    """Stream the rows below the header, which is the line that names the most `expected_keys`."""
    csv.field_size_limit(MAX_LINE_LENGTH)  # a long response exceeds the default
    lines = read_lines(path)
    first_lines = list(islice(lines, MAX_HEADER_ROW))
    if not first_lines:
        return
    header_index, delimiter = _find_header(first_lines, DELIMITERS[path.suffix.lower()], expected_keys)
    header_line = first_lines[header_index]
    parsed_lines, raw_lines = tee(chain(first_lines[header_index:], lines))
    reader = csv.reader(parsed_lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header_line, strict=True)
    may_be_unquoted = delimiter == "\t" and not header_line.startswith('"')
    location = f"{path}, line {header_index + 1}"
    header = None
    names: list[str] = []
    line_count = 0
    try:
        for cells in reader:
            row_lines = list(islice(raw_lines, reader.line_num - line_count))
            if header is None:
                header = cells
                names = [_unescape_formula(name) for name in parse_header(cells, location)]
            elif cells != header and any(cell.strip() for cell in cells):
                if may_be_unquoted:
                    _reject_stray_quote(location, row_lines, len(names))
                _validate_cell_count(location, len(cells), len(names), delimiter)
                row = build_row(names, [_unescape_formula(cell) for cell in cells])
                if delimiter == ";":  # spreadsheets use it in locales whose decimal separator is a comma
                    _reject_decimal_commas(location, row, expected_keys)
                yield location, row
            line_count = reader.line_num
            location = f"{path}, line {header_index + line_count + 1}"  # a row can span lines; this is its first
    except csv.Error as error:
        raise UserError(
            f"{location}: a quoted cell is not closed properly ({error}). If the double quote is part of the text, "
            'put double quotes around the cell and write that one as "".'
        ) from None


def _find_header(lines: list[str], delimiters: str, expected_keys: Collection[str]) -> tuple[int, str]:
    """Return the index and the delimiter of the first of `lines` with the best header score."""

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, bool]:
        index, delimiter = candidate
        return score_header(next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True)), expected_keys)

    return max(((index, delimiter) for index in range(len(lines)) for delimiter in delimiters), key=score_candidate)


def _reject_stray_quote(location: str, row_lines: list[str], column_count: int) -> None:
    """Reject a multi-line row whose every line is a complete row too. Many programs write TSV without quoting."""
    if len(row_lines) < 2 or column_count < 2:
        return
    if all(line.count("\t") == column_count - 1 and not line.startswith("\t") for line in row_lines if line.strip()):
        raise UserError(
            f'{location}: a cell starts with a double quote (") that joins {len(row_lines)} lines, each of which is '
            "a complete row. If the quote is part of the text, put double quotes around the cell and write that one "
            'as "". If the lines are one row, put double quotes around the first name in the header.'
        )


def _validate_cell_count(location: str, cell_count: int, column_count: int, delimiter: str) -> None:
    if cell_count != column_count:
        raise UserError(
            f"{location}: the header has {column_count} cells and this row has {cell_count}. Give every column a "
            f"cell, and put double quotes around a cell that holds {delimiter!r} or a line break."
        )


def _reject_decimal_commas(location: str, row: dict[str, str], expected_keys: Collection[str]) -> None:
    for name, cell in row.items():
        if normalize_column_name(name) in expected_keys and re.fullmatch(r"\s*-?\d+,\d+\s*", cell):
            raise UserError(
                f"{location}: the comma in {cell!r} may mark decimals, thousands or a list. Write 2.5, 1200 or 2, 5."
            )


def _unescape_formula(cell: str) -> str:
    """Remove the leading apostrophe that escapes a spreadsheet formula."""
    return cell.removeprefix("'") if cell.startswith("'") and FORMULA.match(cell) else cell
