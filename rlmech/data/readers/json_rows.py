"""Reads users' JSON Lines files, and JSON documents in the layouts that pandas and `datasets` write."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlmech.data.conversations import is_conversation
from rlmech.data.readers.header import count_expected_columns, parse_header
from rlmech.data.readers.lines import read_lines
from rlmech.data.values import LocatedRow, decode_json, normalize_column_name
from rlmech.errors import UserError
from rlmech.storage.json_lines import JsonLinesError, decode_json_lines

_NOT_AN_OBJECT_MESSAGE = 'a row must be an object, such as {"prompt": "1 + 1?", "answer": "2"}.'


def read_json_lines_rows(path: Path, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    """Stream a JSON Lines file. One that holds a single document of several rows is read as that document."""
    if _starts_with_list(path):
        yield from read_json_document(path, expected_keys)
        return
    rows = _stream_rows(path)
    first_rows = list(islice(rows, 1))
    if first_rows and expected_keys and not _is_single_row(first_rows[0][1], expected_keys):
        first_rows += islice(rows, 1)
        if len(first_rows) == 1:
            yield from _read_document(path, first_rows[0][1], expected_keys)
            return
    yield from chain(first_rows, rows)


def read_json_document(path: Path, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    """Read the rows of a JSON document, or of JSON Lines, which `datasets` saves as `.json`."""
    try:
        document = decode_json(path.read_text("utf-8-sig").rstrip() or "[]", str(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and (error.doc.lstrip().startswith("{") or path.suffix.lower() != ".json"):
            return _stream_rows(path)
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}, column {error.colno}).") from None
    return _read_document(path, document, expected_keys)


def _starts_with_list(path: Path) -> bool:
    """Return whether `path` starts with a list of objects, as ReTruthQA's `.jsonl` files do."""
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", file.read(4096)) is not None


def _stream_rows(path: Path) -> Iterator[LocatedRow]:
    def decode_line(line: str, line_number: int) -> Any:
        return decode_json(line, f"{path}, line {line_number}")

    try:
        for line_number, row in decode_json_lines(read_lines(path), decode_line):
            yield f"{path}, line {line_number}", row
    except JsonLinesError as error:
        location = f"{path}, line {error.line_number}"
        if error.syntax_error is None:
            raise UserError(f"{location}: {_NOT_AN_OBJECT_MESSAGE}") from None
        raise UserError(
            f"{location}: not valid JSON ({error.syntax_error.msg}, column {error.syntax_error.colno}). "
            "JSON Lines has one complete object on each line."
        ) from None


def _read_document(path: Path, document: Any, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    for row_number, row in enumerate(_extract_rows(path, document, expected_keys), 1):
        location = f"{path}, row {row_number}"
        if not isinstance(row, dict):
            raise UserError(f"{location}: {_NOT_AN_OBJECT_MESSAGE}")
        yield location, row


def _extract_rows(path: Path, document: Any, expected_keys: Collection[str]) -> Iterable[Any]:
    """Convert a document to rows. The comments name the `orient` of `DataFrame.to_json` that writes each layout."""
    if isinstance(document, list):
        if not _is_collection_of_type(document, list):
            return document  # records
        has_header = count_expected_columns(document[0], expected_keys) > 0
        header = document[0] if has_header else range(len(document[0]))
        return _build_rows_from_cells(path, header, document[has_header:])  # values
    if not isinstance(document, dict) or _is_single_row(document, expected_keys):
        return [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # split
        return _add_index(_build_rows_from_cells(path, document["columns"], document["data"]), document.get("index"))
    if _is_collection_of_type(document.values(), dict):
        first_value = next(iter(document.values()))
        is_keyed_by_row = count_expected_columns(first_value, expected_keys) > 0 or all(map(str.isdecimal, document))
        if is_keyed_by_row and not count_expected_columns(document, expected_keys):  # index
            return _add_index(list(document.values()), list(document))
        index = list(dict.fromkeys(key for cells in document.values() for key in cells))  # columns
        if all(len(cells) == len(index) for cells in document.values()):
            return _add_index([{column: cells[key] for column, cells in document.items()} for key in index], index)
    if count_expected_columns(document, expected_keys):
        if (
            _is_collection_of_type(document.values(), list) and len(set(map(len, document.values()))) == 1
        ):  # a list per column
            return _build_rows_from_cells(path, document, list(map(list, zip(*document.values(), strict=True))))
        return [document]
    lists = [value for value in document.values() if isinstance(value, list) and _is_collection_of_type(value, dict)]
    return lists[0] if len(lists) == 1 else [document]  # table, or another wrapper such as {"data": [...]}


def _is_single_row(document: dict[str, Any], expected_keys: Collection[str]) -> bool:
    """Return whether an expected key holds one row's value (a scalar or a conversation) and not a column of values."""
    values = [value for key, value in document.items() if normalize_column_name(key) in expected_keys]
    return any(not isinstance(value, list | dict) or is_conversation(value) for value in values)


def _is_collection_of_type(values: Collection[Any], value_type: type) -> bool:
    return bool(values) and all(isinstance(value, value_type) for value in values)


def _build_rows_from_cells(path: Path, header: Iterable[Any], rows: list[Any]) -> list[dict[str, Any]]:
    names = parse_header(map(str, header), str(path))
    for row_number, cells in enumerate(rows, 1):
        if not isinstance(cells, list) or len(cells) != len(names):
            raise UserError(f"{path}, row {row_number}: a row must be a list of {len(names)} values, one per column.")
    return [dict(zip(names, cells, strict=True)) for cells in rows]


def _add_index(rows: list[dict[str, Any]], index: Any) -> list[dict[str, Any]]:
    """Keep a data frame's `index` as a column of that name, unless it only counts the rows from 0."""
    if not isinstance(index, list) or len(index) != len(rows):
        return rows
    if all(str(key) == str(position) for position, key in enumerate(index)):
        return rows
    return [{"level_0" if "index" in row else "index": key} | row for key, row in zip(index, rows, strict=True)]
