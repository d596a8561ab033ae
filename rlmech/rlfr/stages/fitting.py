"""The fit stage: fits the probes on the frozen model's cached activations, and tests them on held-out prompts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset

from rlmech.config.rlfr import Action
from rlmech.probes import ActivationStore, Probe, ProbeExample, ProbeMetadata, fit_probe, predict_log_probs
from rlmech.probes.claims import OUTSIDE, TAGS
from rlmech.rlfr.claims import ClaimLabel
from rlmech.rlfr.context import RlfrContext
from rlmech.rlfr.interventions.formatting import FlaggedClaim
from rlmech.rlfr.interventions.gates import PASSING_RESULTS
from rlmech.rlfr.metrics.probe_metrics import compute_claim_metrics, compute_probe_metrics
from rlmech.rlfr.probes import CORRECTION_CLASSES, RETRACTION_CLASSES, get_scored_span
from rlmech.rlfr.records import SYNTHETIC_SPLIT, ActivationRecord, InterventionRecord, Metrics, StageInputs
from rlmech.rlfr.splits import get_bootstrap_group
from rlmech.rlfr.stages.activations import (
    ALL_SPLITS,
    CLAIM_ACTIVATIONS_PATH,
    INTERVENTION_ACTIVATIONS_PATH,
    TRAINING_SPLITS,
    cache_claim_activations,
    cache_intervention_activations,
    load_intervention_records,
    resolve_probe_layers,
)
from rlmech.rlfr.stages.cache import read_rows
from rlmech.rlfr.stages.labeling import CLAIMS_PATH
from rlmech.rollout import Span
from rlmech.statistics.bootstrap import compute_conformal_threshold
from rlmech.storage.manifest import PROBE_SET

CLAIM_CLASSES = ["Not Supported", "Supported"]
CONTEXT_TOKEN_COUNT = 7  # the tokens before a claim that approximate its sentence
LOCALIZATION_CHUNK_SIZE = 1024  # tokens
# For the correction probe, restating a true claim is equivalent to fixing a false one.
CORRECTION_CLASS_BY_OUTCOME = {
    "Stable": "Fixed",
    "Incorrect Correction": "New Incorrect",
    "Correct Retract": "Retracted",
    "Incorrect Retract": "Retracted",
}

ExamplesBySplit = dict[str, list[ProbeExample]]


@dataclass(frozen=True, kw_only=True)
class RewardProbeSpec:
    name: str
    action: Action  # the action that the probe scores
    classes: list[str]  # the reward is the probability of the first
    get_class: Callable[[InterventionRecord], str | None]  # None excludes the row
    rewarded_label: ClaimLabel  # the label of the claim that an intervention of the first class states


def _get_correction_class(row: InterventionRecord) -> str | None:
    if row["action"] == "maintain" and row["outcome"] == "Stable":
        return None
    return CORRECTION_CLASS_BY_OUTCOME.get(row["outcome"], row["outcome"])


def _get_retraction_class(row: InterventionRecord) -> str:
    return row["outcome"] if row["outcome"] in RETRACTION_CLASSES else "Not Retract"


REWARD_PROBES = [
    RewardProbeSpec(
        name="correction",
        action="correct",
        classes=CORRECTION_CLASSES,
        get_class=_get_correction_class,
        rewarded_label="Supported",
    ),
    RewardProbeSpec(
        name="retraction",
        action="retract",
        classes=RETRACTION_CLASSES,
        get_class=_get_retraction_class,
        rewarded_label="Not Supported",
    ),
]


def fit_probes(run: RlfrContext, claim_inputs: StageInputs, intervention_inputs: StageInputs | None) -> Metrics:
    """Fit the claim probes, and with `intervention_inputs` the reward probes. Return their metrics.

    A complete set of probes is replaced atomically. Otherwise the claim probes are kept even if the others fail.
    """
    directory = run.directory / "probes"
    is_complete = PROBE_SET.exists_in(directory)
    probe_inputs = {"probes": run.settings.probes.model_dump()}
    with run.stages.open_transaction(directory, [PROBE_SET.manifest_name]) if is_complete else nullcontext():
        metrics = run.stages.run_cached_stage(
            "claim-probes",
            claim_inputs | probe_inputs,
            "probes/classification",
            lambda path: _fit_claim_probes(run, claim_inputs, path.parent),
        )
        if intervention_inputs:
            with run.stages.open_transaction(directory) as transaction:
                metrics |= run.stages.run_cached_stage(
                    "reward-probes",
                    intervention_inputs | probe_inputs,
                    "probes/correction",
                    lambda path: _fit_reward_probes(run, claim_inputs, intervention_inputs, path.parent),
                )
                metadata = run.metadata.model_copy(update={"model_init_kwargs": run.weight_kwargs})
                metadata.save(transaction.staging_directory)
    return metrics


def _fit_claim_probes(run: RlfrContext, inputs: StageInputs, output_directory: Path) -> Metrics:
    """Fit and save the classification probe, the linear baseline and the localization probe. Return their metrics."""
    config = run.settings.probes
    records = cache_claim_activations(run, inputs)
    store = ActivationStore(run.directory / CLAIM_ACTIVATIONS_PATH)
    examples: ExamplesBySplit = {split: [] for split in ALL_SPLITS}
    for index, record in enumerate(records):
        for claim in record.claims:
            examples[record.split].append(
                ProbeExample(index, claim.start, claim.end, [CLAIM_CLASSES.index(claim.label)])
            )
    probes = {
        name: _train_probe(
            run, store, examples, network=network, unit="claim", classes=CLAIM_CLASSES, margin=config.margin
        )
        for name, network in {"classification": config.network, "linear": "linear"}.items()
    }
    true_examples = [example for example in examples["calibration"] if CLAIM_CLASSES[example.labels[0]] == "Supported"]
    for probe in probes.values():
        if config.threshold is None:
            risks = predict_log_probs(probe, store, true_examples)[:, 0].exp()
            probe.metadata.threshold = compute_conformal_threshold(risks, config.false_flag_rate)
        else:
            probe.metadata.threshold = config.threshold
    metrics = compute_claim_metrics(probes, store, examples["test"], records, config.false_flag_rate)
    probes["localization"], metrics["localization"] = _fit_localization_probe(run, store, records)
    for name, probe in probes.items():
        probe.save(output_directory / name)
    return metrics


def _fit_localization_probe(
    run: RlfrContext, store: ActivationStore, records: Sequence[ActivationRecord]
) -> tuple[Probe, Metrics]:
    examples: ExamplesBySplit = {split: [] for split in ALL_SPLITS}
    for index, record in enumerate(records):
        if record.split == SYNTHETIC_SPLIT:
            continue
        for start in range(0, len(record.tags), LOCALIZATION_CHUNK_SIZE):
            tags = record.tags[start : start + LOCALIZATION_CHUNK_SIZE]
            examples[record.split].append(ProbeExample(index, start, start + len(tags), tags))
    probe = _train_probe(run, store, examples, epochs=4, network="tagger", unit="token", classes=TAGS, size=128)
    scores = 1 - predict_log_probs(probe, store, examples["test"])[:, OUTSIDE].exp()
    is_in_claim = [tag != OUTSIDE for example in examples["test"] for tag in example.labels]
    groups = [records[example.response_index].group for example in examples["test"] for _ in example.labels]
    return probe, compute_probe_metrics(is_in_claim, scores, groups, 0.5)


def _fit_reward_probes(
    run: RlfrContext, claim_inputs: StageInputs, intervention_inputs: StageInputs, output_directory: Path
) -> Metrics:
    """Fit and save the correction and retraction probes. Return their metrics."""
    config = run.settings.probes
    rows = load_intervention_records(run)
    responses = read_rows(run.directory / CLAIMS_PATH)
    cache_intervention_activations(run, intervention_inputs, rows)
    claim_records = cache_claim_activations(run, claim_inputs)
    stores: Any = [
        ActivationStore(run.directory / path) for path in (INTERVENTION_ACTIVATIONS_PATH, CLAIM_ACTIVATIONS_PATH)
    ]
    store: Any = ConcatDataset(stores)
    policy = run.load_policy(run.model)
    spans = [
        get_scored_span(config.network, FlaggedClaim(*row["flagged"]), policy.build_rollout([], row["ids"]))
        for row in rows
    ]
    metrics = {}
    for spec in REWARD_PROBES:
        examples = _build_reward_examples(spec, config.network, rows, spans, claim_records)
        probe = _train_probe(
            run,
            store,
            examples,
            network=config.network,
            unit="intervention",
            classes=spec.classes,
            margin=config.margin,
        )
        scores = predict_log_probs(probe, store, examples["test"])[:, 0].exp()
        is_rewarded = [example.labels[0] == 0 for example in examples["test"]]
        groups = [
            get_bootstrap_group(responses[rows[example.response_index]["record"]]) for example in examples["test"]
        ]
        metrics[spec.name] = compute_probe_metrics(is_rewarded, scores, groups, 0.5)
        probe.save(output_directory / spec.name)
    return metrics


def _build_reward_examples(
    spec: RewardProbeSpec,
    network: str,
    rows: Sequence[InterventionRecord],
    spans: Sequence[Span],
    claim_records: Sequence[ActivationRecord],
) -> ExamplesBySplit:
    """Build a reward probe's examples, for a store that holds the activations of `rows` and then of `claim_records`."""
    examples: ExamplesBySplit = {split: [] for split in ALL_SPLITS}
    # Labeled claims far outnumber interventions, and have the same target: whether a statement is true.
    left_context, right_context = (0, 0) if network == "contrast" else (CONTEXT_TOKEN_COUNT, 1)
    for index, record in enumerate(claim_records, start=len(rows)):
        if record.split not in TRAINING_SPLITS:
            continue
        for claim in record.claims:
            span = Span(max(0, claim.start - left_context), claim.end + right_context)
            examples[record.split].append(ProbeExample(index, *span, [int(claim.label != spec.rewarded_label)]))
    for index, (row, span) in enumerate(zip(rows, spans, strict=True)):
        is_included = row["action"] == spec.action or (row["pool"] == "fit" and network == "attention")
        if row["pool"] == "test":  # test only on what the probe scores in RL
            is_included = is_included and row["verdict"] in PASSING_RESULTS
        if is_included and (class_name := spec.get_class(row)):
            examples[row["pool"]].append(ProbeExample(index, *span, [spec.classes.index(class_name)]))
    return examples


def _train_probe(
    run: RlfrContext, store: ActivationStore, examples: ExamplesBySplit, epochs: int = 20, **metadata_fields: Any
) -> Probe:
    defaults = {"layers": [signal.layer for signal in resolve_probe_layers(run)], "size": run.settings.probes.size}
    metadata = ProbeMetadata.from_model(run.load_policy(run.model).model, run.model, **defaults | metadata_fields)
    learning_rate = 2e-4 if metadata.network == "contrast" else 1e-3
    train, calibration, synthetic = (examples[split] for split in ("fit", "calibration", SYNTHETIC_SPLIT))
    return fit_probe(metadata, store, train, calibration, epochs, learning_rate, run.seed, synthetic)
