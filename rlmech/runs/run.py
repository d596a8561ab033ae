"""Trains from a config: validates it, then starts or resumes its run."""

import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from accelerate.utils import release_memory
from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback

from rlmech.config.run import Config
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.evaluation import evaluate
from rlmech.evaluation.task import load_task
from rlmech.grading import Grader
from rlmech.models.loading import merge_adapter
from rlmech.reports.training import write_training_report
from rlmech.runs.holdout import HoldoutPhase, score_holdout
from rlmech.runs.inputs import RunInputs, load_inputs
from rlmech.runs.isolation import run_in_child_process
from rlmech.runs.progress import RunProgressCallback
from rlmech.runs.provenance import build_provenance, build_trainer_provenance
from rlmech.runs.resolution import ResolvedConfig
from rlmech.runs.run_directory import ResumePoint, RunDirectory, export_run_config
from rlmech.storage.checkpoints import list_checkpoints
from rlmech.storage.disk import convert_disk_full_errors
from rlmech.storage.locks import lock_directory
from rlmech.storage.manifest import RUN
from rlmech.training.arguments import get_zero_stage
from rlmech.training.dataset import Rows
from rlmech.training.trainer import MechGRPOTrainer
from rlmech.utils.logging import create_progress_bar, get_logger, log_to_file
from rlmech.utils.process_settings import configure_process

logger = get_logger(__name__)


def train(
    config: Config,
    trainer_class: type[MechGRPOTrainer] = MechGRPOTrainer,
    *,
    context: DistributedContext | None = None,
    will_evaluate: bool = False,
) -> dict[str, Any]:
    """Start or resume the run of `config` in `trainer.output_dir`. Call it on every rank.

    The trainer and its model are released before this evaluates or returns.

    Args:
        config: The result of `load_config`.
        trainer_class: `MechGRPOTrainer` or a subclass.
        context: The ranks that train. By default, the launcher's.
        will_evaluate: Whether the caller loads a model afterwards. Colocated vLLM then runs in a child process, as it
            does if the config has an `eval` section.

    Returns:
        The content of the run's summary.json.
    """
    configure_process()
    resolved = ResolvedConfig(config, trainer_class)
    context = context or DistributedContext.from_launcher()
    directory = RunDirectory(Path(resolved.args.output_dir))
    context.run_on_main_rank(partial(_validate_before_loading, resolved, directory))
    uses_colocated_vllm = resolved.args.use_vllm and resolved.args.vllm_mode == "colocate"
    if uses_colocated_vllm and (config.eval or will_evaluate):
        summary = run_in_child_process(_train_as_child, config, trainer_class, context=context)
    else:
        summary = _train_in_process(resolved, context)
    del resolved  # a reward function may hold a model
    release_memory()
    if config.eval:
        eval_directory = directory.path / "eval"
        settings = config.eval
        if settings.backend == "auto":
            settings = settings.model_copy(update={"backend": config.backend})
        with log_to_file(directory.log_path):
            summary["eval"] = evaluate(str(directory.path), settings, eval_directory, set_aside=True, context=context)
        context.run_on_main_rank(lambda: directory.write_summary(summary))
    return summary


def _validate_before_loading(resolved: ResolvedConfig, directory: RunDirectory) -> None:
    directory.validate_unlocked()
    validate_run_directory(resolved, directory)
    validate_benchmarks(resolved.config)


def validate_run_directory(resolved: ResolvedConfig, directory: RunDirectory) -> dict[str, Any]:
    """Reject a `directory` that `resolved` can neither start nor resume a run in, and return its saved config."""
    resolved.config.reject_inherited_run(partial(_is_format_1_run, resolved))
    return directory.validate_config(resolved.config, resolved.get_values())


def validate_benchmarks(config: Config) -> None:
    """Reject a benchmark of the `eval` section that is missing or gated."""
    if config.eval:
        for name in config.eval.benchmarks:
            load_task(name, config.eval, Grader())


