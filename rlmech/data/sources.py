"""The entry point for reading data: a file, a Hub dataset, a directory with its layout, or a built-in dataset."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlmech.data.columns import FALLBACKS, Columns, Record
from rlmech.data.files import FORMATS, get_format, read_file
from rlmech.data.hub import SourceError, read_hub_dataset
from rlmech.data.values import LocatedRow, RowError, normalize_column_name, replace_lone_surrogates
from rlmech.errors import UserError, suggest_closest_name

__all__ = ["FACTS", "WORD_PROBLEMS", "SourceError", "is_file", "load_problems", "read_records"]

WORD_PROBLEMS = "builtin:word-problems"
FACTS = "builtin:facts"
_SCHEMA_ROW_COUNT = 1000  # the rows in which required columns are searched for
# OpenR1's lists with one item for each of a row's `generations`.
PER_RESPONSE_COLUMNS = ("is_reasoning_complete", "correctness_math_verify", "correctness_llama", "finish_reasons")


def load_problems(
    source: str,
    *,
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    require_answer: bool = True,
) -> list[dict[str, Any]]:
    """Return the rows of `source`, with `prompt` (text or messages), `answer` (text or None) and their other columns.

    Every row has the same keys. A column whose name `columns` assigns to another one is kept as `original_<name>`.

    Args:
        source: A file, a directory, a Hub id or a `builtin:` name.
        config: The dataset's configuration, unless `source` is a file.
        split: The dataset's split, unless `source` is a file. The default is `train`.
        limit: The maximum number of rows to read.
        columns: Maps `prompt`, `messages` or `answer` to one of the source's columns, or to a dotted path.
        require_answer: Whether to raise `UserError` if the answer column is missing or entirely blank.
    """
    required = [["prompt", "messages"], ["answer"]] if require_answer else [["prompt", "messages"]]
    column_mapping = Columns(["prompt", "messages", "answer"], columns)
    problems = []
    for record in read_records(source, column_mapping, required, config=config, split=split, limit=limit):
        problem = {"prompt": record.get_prompt(), "answer": record.get_answer()}
        prompt_column = record.columns.get("prompt", record.columns.get("messages"))
        answer_column = record.columns.get("answer")
        is_fallback = normalize_column_name(answer_column or "") in FALLBACKS["answer"]
        if is_fallback and "answer" not in column_mapping.overrides:
            answer_column = None  # keep the column, because a reward function may read it under its original name
        for column, value in record.values.items():
            if column not in (prompt_column, answer_column):
                problem[f"original_{column}" if column in problem else column] = _convert_to_arrow_value(value)
        problems.append(problem)
    if require_answer and all(problem["answer"] is None for problem in problems):
        raise UserError(
            f"Every answer in {source} is blank. Add values to the `answer` column, or map another column with "
            "`columns`."
        )
    default_values = dict.fromkeys(column for problem in problems for column in problem)
    return [default_values | problem for problem in problems]


def _convert_to_arrow_value(value: Any) -> Any:
    """Replace values that Arrow cannot store: lone surrogates, and integers beyond 64 bits, which become text."""
    if isinstance(value, list):
        return [_convert_to_arrow_value(item) for item in value]
    if isinstance(value, dict):
        return {replace_lone_surrogates(key): _convert_to_arrow_value(item) for key, item in value.items()}
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else replace_lone_surrogates(value)


def read_records(
    source: str,
    columns: Columns,
    required: Collection[Sequence[str]] = (),
    *,
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
) -> Iterator[Record]:
    """Stream a source's rows. Each entry of `required` lists names of which the source must have at least one.

    Rows of JSON can differ in their keys, so a column counts as missing if the first 1,000 rows all lack it.
    """
    if limit is not None and limit < 1:
        raise UserError(f"`limit` must be at least 1, not {limit}.")
    rows = islice(_read_source(source, config, split, columns.expected_keys), limit)
    records = (Record(location, row, columns.match_header(location, row)) for location, row in rows)
    first_records = list(islice(records, _SCHEMA_ROW_COUNT))
    if not first_records:
        raise UserError(f"{source} has no rows.")
    found_names = {name for record in first_records for name in record.columns}
    for names in [*([name] for name in columns.overrides), *required]:
        if found_names.isdisjoint(names):
            raise columns.create_missing_column_error(source, names[0], first_records[0].values)
    for record in chain(first_records, records):
        yield from _split_responses(record)


def _split_responses(record: Record) -> Iterator[Record]:
    """Yield a record for each text in a response column that holds a list of them. Any other record is unchanged."""
    column = record.columns.get("response", "")
    responses = record.get_raw_value("response")
    if normalize_column_name(column) in FALLBACKS["response"]:
        with suppress(RowError):
            responses = record.get_list("response")
    if not (isinstance(responses, list) and responses and all(isinstance(text, str) for text in responses)):
        yield record
        return
    parallel_lists = {
        name: values
        for name in PER_RESPONSE_COLUMNS
        if isinstance(values := record.values.get(name), list) and len(values) == len(responses)
    }
    for index, response in enumerate(responses):
        row = record.values | {name: values[index] for name, values in parallel_lists.items()} | {column: response}
        yield Record(f"{record.location}, response {index + 1}", row, record.columns)


def is_file(source: str) -> bool:
    """Return whether `source` denotes a single file, which has no configs or splits. The file need not exist."""
    path = Path(source).expanduser()
    looks_local = get_format(path) in FORMATS or path.is_absolute() or source.startswith(".")
    return not path.is_dir() and (path.exists() or looks_local)


def _read_source(
    source: str, config: str | None, split: str | None, expected_keys: Collection[str]
) -> Iterator[LocatedRow]:
    if source.startswith("builtin:"):
        return _add_locations(source, _generate_builtin_rows(source, split or "train"))
    if not is_file(source):
        return read_hub_dataset(source, config, split or "train", expected_keys)
    if config or split:
        raise UserError(f"{source} is a single file, so it has no `config` or `split`. Remove those settings.")
    return read_file(Path(source).expanduser(), expected_keys)


def _add_locations(source: str, rows: Iterable[dict[str, Any]]) -> Iterator[LocatedRow]:
    return ((f"{source}, row {row_number}", row) for row_number, row in enumerate(rows, 1))


def _generate_builtin_rows(source: str, split: str) -> Iterable[dict[str, Any]]:
    from rlmech.data.builtin.facts import generate_facts
    from rlmech.data.builtin.word_problems import generate_word_problems

    if source == FACTS:
        return generate_facts()
    if source != WORD_PROBLEMS:
        raise UserError(f"Unknown built-in dataset {source!r}. {suggest_closest_name(source, [WORD_PROBLEMS, FACTS])}")
    return generate_word_problems(split)
