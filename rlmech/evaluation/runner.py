"""Evaluation of a model: generate the samples that the output directory lacks, then grade and score all samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlmech.config.evaluation import EvalSettings
from rlmech.errors import UserError
from rlmech.evaluation.backends import GenerationBackend, LocalBackend
from rlmech.evaluation.curve import get_step_store, list_run_models, save_curve
from rlmech.evaluation.overlap import count_training_overlap
from rlmech.evaluation.results import read_results
from rlmech.evaluation.resumption import GENERATION_KEYS, prepare_directory
from rlmech.evaluation.scoring import grade_samples, summarize_samples
from rlmech.evaluation.server_backend import ServerBackend, find_served_path
from rlmech.evaluation.store import EvaluationStore, Sample, Settings
from rlmech.evaluation.task import SampleRequest, Task, load_task
from rlmech.generation.openai_client import ServerError
from rlmech.grading import Grader
from rlmech.models.metadata import find_run_directory, read_generation_settings, resolve_model
from rlmech.storage.locks import lock_directory
from rlmech.storage.manifest import EVALUATION
from rlmech.storage.paths import validate_output_directory
from rlmech.utils.logging import create_progress_bar, get_logger
from rlmech.utils.process_settings import configure_process

if TYPE_CHECKING:
    from rlmech.distributed.context import DistributedContext

logger = get_logger(__name__)


def evaluate(
    model: str,
    settings: EvalSettings,
    out: Path,
    *,
    set_aside: bool = False,
    context: DistributedContext | None = None,
    model_init_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Evaluate a model, and return each benchmark's entry of `out/summary.json`. Call it on every rank of `context`.

    Args:
        model: A hub id, or a model, adapter or run directory. With `settings.server`, its name there.
        settings: What to evaluate and how.
        out: The output directory. An interrupted evaluation resumes in it.
        set_aside: Whether samples from other weights or settings move to `out/earlier-N`. Otherwise they are an error.
        context: The ranks across which generation is sharded. By default, those of the launcher.
        model_init_kwargs: The arguments of `from_pretrained` for a local evaluation, such as `revision`.
    """
    from rlmech.distributed.context import DistributedContext

    configure_process()
    model = str(model)
    out = Path(out)
    context = context or DistributedContext.from_launcher()
    validate_output_directory(out, EVALUATION)
    with Grader() as grader:
        tasks = context.run_on_main_rank(lambda: [load_task(name, settings, grader) for name in settings.benchmarks])
        for task in tasks:
            if task.unreadable_count:
                logger.warning(
                    f"{task.name}: excluded {task.unreadable_count} problems with a blank or unreadable gold answer."
                )
        model_path = find_served_path(model, settings.server, settings.timeout) if settings.server else model
        overlap_counts = context.run_on_main_rank(lambda: count_training_overlap(model_path, tasks))
        evaluator = Evaluator(
            model_path=model_path,
            tasks=tasks,
            settings=settings,
            grader=grader,
            context=context,
            archive_conflicts=set_aside,
            overlap_counts=overlap_counts,
            model_init_kwargs=model_init_kwargs or {},
        )
        models = None
        if settings.checkpoints == "all":
            models = context.run_on_main_rank(lambda: list_run_models(_get_run_directory(model), out))
        with context.enter_on_main_rank(lock_directory(out)):
            if models is None:
                return evaluator.evaluate_model(model, EvaluationStore(out))
            for step, name in models.items():
                logger.info(f"Step {step}: {name}")
                evaluator.evaluate_model(name, get_step_store(out, step), is_base_model=step == 0)
            return context.run_on_main_rank(lambda: save_curve(out, models.keys(), settings.benchmarks, grader))


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Evaluates one model, or each model of a curve, on `tasks`."""

    model_path: str  # of the requested model, whose run supplies the defaults; for a curve, the run itself
    tasks: Sequence[Task]
    settings: EvalSettings
    grader: Grader
    context: DistributedContext
    archive_conflicts: bool
    overlap_counts: Mapping[str, int]  # by task; empty if the model's training prompts are unknown
    model_init_kwargs: Mapping[str, Any]

    def evaluate_model(self, model: str, store: EvaluationStore, *, is_base_model: bool = False) -> dict[str, Any]:
        """Generate and score the samples of `model` in `store`, and return the summary of each task."""
        run_on_main_rank = self.context.run_on_main_rank
        generation_settings = run_on_main_rank(partial(self._resolve_generation_settings, store))
        backend = self._create_backend(model, self.settings.model_copy(update=generation_settings), is_base_model)
        for task in self.tasks:
            try:
                backend.validate_prompts(task)
            except UserError as error:
                raise UserError(f"{task.name}: {error}") from None
        requested = {task.name: task.settings | generation_settings | backend.settings for task in self.tasks}
        run_on_main_rank(partial(self._prepare_directory, store, requested))
        summary = {}
        for task in self.tasks:
            overlap_count = None if is_base_model else self.overlap_counts.get(task.name)
            score = partial(self._score_task, task, store, backend, requested[task.name], overlap_count)
            try:
                missing_requests = run_on_main_rank(partial(_find_missing_requests, task, store))
                if requests := self.context.shard_by_rank(missing_requests):
                    store.append_samples(task.name, _generate_samples(task, requests, backend))
                summary[task.name] = run_on_main_rank(score)
            except ServerError as error:
                raise UserError(
                    f"{error}\n{task.name} is not scored yet. Its samples are kept: to resume, run the command again "
                    "with --reuse-samples."
                ) from None
        return summary

    def _resolve_generation_settings(self, store: EvaluationStore) -> dict[str, Any]:
        """Return the chat template arguments and stop strings from the settings, or else from the run.

        Format 1 applied neither, so an evaluation that it started resumes without the run's. This method also rejects
        a damaged directory, or one that is not an evaluation's, before a model loads.
        """
        stored = store.read_started_settings()
        store.read_summary()
        explicit_settings = self.settings.model_dump(include=set(GENERATION_KEYS), exclude_none=True)
        defaults = read_generation_settings(self.model_path)._asdict()
        inherited_keys = [key for key in GENERATION_KEYS if key not in explicit_settings and defaults[key]]
        resumed = [stored[task.name] for task in self.tasks if task.name in stored]
        if not self.archive_conflicts and any(key not in entry for key in inherited_keys for entry in resumed):
            logger.warning(
                f"{store.path} was started without the run's {' and '.join(inherited_keys)}, and resumes that way. "
                "Choose another directory to apply them."
            )
            return explicit_settings
        return defaults | explicit_settings

    def _create_backend(self, model: str, settings: EvalSettings, is_base_model: bool) -> GenerationBackend:
        if settings.server:
            return ServerBackend(model, settings.server, settings)
        from rlmech.backends import select_backend
        from rlmech.models.loading import load_base_model, load_model

        if is_base_model:
            loaded_model, tokenizer = load_base_model(_get_run_directory(self.model_path), settings.dtype)
        else:
            model = resolve_model(model)
            loaded_model, tokenizer = load_model(model, settings.dtype, **self.model_init_kwargs)
        select_backend(loaded_model, settings.backend, self.context)
        return LocalBackend(model, loaded_model, tokenizer, settings)

    def _prepare_directory(self, store: EvaluationStore, requested: Mapping[str, Settings]) -> None:
        """Record the `requested` settings, and regrade the other benchmarks if another grader version graded them."""
        options = {"archive_conflicts": self.archive_conflicts, "reuse_samples": self.settings.reuse_samples}
        prepare_directory(store, self.tasks, requested, **options)
        for result in read_results(store, self.grader, skipped_names=requested):
            if result.is_regraded:
                store.save_results(result.name, result.samples, result.summary)

    def _score_task(
        self,
        task: Task,
        store: EvaluationStore,
        backend: GenerationBackend,
        settings: Settings,
        overlap_count: int | None,
    ) -> dict[str, Any]:
        stored_samples = store.read_samples(task.name)
        requests = task.build_requests()
        problems = {problem.id: problem for problem in task.problems}
        samples = []
        for request in requests:
            if (sample := stored_samples.get((request.problem_id, request.sample_index))) is None:
                raise UserError(
                    f"Some ranks' samples are not in {store.path}. Set --out to a directory that all ranks can access."
                )
            problem = problems[request.problem_id]
            columns = {"refused": sample.get("refused", False), "prompt": None if task.is_gpqa else problem.prompt}
            samples.append(
                sample | columns | {"answer": problem.answer, "subject": problem.subject, "level": problem.level}
            )
        samples = backend.restore_responses(task, samples)
        samples = grade_samples(samples, [request.prompt for request in requests], self.grader)
        summary: dict[str, Any] = summarize_samples(samples, self.grader.are_equivalent) | {
            "unreadable": task.unreadable_count,
            "repeated": task.repeated_count,
            "training_overlap": overlap_count,
            "settings": settings,
            "format": EVALUATION.format,
        }
        store.save_results(task.name, samples, summary)
        if summary["truncated"] > 0.25:
            logger.warning(
                f"{task.name}: {summary['truncated']:.0%} of responses were truncated at `max_tokens` or the model's "
                "context length, so the score may be an underestimate."
            )
        return summary


def _get_run_directory(model: str) -> Path:
    if (run_directory := find_run_directory(model)) is None:
        raise UserError(f"`checkpoints: all` requires a run directory, but the model is {model}.")
    return run_directory


def _find_missing_requests(task: Task, store: EvaluationStore) -> list[SampleRequest]:
    requests = task.build_requests()
    stored_samples = store.read_samples(task.name)
    missing = [request for request in requests if (request.problem_id, request.sample_index) not in stored_samples]
    if stored_samples:
        logger.info(
            f"{task.name}: {len(requests) - len(missing)} of {len(requests)} samples are already in {store.path}."
        )
    return missing


def _generate_samples(task: Task, requests: Sequence[SampleRequest], backend: GenerationBackend) -> Iterator[Sample]:
    with create_progress_bar() as progress_bar:
        for request, completion in progress_bar.track(
            backend.generate(task, requests), len(requests), description=task.name
        ):
            yield {
                "benchmark": task.name,
                "problem": request.problem_id,
                "sample": request.sample_index,
                "response": completion.text,
                "truncated": completion.truncated,
                "tokens": completion.tokens,
                "refused": completion.refused,
            }
