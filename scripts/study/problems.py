"""Selecting a study's problems, and writing them to files named by a content hash."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlmech.data.sources import load_problems
from rlmech.data.writers import format_json_line
from rlmech.errors import UserError, suggest_closest_name
from rlmech.storage.atomic import write_text
from rlmech.text.prompts import get_prompt_key
from rlmech.utils.hashing import hash_json
from rlmech.utils.logging import get_logger
from scripts.study.config import ProblemSetConfig

logger = get_logger(__name__)

Rows = list[dict[str, Any]]


def select_rows(name: str, config: ProblemSetConfig, excluded_keys: Collection[str] = ()) -> Rows:
    """Load the rows of the problem set `name`, except those whose `get_prompt_key` is in `excluded_keys`."""
    end = config.limit and config.skip + config.limit
    filter_columns = [column for column in (*config.where, config.distinct) if column]
    dataset_options = config.model_dump(include={"source", "config", "split", "columns"})
    rows = load_problems(**dataset_options, limit=None if filter_columns else end)
    for column in filter_columns:
        if column not in rows[0]:
            raise UserError(
                f"{name}: {config.source} has no column {column!r}. {suggest_closest_name(column, rows[0])}"
            )
    rows = [
        row
        for row in rows
        if all(str(row[key]) in map(str, allowed_values) for key, allowed_values in config.where.items())
    ]
    if config.distinct:
        rows = list({str(row[config.distinct]): row for row in rows}.values())
    rows = rows[config.skip : end]
    remaining_rows = [row for row in rows if get_prompt_key(row) not in excluded_keys]
    if len(remaining_rows) < len(rows):
        logger.info(
            f"{name}: excluded {len(rows) - len(remaining_rows)} problems that are in the training or validation set."
        )
    if len(remaining_rows) < 2:
        raise UserError(
            f"{name} has only {len(remaining_rows)} problems after filtering. Check its `source`, `split`, `where` "
            "and `skip`."
        )
    return remaining_rows


def write_hashed_rows(directory: Path, name: str, rows: Rows) -> Path:
    """Write `rows` to a JSON Lines file in `directory`, named by `name` and a content hash, and return its path."""
    return write_hashed_file(directory / f"{name}.jsonl", "".join(format_json_line(row) + "\n" for row in rows))


def write_hashed_file(path: Path, text: str) -> Path:
    """Write `text` to `path` with a content hash added to its stem, and return the new path.

    The path alone then shows whether a completed command used the same content.
    """
    path = path.with_stem(f"{path.stem}-{hash_json(text)[:8]}")
    if not path.exists():
        write_text(path, text)
    return path
