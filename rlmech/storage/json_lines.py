"""The JSON Lines decoder, for stored artifacts and users' data files."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class JsonLinesError(ValueError):
    """Line `line_number` is not a JSON object. `syntax_error` is set if it is not valid JSON either."""

    def __init__(self, line_number: int, syntax_error: json.JSONDecodeError | None = None) -> None:
        super().__init__(f"line {line_number} is not a JSON object")
        self.line_number = line_number
        self.syntax_error = syntax_error


def decode_json_lines[Line: (str, bytes)](
    lines: Iterable[Line], decode_line: Callable[[Line, int], Any] = lambda line, _: json.loads(line)
) -> Iterator[tuple[int, dict[str, Any]]]:
    r"""Yield the line number and the object of each non-blank line. Raise `JsonLinesError` for any other content.

    Args:
        lines: The lines of a file.
        decode_line: Decodes one line, given its content and its number.

    >>> list(decode_json_lines(['{"a": 1}\n', "\n", '{"a": 2}']))
    [(1, {'a': 1}), (3, {'a': 2})]
    """
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = decode_line(line.rstrip(), line_number)
        except json.JSONDecodeError as error:
            raise JsonLinesError(line_number, error) from None
        except UnicodeDecodeError:
            raise JsonLinesError(line_number) from None
        if not isinstance(row, dict):
            raise JsonLinesError(line_number)
        yield line_number, row
