"""Grading a file of responses."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rlmech.data.columns import ALIASES, Columns, Record, RowError
from rlmech.data.files import normalize_column_name
from rlmech.data.sources import read_records
from rlmech.data.writers import write_rows
from rlmech.grading import Grade, Grader
from rlmech.storage.locks import lock_output_file
from rlmech.storage.paths import validate_output_file
from rlmech.text.prompts import Prompt
from rlmech.text.reasoning import find_open_delimiter

RESPONSE_COLUMNS = ["response", "steps", "messages"]
BATCH_SIZE = 256


class _GraderInput(NamedTuple):
    response: str
    gold: str
    truncated: bool
    question: Prompt | None


def grade_file(path: Path, out: Path, *, columns: Mapping[str, str] | None = None, prefix: str = "") -> dict[str, int]:
    """Grade the responses in a file, and write its rows with `correct`, `extracted_answer` and `grade_note`.

    Args:
        path: The input file, with a response and a gold answer in each row.
        out: The output file.
        columns: The file's column for each standard column name.
        prefix: The prefix of the added columns' names.

    Returns:
        The numbers of `correct`, `wrong` and `ungraded` rows. An ungraded row has a null `correct` and a `grade_note`.
    """
    validate_output_file(Path(out), Path(path))
    # The question is optional, so two candidate columns for it are not an error: see `_find_question`.
    mapped_prompt = ["prompt"] if "prompt" in map(normalize_column_name, columns or {}) else []
    names = [*RESPONSE_COLUMNS, "answer", "truncated", *mapped_prompt]
    records = read_records(str(path), Columns(names, columns), [RESPONSE_COLUMNS, ["answer"]])
    counts: Counter[bool | None] = Counter()

    def generate_graded_rows(grader: Grader) -> Iterator[dict[str, Any]]:
        while batch := list(islice(records, BATCH_SIZE)):
            for record, result in zip(batch, _grade_records(batch, grader), strict=True):
                counts[result["correct"]] += 1
                yield record.append_columns(result, prefix)

    with lock_output_file(Path(out)), Grader() as grader:
        write_rows(Path(out), generate_graded_rows(grader))
    return {"correct": counts[True], "wrong": counts[False], "ungraded": counts[None]}


def _grade_records(records: Sequence[Record], grader: Grader) -> list[dict[str, Any]]:
    """Return the grade columns of each of `records`."""
    results: dict[int, dict[str, Any]] = {}
    inputs: dict[int, _GraderInput] = {}
    for index, record in enumerate(records):
        try:
            inputs[index] = _parse_record(record)
        except RowError as error:
            results[index] = _build_grade_columns(None, None, error.reason)
    responses, golds, truncated, questions = zip(*inputs.values(), strict=True) if inputs else [()] * 4
    for index, grade in zip(inputs, grader.grade(responses, golds, truncated, questions=questions), strict=True):
        results[index] = _build_grade_columns(grade.correct, grade.answer, _get_grade_note(grade))
    return [results[index] for index in range(len(records))]


def _parse_record(record: Record) -> _GraderInput:
    gold = record.get_answer()
    if gold is None:
        raise RowError(record.location, "the gold answer is blank")
    question = _find_question(record)
    delimiter = find_open_delimiter(question) if isinstance(question, str) else None
    response = (delimiter.opening if delimiter else "") + record.get_response()
    return _GraderInput(response, gold, bool(record.get_bool("truncated")), question)


def _get_grade_note(grade: Grade) -> str | None:
    if grade.timed_out:
        return "the comparison ran out of time"
    if grade.error:
        return f"the comparison failed: {grade.error}"
    if grade.correct is None:
        return "the gold answer cannot be read"
    if grade.answer is None:
        return "the response gives no final answer"
    return None


def _find_question(record: Record) -> Prompt | None:
    """Return the row's question: its mapped prompt column, its first prompt-like column, or its conversation."""
    unused_columns = {
        normalize_column_name(column): column for column in record.values if column not in record.columns.values()
    }
    if column := next((unused_columns[key] for key in ALIASES["prompt"] if key in unused_columns), None):
        record = replace(record, columns={"prompt": column} | record.columns)
    try:
        return record.get_prompt()
    except RowError:
        return None


def _build_grade_columns(correct: bool | None, answer: str | None, note: str | None) -> dict[str, Any]:
    return {"correct": correct, "extracted_answer": answer, "grade_note": note}
