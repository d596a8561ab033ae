"""Writes rows. A file is replaced atomically, so a failure leaves the previous one intact."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from rlmech.data.values import FORMULA, TypedNumber, replace_lone_surrogates
from rlmech.errors import UserError
from rlmech.storage.atomic import UTF8, write_atomically

OUTPUT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def format_yaml(settings: Mapping[str, Any]) -> str:
    """Serialize `settings` as YAML, in insertion order."""
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True, width=120)


def format_json_line(row: Mapping[str, Any]) -> str:
    """Serialize `row` as one line of JSON. Numbers keep the spelling with which they were read."""
    return (
        "{"
        + ", ".join(f"{_format_json_value(column)}: {_format_json_value(value)}" for column, value in row.items())
        + "}"
    )


def get_row_format(path: Path) -> str:
    """Return the suffix of `path`, or raise `UserError` if it is not one of `OUTPUT_FORMATS`."""
    if (suffix := path.suffix.lower()) not in OUTPUT_FORMATS:
        suffixes = ", ".join(OUTPUT_FORMATS)
        raise UserError(f"Cannot infer the output format of {path}. Use one of these suffixes: {suffixes}.")
    return suffix


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write `rows` in the format of the suffix of `path`. JSON Lines is streamed; other formats buffer every row."""
    suffix = get_row_format(path)
    with write_atomically(path) as temporary_path:
        if suffix == ".parquet":
            _write_parquet(temporary_path, _transpose_rows(rows))
        elif suffix in (".csv", ".tsv"):
            _write_table(temporary_path, _transpose_rows(rows), "," if suffix == ".csv" else "\t")
        elif suffix == ".json":
            temporary_path.write_text("[\n" + ",\n".join(map(format_json_line, rows)) + "\n]\n", **UTF8)
        else:
            with temporary_path.open("w", **UTF8) as file:
                file.writelines(format_json_line(row) + "\n" for row in rows)


def _format_json_value(value: Any) -> str:
    return value.text if isinstance(value, TypedNumber) else json.dumps(value, ensure_ascii=False, default=str)


def _transpose_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _format_cell(value: Any) -> str:
    """Format `value` as a table cell. Text that a spreadsheet would evaluate is escaped with an apostrophe.

    >>> [_format_cell(value) for value in ("=1+1", "-5", None, True)]
    ["'=1+1", '-5', '', 'true']
    """
    if isinstance(value, str):
        return f"'{value}" if FORMULA.match(value) else value
    return "" if value is None else _format_json_value(value)


def _write_table(path: Path, columns: dict[str, list[Any]], delimiter: str) -> None:
    # Excel decodes a table as UTF-8 only if it starts with a byte-order mark.
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        header = [_format_cell(name) for name in columns]
        rows = [[_format_cell(value) for value in row] for row in zip(*columns.values(), strict=True)]
        # A quoted header tells the reader that a multi-line TSV cell with tabs is not the effect of a stray quote.
        should_quote_header = (
            delimiter == "\t"
            and any("\n" in cell or "\r" in cell for row in rows for cell in row)
            and any("\t" in cell for row in rows for cell in row)
        )
        header_quoting: Any = csv.QUOTE_ALL if should_quote_header else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter=delimiter, quoting=header_quoting).writerow(header)
        csv.writer(file, delimiter=delimiter).writerows(rows)


def _write_parquet(path: Path, columns: dict[str, list[Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def create_array(values: list[Any]) -> pa.Array:
        try:
            array = pa.array(values)
            pq.write_table(pa.table({"column": array[:0]}), pa.BufferOutputStream())  # it rejects an empty struct
            return array
        except pa.ArrowException, OverflowError:  # a column that has no Parquet type becomes text
            return pa.array(
                [value if value is None or isinstance(value, str) else _format_json_value(value) for value in values]
            )

    arrays = {name: create_array(values) for name, values in replace_lone_surrogates(columns).items()}
    pq.write_table(pa.table(arrays), path)
