"""Runs the RLFR stages label, fit, train and eval. A stage that has completed with the same inputs is skipped."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from rlmech.config.rlfr_loader import RlfrConfig
from rlmech.config.run import Config, DataConfig
from rlmech.config.yaml_syntax import format_config
from rlmech.data.writers import write_rows
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.models.loading import resolve_model
from rlmech.reports.plots import plot_calibration
from rlmech.reports.rlfr import write_rlfr_report
from rlmech.rlfr.context import RlfrContext
from rlmech.rlfr.format_1 import is_format_1_run
from rlmech.rlfr.probes import ProbeSet
from rlmech.rlfr.records import Metrics, StageInputs
from rlmech.rlfr.revision import select_training_revision
from rlmech.rlfr.stages.evaluation import Evaluator
from rlmech.rlfr.stages.fitting import fit_probes
from rlmech.rlfr.stages.labeling import prepare_initial_policy, run_claim_labeling, run_intervention_labeling
from rlmech.rlfr.trainer import InterventionTrainer
from rlmech.runs.resolution import ResolvedConfig
from rlmech.runs.run import train
from rlmech.storage.atomic import write_json
from rlmech.storage.checkpoints import has_saved_model
from rlmech.storage.disk import convert_disk_full_errors
from rlmech.storage.files import DamagedFileError, read_json
from rlmech.storage.locks import lock_directory
from rlmech.storage.manifest import RLFR_RUN
from rlmech.storage.paths import validate_output_directory
from rlmech.text.prompts import get_prompt_text
from rlmech.training.generation import uses_trl_generation
from rlmech.utils.logging import get_logger, log_to_file
from rlmech.utils.process_settings import configure_process

logger = get_logger(__name__)

LOG_NAME = "rlfr.log"
# The `trainer` keys that are derived from a key of `rlfr.interventions`.
DERIVED_TRAINER_KEYS = {"max_completion_length": "max_tokens", "temperature": "temperature"}
TRAINER_DEFAULTS = {
    "loss_type": "cispo",
    "epsilon_high": 4.0,
    "scale_rewards": "batch",
    "mask_truncated_completions": False,
}
Stage = Literal["label", "fit", "train", "eval", "run"]


@dataclass(frozen=True, kw_only=True)
class PreparedRun:
    """The results of the label and fit stages."""

    summary: Metrics
    inputs: StageInputs  # everything that the labels depend on
    initial_policy: str


def run_rlfr(config: RlfrConfig, stage: Stage = "run", *, context: DistributedContext | None = None) -> Metrics:
    """Run `stage` and its prerequisites other than training, and return `summary.json`. Call it on every rank."""
    configure_process()
    resolved = resolve_rlfr_config(config)  # first, since the trainer's arguments select the process group's backend
    context = context or DistributedContext.from_launcher()
    run = RlfrContext(config, resolved.dtype, resolved.args)
    if stage not in ("label", "fit"):
        run.validate_labeler()  # report a missing judge before the probes are fitted
    context.run_on_main_rank(lambda: config.reject_inherited_run(partial(is_format_1_run, run)))
    context.run_on_main_rank(lambda: _validate_run_directory(run.directory, stage))
    with convert_disk_full_errors(run.directory), context.enter_on_main_rank(lock_directory(run.directory)):
        # `stages/` identifies the directory as an RLFR run, so it is created before the log file.
        context.run_on_main_rank(lambda: (run.directory / "stages").mkdir(exist_ok=True))
        with log_to_file(run.directory / LOG_NAME):
            prepared = context.run_on_main_rank(lambda: _prepare_run(run, resolved, stage))
            run.release_policy()
            if stage in ("train", "run"):
                revision = context.run_on_main_rank(lambda: select_training_revision(run.directory, run.commit))
                training_config = _build_training_config(config, run, prepared, revision)
                train(training_config, InterventionTrainer, context=context, will_evaluate=stage == "run")
            if stage in ("eval", "run"):
                return context.run_on_main_rank(lambda: _run_evaluation(run, prepared))
    return prepared.summary


def describe_rlfr_config(config: RlfrConfig, devices: int | None = None) -> str:
    """Return the output of `--dry-run`, after validating everything that needs no model or data."""
    resolved = resolve_rlfr_config(config)
    trainer = resolved.get_values()["trainer"] | {"output_dir": config.trainer["output_dir"]}
    trainer = {key: value for key, value in trainer.items() if key not in DERIVED_TRAINER_KEYS}
    values = config.export_values(config.model_dump(mode="json") | {"trainer": trainer})
    return format_config(values) + resolved.describe_sizes(devices)


def resolve_rlfr_config(config: RlfrConfig) -> ResolvedConfig:
    """Resolve the config of the RL stage, and validate the settings that depend on it."""
    resolved = ResolvedConfig(_build_training_config(config))
    declared_actions = config.rlfr.reward.declared
    if declared_actions and uses_trl_generation(resolved.args):
        raise UserError(
            "`rlfr.reward.declared` needs rlmech's generation engine. With vLLM or TRL's generation, set it to [], and "
            "`rlfr.reward.balanced` to false."
        )
    if len(declared_actions) >= resolved.args.num_generations:
        raise UserError(
            "`rlfr.reward.declared` must be shorter than `trainer.num_generations`, but it has "
            f"{len(declared_actions)} entries and `num_generations` is {resolved.args.num_generations}."
        )
    return resolved


def _validate_run_directory(directory: Path, stage: Stage) -> None:
    validate_output_directory(directory, RLFR_RUN)
    other_names = {path.name for path in directory.glob("[!.]*")} - {"labels", "judge"}
    if other_names and not (directory / "stages").is_dir():
        raise UserError(f"{directory} holds files that are not an RLFR run. Choose another `trainer.output_dir`.")
    if stage == "eval" and not has_saved_model(directory / "train"):
        raise UserError(f"{directory} has no trained policy yet. Run `rlmech rlfr train` first, or `rlmech rlfr run`.")


def _prepare_run(run: RlfrContext, resolved: ResolvedConfig, stage: Stage) -> PreparedRun:
    """Run the label stage, and the fit stage unless `stage` is "label"."""
    claims = run_claim_labeling(run)
    summary: Metrics = {"format": RLFR_RUN.format, "model": run.config.model, "labels": {"claims": claims.metrics}}
    policy_name = run.model
    intervention_inputs = None
    if run.can_label_outcomes:
        initial_policy = prepare_initial_policy(run, claims.inputs, resolved.lora)
        interventions = run_intervention_labeling(run, initial_policy)
        policy_name = initial_policy.name
        intervention_inputs = interventions.inputs
        summary["labels"]["interventions"] = interventions.metrics
    else:
        logger.warning("`rlfr.judge` is not set, so interventions are not labeled and no reward probes are fitted.")
    if stage != "label":
        summary["probes"] = _run_fitting(run, claims.inputs, intervention_inputs)
    _update_summary(run.directory / "summary.json", summary)
    return PreparedRun(summary=summary, inputs=intervention_inputs or claims.inputs, initial_policy=policy_name)


def _update_summary(path: Path, summary: Metrics) -> None:
    """Write `summary`, unless summary.json has the same results, in which case later stages' results are kept."""
    try:
        saved = read_json(path) if path.exists() else {}
    except DamagedFileError as error:
        logger.warning("%s, so it is rebuilt from the stages' results.", error.summary)
        saved = {}
    if any(saved.get(key) != summary[key] for key in summary.keys() & {"labels", "probes"}):
        write_json(path, summary)


