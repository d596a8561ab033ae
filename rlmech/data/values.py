"""The values in a row of data: their types, their limits, and the decoding of nested values."""

import ast
import json
import re
import sys
from typing import Any

from rlmech.errors import UserError

MAX_LINE_LENGTH = 64_000_000  # characters
MAX_NESTING_DEPTH = 32
FORMULA = re.compile(r"'*\s*(?![+-]?[\d.,]*$)[=+\-@]")  # text that a spreadsheet evaluates, except a signed number
_STRING_LITERAL = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_NUMPY_STRING_ARRAY = re.compile(rf"\[(?:{_STRING_LITERAL})(?:\s++(?:{_STRING_LITERAL}))++\]")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

LocatedRow = tuple[str, dict[str, Any]]  # ("sums.csv, line 3", the row)


class RowError(UserError):
    """A row holds an invalid value. Commands that score rows output the row with this error's `reason`."""

    def __init__(self, location: str, reason: str) -> None:
        super().__init__(f"{location}: {reason}.")
        self.reason = reason


class TypedNumber(float):
    """A float that keeps its source `text`, because `1.50` and `1.5` have different precision as answers."""

    def __init__(self, text: str) -> None:
        self.text = text


_DECODER = json.JSONDecoder(parse_float=TypedNumber)


def normalize_column_name(name: str) -> str:
    """Return the key by which `name` is matched, ignoring letter case and surrounding whitespace."""
    return name.strip().casefold()


def decode_json(text: str, location: str) -> Any:
    """Decode `text`. Raises `JSONDecodeError` for invalid syntax, and `RowError` beyond the decoder's limits."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise _create_nesting_error(location, "a value") from None
    except ValueError:
        max_digits = sys.get_int_max_str_digits()
        if "\n" in text and (match := re.search(rf'(?<![\d".])\d{{{max_digits + 1}}}', text)):
            location += f", line {text.count('\n', 0, match.start()) + 1}"
        raise RowError(location, f"an integer has more than {max_digits:,} digits. Put it in quotes") from None


def decode_cell(text: str, location: str) -> Any:
    """Decode a list or an object in a table cell: JSON, or the Python literal that pandas writes.

    Raises `JSONDecodeError` if `text` is neither.

    >>> decode_cell('["a"]', "line 2"), decode_cell("{'ground_truth': '12'}", "line 2")
    (['a'], {'ground_truth': '12'})
    """
    try:
        value = decode_json(text, location)
    except json.JSONDecodeError:
        if (value := _decode_python_literal(text)) is None:
            raise
    _validate_depth(value, location, "a cell")
    return value


def _decode_python_literal(text: str) -> list[Any] | dict[Any, Any] | None:
    literal = text.strip().replace("}\n {", "}, {")  # NumPy prints an array without commas
    if _NUMPY_STRING_ARRAY.fullmatch(literal):
        literal = f"[{', '.join(re.findall(_STRING_LITERAL, literal))}]"
    try:
        value = ast.literal_eval(literal)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:  # the last is the parser's depth limit
        return None
    # Python would join adjacent strings, as in {'key': ['a' 'b']}, so only an exact round trip is accepted.
    return value if isinstance(value, list | dict) and repr(value) == literal else None


def validate_nesting(row: dict[str, Any], location: str) -> None:
    """Reject a `row` in which a value has more than `MAX_NESTING_DEPTH` levels of lists and objects."""
    for column, value in row.items():
        if isinstance(value, list | dict):
            _validate_depth(value, location, repr(column[:40]))


def _validate_depth(value: Any, location: str, subject: str) -> None:
    containers = [value] if isinstance(value, list | dict) else []
    depth = 0
    while containers:
        depth += 1
        if depth > MAX_NESTING_DEPTH:
            raise _create_nesting_error(location, subject)
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, list | dict)
        ]


def _create_nesting_error(location: str, subject: str) -> RowError:
    return RowError(location, f"{subject} is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten or remove it")


def replace_lone_surrogates(value: Any) -> Any:
    r"""Replace each lone surrogate in `value` by U+FFFD. JSON allows them; tokenizers and Arrow do not.

    >>> ascii(replace_lone_surrogates([{"content": "a\ud83d"}]))
    "[{'content': 'a\\ufffd'}]"
    """
    if isinstance(value, str):
        return value if value.isascii() else _LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    if isinstance(value, list):
        return [replace_lone_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {replace_lone_surrogates(key): replace_lone_surrogates(item) for key, item in value.items()}
    return value
