"""Loading the rows of a benchmark as distinct problems."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

from rlmech.config.benchmarks import Benchmark
from rlmech.data.columns import Columns, Record, RowError
from rlmech.data.sources import SourceError, is_file, read_records
from rlmech.errors import UserError
from rlmech.text.prompts import Prompt, get_prompt_key, get_prompt_text
from rlmech.utils.hashing import hash_json

GPQA_OPTION_COLUMNS = ("correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3")
GPQA_ACCESS_MESSAGE = (
    "GPQA is gated. Accept its terms at https://huggingface.co/datasets/Idavidrein/gpqa, then run `hf auth login` "
    "or set HF_TOKEN. If you already have its CSV file, pass that with --data."
)


@dataclass(frozen=True)
class Problem:
    id: str  # a hash of the content, so that results are paired regardless of the file's order or format
    prompt: Prompt
    answer: str | None
    subject: str | None = None
    level: str | None = None


@dataclass(frozen=True)
class ProblemSet:
    problems: list[Problem]
    repeated_count: int  # rows that were dropped because they repeat an earlier problem
    source_ids: frozenset[str]  # the ids of all rows that were read


def load_benchmark(
    benchmark: Benchmark,
    source: str,
    *,
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
) -> ProblemSet:
    """Load the first `limit` distinct problems of `source`.

    Args:
        benchmark: The benchmark, which gives the expected columns and the default `config` and `split`.
        source: The benchmark's Hub id, or another source with the same columns.
        config: The dataset configuration, for a source that is not a file.
        split: The dataset split, for a source that is not a file.
        limit: The maximum number of problems. None loads all.
        columns: The source's column for each standard column name.
    """
    if not is_file(source):
        config = config or benchmark.config
        split = split or benchmark.split
    if benchmark.is_gpqa:
        names = ["prompt", *GPQA_OPTION_COLUMNS, "high-level domain"]
        required = [[name] for name in ("prompt", *GPQA_OPTION_COLUMNS)]
    else:
        names = ["prompt", "messages", "answer", "subject", "level"]
        required = [["prompt", "messages"], ["answer"]]

    def iterate_records() -> Iterator[Record]:
        """Yield the rows. Those after `limit` are read only if they are needed to replace repeated problems."""
        read = partial(read_records, source, Columns(names, columns), required, config=config, split=split)
        yield from read(limit=limit)
        if limit is not None:
            yield from islice(read(), limit, None)

    parse_record = _parse_multiple_choice if benchmark.is_gpqa else _parse_open_ended
    try:
        return _select_distinct_problems(map(parse_record, iterate_records()), limit)
    except SourceError as error:
        if benchmark.is_gpqa and source == benchmark.hub_id and "gated" in str(error).lower():
            raise UserError(f"{GPQA_ACCESS_MESSAGE}\n{error}") from None
        raise


def get_repetition_key(prompt: Prompt, answer: str | None) -> tuple[str, str | None]:
    """Return the key that repetitions of a problem share, whatever their letter case and spacing."""
    return get_prompt_key({"prompt": prompt}), answer


def hash_problem_ids(problem_ids: Iterable[str]) -> str:
    """Hash `problem_ids`, regardless of their order."""
    return hash_json([sorted(problem_ids)])


def strip_repetition_suffix(problem_id: str) -> str:
    """Remove the counter that format 1 appended to the `problem_id` of a repeated problem.

    >>> strip_repetition_suffix("2e42e4b827aeb89b-3")
    '2e42e4b827aeb89b'
    """
    return problem_id.partition("-")[0]


def _select_distinct_problems(problems: Iterable[Problem], limit: int | None) -> ProblemSet:
    distinct: dict[tuple[str, str | None], Problem] = {}
    source_ids: Counter[str] = Counter()
    for problem in problems:
        source_ids[problem.id] += 1
        distinct.setdefault(get_repetition_key(problem.prompt, problem.answer), problem)
        if len(distinct) == limit:
            break
    return ProblemSet(list(distinct.values()), source_ids.total() - len(distinct), frozenset(source_ids))


def _parse_open_ended(record: Record) -> Problem:
    prompt = record.get_prompt()
    answer = record.get_answer()
    return Problem(
        hash_json([get_prompt_text(prompt), answer]),
        prompt,
        answer,
        record.get_text("subject"),
        record.get_text("level"),
    )


def _parse_multiple_choice(record: Record) -> Problem:
    """Parse a GPQA row. The question seeds the shuffle of its options, so their order is the same in every process."""
    question = get_prompt_text(record.get_prompt()).strip()
    options = {name: (record.get_text(name) or "").strip() for name in GPQA_OPTION_COLUMNS}
    if blank_columns := [name for name, option in options.items() if not option]:
        raise RowError(record.location, f"the {blank_columns[0]} is blank")
    shuffled_columns = sorted(GPQA_OPTION_COLUMNS, key=lambda name: hash_json([question, name]))
    column_by_letter = dict(zip("ABCD", shuffled_columns, strict=True))
    prompt = f"{question}\n\n" + "\n".join(f"{letter}) {options[name]}" for letter, name in column_by_letter.items())
    answer = next(letter for letter, name in column_by_letter.items() if name == "correct answer")
    return Problem(hash_json([prompt, answer]), prompt, answer, record.get_text("high-level domain"))