def _is_format_1_run(resolved: ResolvedConfig, path: Path) -> bool:
    """Return whether `path` holds a format-1 run that `resolved` would resume."""
    try:
        saved_config = RunDirectory(path).validate_config(resolved.config, resolved.get_values())
    except UserError:
        return False
    return bool(saved_config) and saved_config["provenance"]["format"] == 1


def _train_as_child(config: Config, trainer_class: type[MechGRPOTrainer]) -> dict[str, Any]:
    configure_process()
    return _train_in_process(ResolvedConfig(config, trainer_class), DistributedContext.from_launcher())


def _train_in_process(resolved: ResolvedConfig, context: DistributedContext) -> dict[str, Any]:
    directory = RunDirectory(Path(resolved.args.output_dir))
    values = resolved.get_values()
    # A rejected or finished run must leave the directory unchanged, so the first log records go to a temporary file.
    with NamedTemporaryFile() as startup_log, log_to_file(startup_log.name), ExitStack() as stack:
        logger.info("Rewards: " + ", ".join(f"{entry['name']} × {entry['weight']:g}" for entry in values["rewards"]))
        saved_provenance = context.run_on_main_rank(directory.read_saved_config).get("provenance", {})
        inputs = load_inputs(resolved, shard=get_zero_stage(resolved.args) == 3, provenance=saved_provenance)
        values["provenance"] = build_provenance(resolved, inputs, saved_provenance, context)

        stack.enter_context(convert_disk_full_errors(directory.path))
        stack.enter_context(context.enter_on_main_rank(lock_directory(directory.path)))
        # A run on `packed` is checked again, and `prepare_directory` rejects it if that selects the other backend.
        backend = "transformers" if saved_provenance.get("backend") == "transformers" else resolved.config.backend
        run = _TrainingRun(resolved, inputs, directory, context, backend)
        values["provenance"] |= build_trainer_provenance(run.trainer)
        resume_point = context.run_on_main_rank(lambda: run.prepare_directory(values))
        if not resume_point.is_finished:
            context.run_on_main_rank(lambda: directory.append_to_log(startup_log.read()))
            stack.enter_context(log_to_file(directory.log_path))
        summary = run.run_to_completion(resume_point, export_run_config(resolved.config, values))
    if run.trainer.deepspeed is not None:
        run.trainer.deepspeed.destroy()  # DeepSpeed would otherwise keep the model in memory
    return summary


