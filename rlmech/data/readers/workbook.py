"""Reads Excel workbooks."""

import re
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from rlmech.data.readers.header import MAX_HEADER_ROW, build_row, parse_header, score_header
from rlmech.data.values import LocatedRow, TypedNumber, normalize_column_name
from rlmech.errors import UserError, suggest_closest_name

MAX_UNCOMPRESSED_BYTES = 2**30
_FORMAT_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')  # the parts of a number format that are not placeholders


def split_sheet_name(path: Path) -> tuple[Path, str | None]:
    """Split `book.xlsx#Sheet` into the file and the sheet name. Any other `path` has no sheet name."""
    match = re.fullmatch(r"(.*?\.xlsx)#(.+)", path.name, re.IGNORECASE)
    return (path.with_name(match[1]), match[2]) if match and not path.exists() else (path, None)


def read_workbook(path: Path, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    """Stream the rows of the sheet that `path` names, or else of the visible sheet with the `expected_keys`."""
    file_path, sheet_name = split_sheet_name(path)
    try:
        with ZipFile(file_path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise UserError(f"{file_path} exceeds {MAX_UNCOMPRESSED_BYTES:,} bytes uncompressed. Save it as CSV.")
        # openpyxl reads either the formulas or their stored results, and a missing result looks like an empty cell.
        with (
            closing(_open_workbook(file_path, data_only=True)) as results,
            closing(_open_workbook(file_path, data_only=False)) as formulas,
        ):
            sheet = _select_sheet(file_path, results, sheet_name, expected_keys)
            yield from _read_sheet(f"{file_path}#{sheet.title}", sheet, formulas[sheet.title], expected_keys)
    except UserError:
        raise
    except (BadZipFile, zlib.error, LookupError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(f"{file_path} is not a readable .xlsx workbook ({error}). Save it again, or as CSV.") from None


def _open_workbook(path: Path, *, data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles, which are not written back
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only, keep_links=False)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some writers store a wrong size, which would truncate the rows
    return workbook


def _select_sheet(path: Path, workbook: Any, sheet_name: str | None, expected_keys: Collection[str]) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if sheet_name is not None:
        if sheet_name not in sheets:
            raise UserError(f"{path} has no sheet {sheet_name!r}. {suggest_closest_name(sheet_name, sheets)}")
        return sheets[sheet_name]
    scores = {
        name: _find_header(sheet, expected_keys)[1] for name, sheet in sheets.items() if sheet.sheet_state == "visible"
    }
    best_name = max(scores, key=scores.__getitem__)
    min_count = 2 if scores[best_name][0] > 1 else 1
    candidates = [name for name, (count, _) in scores.items() if count >= min_count]
    if len(candidates) > 1:
        raise UserError(
            f"{path} has data in several sheets: {', '.join(map(repr, candidates))}. "
            f"Name one, as in '{path}#{candidates[0]}'."
        )
    return sheets[best_name]


def _find_header(sheet: Any, expected_keys: Collection[str]) -> tuple[int, tuple[int, bool]]:
    """Return the row number and the score of the header of `sheet`."""
    rows = islice(sheet.iter_rows(values_only=True), MAX_HEADER_ROW)
    scores = [score_header([value for value in row if value is not None], expected_keys) for row in rows]
    return max(enumerate(scores, 1), key=lambda candidate: candidate[1], default=(1, (0, False)))


def _read_sheet(source: str, sheet: Any, formula_sheet: Any, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    header_row_number, _ = _find_header(sheet, expected_keys)
    rows = zip(sheet.iter_rows(header_row_number), formula_sheet.iter_rows(header_row_number), strict=True)
    names = None
    for row_number, (cells, formula_cells) in enumerate(rows, header_row_number):
        location = f"{source}, row {row_number}"
        values = [_convert_cell(cell) for cell in cells]
        if names is None:
            names = parse_header(map(str, values), location)
            continue
        for name, cell, formula_cell in zip(names, cells, formula_cells, strict=False):
            if normalize_column_name(name) in expected_keys:
                _validate_cell(source, cell, formula_cell)
        row = build_row(names + [""] * (len(values) - len(names)), values + [""] * (len(names) - len(values)))
        texts = [str(value).strip() for value in row.values()]
        if any(texts) and texts != list(row):  # neither blank nor a repeated header
            yield location, row


def _validate_cell(source: str, cell: Any, formula_cell: Any) -> None:
    """Reject a cell whose original value is lost, such as a formula without a cached result."""
    if cell.data_type == "e":
        reason = f"it holds the error {cell.value}. Correct or clear it"
    elif formula_cell.data_type == "f" and cell.value is None and cell.data_type == "n":
        reason = "its formula has no stored result. Open and save the workbook in a spreadsheet program"
    elif isinstance(cell.value, date) and not {"d", "y"} <= set(_get_placeholders(cell)):
        reason = (
            f"it holds the date {cell.value:%Y-%m-%d}, which may have been typed as a fraction such as 1/2. "
            "Format the column as text and type the value again"
        )
    else:
        return
    raise UserError(f"{source}, cell {formula_cell.coordinate}: {reason}.")


def _get_placeholders(cell: Any) -> str:
    return _FORMAT_LITERALS.sub("", cell.number_format or "").partition(";")[0].lower()


def _convert_cell(cell: Any) -> Any:
    """Return text, a number or a boolean. An empty cell is "", as in CSV, and a date is in ISO 8601."""
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case None:
            return ""
        case str():
            return unescape(value)
        case bool():
            return value
        case int() | float():
            return _convert_number(value, _get_placeholders(cell))
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case time():
            return _format_duration(datetime.combine(date.min, value) - datetime.min)
        case timedelta():
            return _format_duration(value)
    return str(value)


def _convert_number(value: float, placeholders: str) -> int | TypedNumber | str:
    """Apply the number formats that change an answer's value or notation. Display rounding is not applied.

    >>> [_convert_number(*cell) for cell in [(0.1 + 0.2, "0.0"), (0.07, "0%"), (1 / 3, "# ?/?"), (25, "000")]]
    [0.3, '7%', '1/3', '025']
    """
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # a spreadsheet's precision
    if "%" in placeholders:
        return f"{(number * 100).normalize():f}%"
    if number == int(number):
        return f"{int(number):0{len(placeholders)}d}" if re.fullmatch("00+", placeholders) else int(number)
    if "/" in placeholders:
        fraction = Fraction(value).limit_denominator(10_000)
        if abs(fraction - value) < 1e-12:
            return str(fraction)
    return TypedNumber(f"{number:f}")


def _format_duration(duration: timedelta) -> str:
    """Format a time as it is typed, since a spreadsheet also stores a ratio such as 3:45 as a time.

    >>> _format_duration(timedelta(hours=3, minutes=45)), _format_duration(timedelta(hours=25, seconds=5))
    ('3:45', '25:00:05')
    """
    minutes, seconds = divmod(round(duration.total_seconds()), 60)
    return f"{minutes // 60}:{minutes % 60:02d}" + (f":{seconds:02d}" if seconds else "")
