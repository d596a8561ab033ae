"""Loads a run's data sources, splits them into training and held-out rows, and mixes them by weight."""

from itertools import compress, cycle, islice
from random import Random
from typing import Any, NamedTuple

from rlmech.config.run import DataConfig
from rlmech.data.sources import WORD_PROBLEMS, load_problems
from rlmech.errors import UserError
from rlmech.grading import Grader
from rlmech.grading.gold import parse_gold
from rlmech.text.prompts import get_prompt_key
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

Rows = list[dict[str, Any]]

SOURCE_COLUMN = "source"
MAX_EPOCH_FACTOR = 10  # the limit of a mixture's length, as a multiple of its sources' total row count


class DatasetSplits(NamedTuple):
    train: Rows
    holdout: Rows


def load_rows(data: DataConfig, needs_answers: bool) -> Rows:
    """Load the rows that the config section `data` selects. With `needs_answers`, require an answer column."""
    rows: Rows = []
    for name, entry in data.list_sources().items():
        options = entry.model_dump(include={"config", "split", "limit", "columns"})
        source_rows = load_problems(entry.source, require_answer=needs_answers, **options)
        if name is None:
            return source_rows
        for row in source_rows:
            if SOURCE_COLUMN in row:
                row[f"original_{SOURCE_COLUMN}"] = row[SOURCE_COLUMN]
            rows.append(row | {SOURCE_COLUMN: name})
    return _fill_missing_columns(rows)


def split_rows(
    rows: Rows, data: DataConfig, needs_answers: bool, *, keep_placeholders: bool = False, is_quiet: bool = False
) -> DatasetSplits:
    """Split `rows` into training and held-out rows. The split does not depend on the run's seed.

    Args:
        rows: The result of `load_rows`.
        data: The config's `data` section.
        needs_answers: Whether to drop the rows that have no usable answer.
        keep_placeholders: Whether an answer such as `proof` counts as usable, as it did in format 1.
        is_quiet: Whether to omit the notice of how many rows were dropped.
    """
    if needs_answers:
        answers = [row["answer"] for row in rows]
        if keep_placeholders:
            is_usable = [parse_gold(answer) is not None for answer in answers]
        else:
            is_usable = Grader().validate_golds(answers)
        dropped_count = is_usable.count(False)
        if dropped_count and not is_quiet:
            logger.warning(
                f"Left out {dropped_count} of {len(rows)} rows, whose answer is blank, unreadable or a placeholder "
                "such as `proof`."
            )
        rows = list(compress(rows, is_usable))
    holdout: dict[str, dict[str, Any]] = {}  # by prompt key
    for name, entry in data.list_sources().items():
        if not entry.holdout:
            continue
        candidates = _select_source_rows(rows, name)
        if entry.source == WORD_PROBLEMS:
            candidates = load_problems(WORD_PROBLEMS, split="test")
            candidates = candidates if name is None else [row | {SOURCE_COLUMN: name} for row in candidates]
        rows_by_key = {get_prompt_key(row): row for row in candidates}
        keys = [key for key in rows_by_key if key not in holdout]
        if entry.holdout > len(keys):
            setting = "data.holdout" if name is None else f"data.sources.{name}.holdout"
            raise UserError(f"`{setting}` is {entry.holdout}, but there are only {len(keys)} problems. Lower it.")
        holdout |= {key: rows_by_key[key] for key in Random(0).sample(keys, entry.holdout)}
    train_rows = [row for row in rows if get_prompt_key(row) not in holdout] if holdout else rows
    holdout_rows = list(holdout.values())
    if data.sources:  # the built-in test rows lack the other sources' columns
        holdout_rows = [dict.fromkeys(rows[0] if rows else ()) | row for row in holdout_rows]
    return DatasetSplits(train_rows, holdout_rows)


def mix_sources(rows: Rows, data: DataConfig) -> Rows:
    """Return one epoch of the training `rows`, in which the sources' row counts are proportional to their weights.

    The epoch is the shortest that has every row, up to `MAX_EPOCH_FACTOR`. It does not depend on the run's seed.
    """
    if not data.sources:
        return rows
    sources = data.list_sources()
    rows_by_source = {name: _select_source_rows(rows, name) for name in sources}
    total_weight = sum(entry.weight for entry in sources.values())
    fractions = {name: entry.weight / total_weight for name, entry in sources.items()}
    complete_length = max(len(rows_by_source[name]) / fraction for name, fraction in fractions.items())
    epoch_length = min(complete_length, MAX_EPOCH_FACTOR * len(rows))
    mixture: Rows = []
    for name, source_rows in rows_by_source.items():
        if not source_rows:
            raise UserError(f"`data.sources.{name}` leaves no row to train on. Add rows, or lower its `holdout`.")
        row_count = max(1, round(epoch_length * fractions[name]))
        if row_count < len(source_rows):
            logger.warning(
                f"The weight of `data.sources.{name}` is so low that only {row_count} of its {len(source_rows)} rows "
                "are trained on."
            )
        mixture += islice(cycle(Random(0).sample(source_rows, len(source_rows))), row_count)
    Random(0).shuffle(mixture)
    return mixture


def _select_source_rows(rows: Rows, name: str | None) -> Rows:
    return rows if name is None else [row for row in rows if row[SOURCE_COLUMN] == name]


def _fill_missing_columns(rows: Rows) -> Rows:
    default_values = dict.fromkeys(column for row in rows for column in row)
    return [default_values | row for row in rows]