class _TrainingRun:
    """The stages of a run, in a directory whose lock the caller holds."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        inputs: RunInputs,
        directory: RunDirectory,
        context: DistributedContext,
        backend: str,
    ) -> None:
        self.resolved = resolved
        self.inputs = inputs
        self.directory = directory
        self.context = context
        self.trainer = build_trainer(resolved, inputs.model, inputs.tokenizer, inputs.problems.train, backend)
        self.total_steps = _compute_total_steps(self.trainer)
        self.summary: dict[str, Any] = {}

    def run_to_completion(self, resume_point: ResumePoint, saved_config: dict[str, Any]) -> dict[str, Any]:
        """Run the stages after `resume_point` on every rank, and return the summary. `saved_config` has no secrets."""
        self.summary = {"format": RUN.format, "model": saved_config["model"], "steps": self.total_steps}
        self.summary |= self.context.run_on_main_rank(self.directory.read_summary)
        if resume_point.is_finished:
            logger.info(
                f"{self.directory.path} has finished its {self.total_steps} steps. "
                "Raise `trainer.max_steps` to train it further."
            )
            self._restore_summary()
        else:
            self._measure_holdout("before")
            self._train_remaining_steps(resume_point)
            self._measure_holdout("after")
            self._save_final_model()
        self.context.run_on_main_rank(
            lambda: write_training_report(
                self.directory.path, saved_config, self.directory.read_metrics(), self.summary
            )
        )
        return self.summary

    def prepare_directory(self, values: dict[str, Any]) -> ResumePoint:
        """Prepare the directory on the main rank. `values` is the resolved config with `provenance`."""
        resume_point = self.directory.prepare_for_resume(self.resolved.config, values, self.total_steps)
        self.directory.write_prompt_hashes(self.inputs.prompt_hashes)
        self.directory.warn_of_missing_metrics(resume_point.step, self.resolved.args.logging_steps)
        return resume_point

    def _restore_summary(self) -> None:
        """Write a finished run's summary.json. Missing holdout accuracy is measured again from the last checkpoint."""
        is_unscored = self.inputs.problems.holdout and "after" not in self.summary.get("holdout", {})
        if is_unscored and self.context.run_on_main_rank(self._has_last_checkpoint):
            self._measure_holdout("before")
            self.trainer.load_latest_weights()
            self._measure_holdout("after")
        self._write_summary()

    def _has_last_checkpoint(self) -> bool:
        return any(step == self.total_steps for step, _ in list_checkpoints(self.directory.path))

    def _measure_holdout(self, phase: HoldoutPhase) -> None:
        rows = self.inputs.problems.holdout
        has_sources = bool(self.resolved.config.data.sources)
        if rows and phase not in self.summary.setdefault("holdout", {}):
            self.summary["holdout"] |= score_holdout(self.trainer, rows, phase, by_source=has_sources)
        self._write_summary()

    def _write_summary(self) -> None:
        self.context.run_on_main_rank(lambda: self.directory.write_summary(self.summary))

    def _train_remaining_steps(self, resume_point: ResumePoint) -> None:
        if resume_point.step == self.total_steps:  # the run was interrupted after its last step
            self.trainer.load_latest_weights()
            return
        if resume_point.step:
            logger.info(f"Resuming from step {resume_point.step}.")
        checkpoint = str(resume_point.checkpoint) if resume_point.checkpoint else None
        with create_progress_bar() as progress_bar:
            callback = RunProgressCallback(self.trainer, self.directory, progress_bar, self.resolved.max_tokens_setting)
            self.trainer.add_callback(callback)
            self.trainer.train(resume_from_checkpoint=checkpoint)

    def _save_final_model(self) -> None:
        staging_directory = self.context.run_on_main_rank(self.directory.prepare_staging_directory)
        self.trainer.save_model(str(staging_directory))
        self.context.run_on_main_rank(lambda: self.trainer.write_completion_marker(staging_directory, self.total_steps))
        self.context.run_on_main_rank(lambda: self.directory.publish_final_model(staging_directory))


def build_trainer(
    resolved: ResolvedConfig, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: Rows, backend: str
) -> MechGRPOTrainer:
    """Build the trainer of `resolved` for `model` on the requested `backend`, with `rows` as its dataset."""
    peft_config = resolved.lora
    if isinstance(model, PeftModel) and peft_config:
        logger.info("The model is an adapter, so training keeps its LoRA settings.")
        peft_config = None
    elif isinstance(model, PeftModel):
        logger.info("The model is an adapter, so it is merged before full fine-tuning.")
        model = merge_adapter(model)
    dataset = Dataset.from_list(rows, on_mixed_types="use_json")
    options = {"processing_class": tokenizer, "peft_config": peft_config, "steps": resolved.config.steps}
    options |= {"backend": backend, **resolved.tool_set.get_trainer_arguments()}
    try:
        trainer = resolved.trainer_class(model, resolved.rewards, resolved.args, dataset, **options)
    except (ValueError, ImportError, NotImplementedError) as error:  # TRL and peft reject a setting with these
        raise UserError(str(error)) from error
    trainer.remove_callback(PrinterCallback)
    return trainer


def _compute_total_steps(trainer: MechGRPOTrainer) -> int:
    args = trainer.args
    if args.max_steps > 0:
        return args.max_steps
    prompts_per_batch = args.generation_batch_size // args.num_generations
    generation_batch_count = len(trainer.train_dataset) // prompts_per_batch
    micro_batch_count = generation_batch_count * args.steps_per_generation * args.num_iterations
    steps_per_epoch = math.ceil(micro_batch_count / args.gradient_accumulation_steps)
    return math.ceil(args.num_train_epochs * steps_per_epoch)
