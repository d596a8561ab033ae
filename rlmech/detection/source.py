"""A command's input rows, and the validation of its input and output that precedes loading a model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlmech.data.columns import Record
from rlmech.data.files import normalize_column_name
from rlmech.data.responses import get_response_prompt, read_responses
from rlmech.data.writers import get_row_format
from rlmech.errors import UserError
from rlmech.storage.atomic import remove_temporary_files
from rlmech.storage.files import read_json
from rlmech.storage.locks import lock_output_file
from rlmech.storage.paths import validate_output_file
from rlmech.text.prompts import convert_to_messages
from rlmech.utils.hashing import hash_json

SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class ResponseSource:
    """A file, directory or Hub dataset of responses. Each iteration streams it from the start."""

    path: str | Path
    columns: Mapping[str, str] | None = None
    extra_columns: Sequence[str | None] = ()  # additional required columns; None is ignored
    config: str | None = None
    split: str | None = None
    limit: int | None = None

    def __iter__(self) -> Iterator[Record]:
        extra_columns = [normalize_column_name(name) for name in self.extra_columns if name]
        return read_responses(
            self.path, self.columns, extra_columns, config=self.config, split=self.split, limit=self.limit
        )

    def validate_and_count_rows(self, added_columns: Collection[str], prefix: str) -> int:
        """Return the number of rows. Reject a malformed row, or one that has any of `added_columns` with `prefix`."""
        null_columns = dict.fromkeys(added_columns)
        previous_columns = None
        row_count = 0
        for record in self:
            if record.values.keys() != previous_columns:
                record.append_columns(null_columns, prefix)  # raises if it would overwrite a column
            previous_columns = record.values.keys()
            row_count += 1
        return row_count

    @contextmanager
    def reserve_output(self, output_path: Path) -> Iterator[None]:
        """Validate and lock `output_path`, and remove the temporary files of an interrupted command."""
        validate_output_file(output_path, Path(self.path))
        get_row_format(output_path)
        with lock_output_file(output_path):
            remove_temporary_files(get_cache_directory(output_path))
            yield


def get_cache_directory(output_path: Path) -> Path:
    """Return the default cache directory of the command that writes `output_path`."""
    return output_path.with_name(f"{output_path.name}.cache")


def validate_summary_owner(directory: Path, expected_key: str) -> None:
    """Reject a `directory` whose summary lacks `expected_key`, and so was written by another command or program."""
    path = directory / SUMMARY_FILE
    if path.exists() and expected_key not in read_json(path):
        raise UserError(f"{directory} contains the results of another command. Choose another output directory.")


def get_column_text(record: Record, column: str | None) -> str:
    """Return the value of `column`, one of the source's `extra_columns`, as text. A missing value is ""."""
    value = record.get_value(normalize_column_name(column)) if column else None
    return "" if value is None else str(value).strip()


def hash_prompt(record: Record) -> int:
    """Return a 60-bit hash of the record's prompt."""
    return _hash_to_integer(convert_to_messages(get_response_prompt(record)))


def hash_row(record: Record) -> int:
    """Return a 60-bit hash of the record's prompt and response."""
    return _hash_to_integer([hash_prompt(record), record.get_response()])


def _hash_to_integer(value: object) -> int:
    return int(hash_json(value, length=15, sort_keys=False), 16)
