"""Counting the problems of a benchmark that are in the training data of the evaluated run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlmech.config.validation import validate_config
from rlmech.errors import UserError
from rlmech.evaluation.task import Task
from rlmech.models.metadata import find_run_directory, read_run_config
from rlmech.storage.files import convert_read_errors, read_json, read_json_lines
from rlmech.text.prompts import Prompt, get_prompt_key, get_prompt_text
from rlmech.utils.hashing import hash_json
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


def count_training_overlap(model: str, tasks: Sequence[Task]) -> dict[str, int]:
    """Count each task's problems that the run of `model` trained on. The result is empty if `model` has no run."""
    if (run_directory := find_run_directory(model)) is None:
        return {}
    try:
        hashes = _read_prompt_hashes(run_directory)
    except UserError as error:
        logger.warning(f"The overlap with the training data is not counted: {error}")
        return {}
    if not hashes:
        return {}
    return {task.name: sum(_hash_prompt(problem.prompt) in hashes for problem in task.problems) for task in tasks}


def _hash_prompt(prompt: Prompt) -> str:
    return hash_json(get_prompt_key({"prompt": prompt}))


def _read_prompt_hashes(run_directory: Path) -> set[str]:
    if (path := run_directory / "training_prompts.json").exists():
        with convert_read_errors(path):
            return set(read_json(path)["hashes"])
    data = read_run_config(run_directory).get("data") or {}  # format 1 has no record of its prompts
    prompts = [*_read_rollout_prompts(run_directory, data), *_read_source_prompts(run_directory, data)]
    return set(map(_hash_prompt, prompts))


def _read_rollout_prompts(run_directory: Path, data: dict[str, Any]) -> Iterator[Prompt]:
    """Yield the prompts in `rollouts/`, without the system prompt, examples and instruction of the run's `data`."""
    examples = [example[key] for example in data.get("examples") or () for key in ("prompt", "response")]
    prefix = "".join(f"{text}\n\n" for text in [data.get("system_prompt"), *examples] if text)
    suffix = f"\n\n{data['instruction']}" if data.get("instruction") else ""
    for path in run_directory.glob("rollouts/*.jsonl"):
        with convert_read_errors(path):
            yield from {
                get_prompt_text(row["prompt"]).removeprefix(prefix).removesuffix(suffix)
                for row in read_json_lines(path)
            }


def _read_source_prompts(run_directory: Path, data: dict[str, Any]) -> list[Prompt]:
    """Load the run's training rows again, if that needs no download. A relative path may be under any ancestor."""
    from rlmech.config.run import DataConfig
    from rlmech.training.dataset import load_rows, split_rows

    source = str(data.get("source"))
    if not source.startswith("builtin:"):
        roots = [*run_directory.resolve().parents, Path()]
        paths = (root / Path(source).expanduser() for root in roots)
        if (path := next(filter(Path.exists, paths), None)) is None:
            return []
        source = str(path)
    config = validate_config(DataConfig, data | {"source": source}, "data")
    rows = load_rows(config, needs_answers=False)
    has_answers = any(row["answer"] is not None for row in rows)
    return [row["prompt"] for row in split_rows(rows, config, has_answers).train]
