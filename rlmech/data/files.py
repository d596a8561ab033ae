"""Reads a user's file as rows with their locations, without inferring the types of values."""

from collections.abc import Collection, Iterator
from pathlib import Path

from rlmech.data.readers.delimited import read_delimited
from rlmech.data.readers.json_rows import read_json_document, read_json_lines_rows
from rlmech.data.readers.parquet import read_parquet
from rlmech.data.readers.workbook import read_workbook, split_sheet_name
from rlmech.data.values import LocatedRow, normalize_column_name, validate_nesting
from rlmech.errors import UserError

__all__ = ["FORMATS", "get_format", "normalize_column_name", "read_file"]

_READERS = {
    ".jsonl": read_json_lines_rows,
    ".ndjson": read_json_lines_rows,
    ".json": read_json_document,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
FORMATS = tuple(_READERS)


def get_format(path: Path) -> str:
    """Return the suffix that selects the reader of `path`.

    >>> get_format(Path("Sums.CSV")), get_format(Path("sums.xlsx#Test set"))
    ('.csv', '.xlsx')
    """
    return split_sheet_name(path)[0].suffix.lower()


def read_file(path: Path, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    """Stream the rows of `path`. `expected_keys` are the column names that identify its header, sheet or layout."""
    file_path, _ = split_sheet_name(path)
    if not file_path.exists():
        raise UserError(f"The file {file_path} does not exist.")
    if (reader := _READERS.get(get_format(path))) is None:
        raise UserError(f"Cannot infer the format of {path}. Save it as one of: {', '.join(FORMATS)}.")
    try:
        for location, row in reader(path, expected_keys):
            validate_nesting(row, location)
            yield location, row
    except UnicodeDecodeError as error:
        context_bytes = error.object[max(error.start - 30, 0) : error.end + 10]
        raise UserError(
            f"{path} is not UTF-8 text (near {context_bytes!r}). Save it as UTF-8; in Excel, 'CSV UTF-8'."
        ) from None
