"""An evaluation task: a benchmark's problems, with their prompt settings and sampling seeds."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rlmech.config.benchmarks import BENCHMARKS
from rlmech.config.evaluation import EvalSettings
from rlmech.config.validation import validate_config
from rlmech.errors import UserError
from rlmech.evaluation.benchmarks import Problem, hash_problem_ids, load_benchmark
from rlmech.grading import GRADER_VERSION, Grader
from rlmech.text.prompts import Prompt, PromptBuilder
from rlmech.utils.hashing import hash_json


@dataclass(frozen=True)
class SampleRequest:
    problem_id: str
    sample_index: int
    prompt: Prompt  # as in the data, without the task's system prompt, examples and instruction
    seed: int


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    problems: list[Problem]
    unreadable_count: int  # problems excluded because their gold answer cannot be read
    repeated_count: int  # rows excluded because they repeat an earlier problem
    source_ids: frozenset[str]  # the ids of `problems` and of all excluded rows
    settings: dict[str, Any]  # the settings that affect the score, apart from the backend's

    @property
    def is_gpqa(self) -> bool:
        return BENCHMARKS[self.name].is_gpqa

    def create_prompt_builder(self, tokenizer: Any, chat_template_kwargs: dict[str, Any] | None) -> PromptBuilder:
        """Create a builder that adds the task's system prompt, examples and instruction to a prompt."""
        examples = [(example["prompt"], example["response"]) for example in self.settings["examples"] or ()]
        system_prompt = self.settings["system_prompt"]
        instruction = self.settings["instruction"]
        return PromptBuilder(tokenizer, system_prompt, instruction, examples, chat_template_kwargs)

    def build_requests(self) -> list[SampleRequest]:
        """Build a request for each sample of each problem."""
        return [
            SampleRequest(problem.id, index, problem.prompt, self._derive_seed(problem.id, index))
            for problem in self.problems
            for index in range(self.settings["samples"])
        ]

    def _derive_seed(self, problem_id: str, sample_index: int) -> int:
        """Derive a seed that does not depend on the rank, batch or process that generates the sample."""
        return int(hash_json([self.settings["seed"], problem_id, sample_index]), 16) % 2**31


def wording(run: str | Path) -> dict[str, Any]:
    """Read the `system_prompt`, `examples` and `instruction` of a training config, as arguments of `EvalSettings`.

    Args:
        run: A run directory, a config file or a recipe name.
    """
    from rlmech.config.run import DataConfig, read_config

    directory = Path(run).expanduser()
    if directory.is_dir():
        run = directory / "config.yaml"
        if not run.exists():
            raise UserError(f"{directory} has no config.yaml. Pass a run directory, a config file or a recipe.")
    data = validate_config(DataConfig, read_config(run, keys=["data"]).get("data") or {}, "data")
    return data.model_dump(include={"system_prompt", "examples"}) | {"instruction": data.instruction or ""}


def load_task(name: str, settings: EvalSettings, grader: Grader) -> Task:
    """Load the benchmark `name` under `settings`, without the problems whose gold answer `grader` cannot read."""
    benchmark = BENCHMARKS[name]
    user_source = settings.get_data_source(name)
    source = user_source or str(benchmark.hub_id)
    dataset_options = settings.model_dump(include={"config", "split", "columns"}) if user_source else {}
    problem_set = load_benchmark(benchmark, source, limit=settings.limit, **dataset_options)
    loaded_problems = problem_set.problems
    readable = grader.validate_golds([problem.answer or "" for problem in loaded_problems])
    problems = [problem for problem, is_readable in zip(loaded_problems, readable, strict=True) if is_readable]
    if not problems:
        raise UserError(f"No gold answer in {source} can be read. Check its `answer` column.")
    task_settings = {
        "data": source,
        "problems": hash_problem_ids(problem.id for problem in problems),
        "samples": settings.samples or (benchmark.sample_count if settings.temperature else 1),
        **settings.model_dump(include={"limit", "temperature", "top_p", "seed", "system_prompt"}),
        "instruction": benchmark.instruction if settings.instruction is None else settings.instruction,
        "examples": [example.model_dump() for example in settings.examples] or None,
        "grader_version": GRADER_VERSION,
        "versions": {package: version(package) for package in ("rlmech", "math-verify", "transformers")},
    }
    return Task(
        name=name,
        problems=problems,
        unreadable_count=len(loaded_problems) - len(problems),
        repeated_count=problem_set.repeated_count,
        source_ids=problem_set.source_ids,
        settings=task_settings,
    )