def _run_fitting(run: RlfrContext, claim_inputs: StageInputs, intervention_inputs: StageInputs | None) -> Metrics:
    metrics = fit_probes(run, claim_inputs, intervention_inputs)
    if intervention_inputs:
        prompts = ({"prompt": row["prompt"], "asked": get_prompt_text(row["prompt"])} for row in run.splits["train"])
        write_rows(run.directory / "labels/train.jsonl", prompts)
    curves = {name: probe["calibration"] for name, probe in metrics.items() if "calibration" in probe}
    plot_calibration(curves, run.directory / "calibration.png")
    return metrics


def _build_training_config(
    config: RlfrConfig, run: RlfrContext | None = None, prepared: PreparedRun | None = None, revision: str | None = None
) -> Config:
    """Build the RL stage as an ordinary run in `train/`. Its data has only prompts, so no label reaches the reward.

    Without `run` and `prepared`, the result is suitable only for validation.
    """
    settings = config.rlfr
    directory = Path(config.trainer["output_dir"])
    retraction_target = settings.reward.retraction_target
    if retraction_target is None:
        retraction_target = 1 - prepared.summary["labels"]["interventions"]["fixable"] if prepared else 1
    reward = {
        "name": "intervention",
        "type": "rlmech.rlfr.reward:InterventionReward",
        "probes": str(directory / "probes"),
        "digest": ProbeSet(directory / "probes").compute_hash() if run else "",
        "warmed_up": settings.warmup is not None,
        "retraction_target": retraction_target,
        **settings.reward.model_dump(exclude={"retraction_target"}),
        **settings.model_dump(include={"responses", "interventions"}),
    }
    for trainer_key, source_key in DERIVED_TRAINER_KEYS.items():
        if trainer_key in config.trainer:
            raise UserError(f"Remove `trainer.{trainer_key}`, and set `rlfr.interventions.{source_key}`.")
    trainer = TRAINER_DEFAULTS | config.trainer
    trainer |= {"output_dir": str(directory / "train"), "temperature": settings.interventions.temperature}
    if revision:
        trainer["model_init_kwargs"] = (config.trainer.get("model_init_kwargs") or {}) | {"revision": revision}
    prompt_settings = run.metadata.model_dump(include={"system_prompt", "instruction", "examples"}) if run else {}
    return Config(
        **config.model_dump(include={"dtype", "backend", "quantization", "lora", "steps"}),
        model=prepared.initial_policy if prepared else config.model,
        data=DataConfig(source=str(directory / "labels/train.jsonl"), **prompt_settings),
        rewards=[reward, *config.rewards],
        trainer=trainer | {"max_completion_length": settings.interventions.max_tokens},
        eval=config.eval,
    ).inherit_references(config)


def _run_evaluation(run: RlfrContext, prepared: PreparedRun) -> Metrics:
    """Run the eval stage, write `report.html` and `summary.json`, and return the summary."""
    nll_threshold = prepared.summary["probes"]["log_probability"]["threshold"]
    trained_policy = resolve_model(str(run.directory / "train"))
    result = Evaluator(run, prepared.inputs, prepared.initial_policy, trained_policy, nll_threshold).evaluate_systems()
    reduction = {name: estimate["value"] for name, estimate in result.metrics["systems"]["RLFR"].items()}
    true_claims_kept = reduction.pop("true_claims_kept")
    summary = prepared.summary | {"true_claims_kept": true_claims_kept, "reduction": reduction} | result.metrics
    write_rlfr_report(run.directory / "report.html", run.directory.name, summary, result.responses)
    write_json(run.directory / "summary.json", summary)
    return summary
