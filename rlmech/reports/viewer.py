"""`rlmech view`: selects the traces of a scored file, a run or an evaluation, and writes them into one page."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from rlmech.config.commands import DEFAULT_VIEWER_LIMIT
from rlmech.data.columns import Record
from rlmech.data.files import normalize_column_name, read_file
from rlmech.data.responses import read_responses
from rlmech.errors import UserError, suggest_closest_name
from rlmech.reports.page import render_page
from rlmech.reports.run_traces import RunTraceReader
from rlmech.reports.traces import ADVANTAGE, Trace, build_scored_trace
from rlmech.storage.locks import lock_output_file
from rlmech.storage.paths import validate_output_file

_SCRIPT_NAMES = ("viewer_text.js", "viewer_charts.js", "viewer.js")
_PROMPT_PREVIEW_LENGTH = 120  # characters


def create_viewer_page(
    input_path: Path,
    output_path: Path,
    *,
    limit: int = DEFAULT_VIEWER_LIMIT,
    top: str | None = None,
    columns: Mapping[str, str] | None = None,
    prefix: str = "",
) -> str:
    """Write the viewer page, and return a description of the traces that it shows.

    Args:
        input_path: A run directory, an evaluation directory, or a file of scored responses.
        output_path: The .html file to write.
        limit: The maximum number of traces: a file's first, or a run's at evenly spaced steps.
        top: A numeric column. If given, the page shows the `limit` traces with its highest values.
        columns: The input file's column for each standard column name.
        prefix: The prefix of the input file's score columns.
    """
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The output path {output_path} must have the suffix .html.")
    if limit < 1:
        raise UserError(f"`limit` must be at least 1, not {limit}.")
    if not input_path.exists():
        raise UserError(f"The input path {input_path} does not exist.")
    validate_output_file(output_path, input_path)

    samples_path = input_path / "samples.jsonl" if input_path.is_dir() else input_path
    is_evaluation = samples_path.name == "samples.jsonl" and samples_path.with_name("evaluation.json").exists()
    run_reader = None
    if is_evaluation:
        all_traces = _read_evaluation_traces(samples_path)
    elif input_path.is_dir():
        run_reader = RunTraceReader(input_path)
        rollout_paths = run_reader.rollout_paths if top else run_reader.select_evenly_spaced_paths(limit)
        all_traces = run_reader.read_traces(rollout_paths)
    else:
        all_traces = _read_file_traces(input_path, columns, prefix)

    sort_column = None
    if top:
        traces, sort_column = _select_top_traces(all_traces, top, limit)
        description = f"the {len(traces):,} traces highest in {sort_column}"
    else:
        traces = list(islice(all_traces, limit))
        description = "1 trace" if len(traces) == 1 else f"{len(traces):,} traces"
        if next(all_traces, None):
            description = f"the first {description}"
    if run_reader:
        run_reader.add_step_marks(traces)
        description += f" from {len(rollout_paths)} of {len(run_reader.rollout_paths)} training steps"
    with lock_output_file(output_path):
        _render_viewer(output_path, input_path.resolve().name, traces, description, sort_column)
    return description


def _render_viewer(
    output_path: Path, title: str, traces: Sequence[Trace], description: str, sort_column: str | None
) -> None:
    """Render the page. On load it parses only a short index, and it parses a trace when that is opened or searched."""
    index = [
        {
            "prompt": trace.prompt[:_PROMPT_PREVIEW_LENGTH],
            "fields": trace.fields,
            "markCounts": Counter(mark for mark in trace.marks if mark),
        }
        for trace in traces
    ]
    magnitudes = [abs(value) for trace in traces for value in trace.step_series.get(ADVANTAGE, []) if value]
    page = {"index": index, "sortColumn": sort_column, "advantageScale": float(np.quantile(magnitudes or [1], 0.95))}
    values = {"description": description, "page": page, "traces": map(vars, traces)}
    render_page("viewer.html", output_path, title, _SCRIPT_NAMES, **values)


def _read_file_traces(path: Path, columns: Mapping[str, str] | None, prefix: str) -> Iterator[Trace]:
    for row_number, record in enumerate(read_responses(path, columns), 1):
        if "step_advantages" in record.values:
            raise UserError(f"{path} is a rollout file of a run. Pass the run directory, which contains rollouts/.")
        trace = build_scored_trace(record, prefix)
        trace.fields = {"row": row_number} | trace.fields
        yield trace


def _read_evaluation_traces(samples_path: Path) -> Iterator[Trace]:
    """Yield a trace per sample. Its `problem` id replaces a prompt that is not stored, as with GPQA."""
    if not samples_path.exists():
        raise UserError(f"{samples_path.parent} has no graded samples yet. Run its `rlmech eval` to completion.")
    for location, row in read_file(samples_path, ()):
        columns = {"prompt": "prompt" if row.get("prompt") else "problem", "response": "response"}
        present_columns = {name: column for name, column in columns.items() if column in row}
        yield build_scored_trace(Record(location, row, present_columns))


def _select_top_traces(traces: Iterable[Trace], column: str, limit: int) -> tuple[list[Trace], str]:
    """Return the `limit` traces with the highest values in `column`, and the column's name as the traces spell it."""
    normalized_column = normalize_column_name(column)
    numeric_columns: dict[str, str] = {}  # by normalized name

    def iterate_values() -> Iterator[tuple[float, Trace]]:
        for trace in traces:
            numbers = {name: value for name, value in trace.fields.items() if not isinstance(value, str)}
            numeric_columns.update({normalize_column_name(name): name for name in numbers})
            field_name = numeric_columns.get(normalized_column)
            if field_name in numbers:
                yield numbers[field_name], trace

    top_pairs = heapq.nlargest(limit, iterate_values(), key=lambda pair: pair[0])
    if not top_pairs:
        suggestion = suggest_closest_name(column, numeric_columns.values())
        raise UserError(f"No trace has a number in the column {column!r}. {suggestion}")
    return [trace for _, trace in top_pairs], numeric_columns[normalized_column]
