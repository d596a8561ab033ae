"""The label stage: labels the base model's claims, runs the warm-up, and labels the outcomes of interventions."""

from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

from peft import LoraConfig, PeftModel

from rlmech.config.rlfr import Action
from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.models.loading import get_context_length
from rlmech.rlfr.claims import Intervention
from rlmech.rlfr.context import RlfrContext, build_intervention_example
from rlmech.rlfr.interventions.formatting import parse_intervention
from rlmech.rlfr.interventions.gates import PASSING_RESULTS
from rlmech.rlfr.labelers.judge import Judge
from rlmech.rlfr.records import (
    PROBE_SPLITS,
    IndexedClaim,
    InterventionRecord,
    Metrics,
    ResponseRecord,
    StageInputs,
    build_flagged_claim,
    get_decided_claims,
)
from rlmech.rlfr.stages.cache import read_rows
from rlmech.rlfr.stages.warmup import train_warmup_adapter
from rlmech.text.prompts import get_prompt_text

RESPONSES_PATH = "labels/responses.jsonl"
CLAIMS_PATH = "labels/claims.jsonl"
UNLABELED_INTERVENTIONS_PATH = "labels/replies.jsonl"
INTERVENTIONS_PATH = "labels/interventions.jsonl"
DECLARED_ACTIONS: list[Action | None] = [*["correct"] * 6, "retract", None]  # type: ignore[list-item]
FALSE_CLAIM_FRACTION = 0.7  # of the claims that get interventions, because most flagged claims are false
SPLIT_FRACTIONS = {"test": 0.2, "calibration": 0.15, "fit": 0.65}


class LabelResult(NamedTuple):
    inputs: StageInputs  # everything that the labels depend on
    metrics: Metrics


class InitialPolicy(NamedTuple):
    """The model that RL starts from."""

    name: str
    inputs: StageInputs


def run_claim_labeling(run: RlfrContext) -> LabelResult:
    """Sample the base model's responses and label their claims. The responses are saved before they are labeled."""

    def write_responses(output_path: Path) -> None:
        splits = ["test"] if run.annotated_splits else PROBE_SPLITS
        write_rows(output_path, run.generate_responses(run.load_policy(run.model), splits))

    def write_claims(output_path: Path) -> Metrics:
        if run.annotated_splits:
            records = _collect_annotated_records(run)
        else:
            records = run.label_records(read_rows(run.directory / RESPONSES_PATH))
        records = [record for record in records if "unlabelled" not in record]
        if not records:
            raise UserError("No response has labels. If the judge refused them all, choose another `rlfr.judge`.")
        label_counts: Counter[str] = Counter(claim["label"] for record in records for claim in record["claims"])
        write_rows(output_path, records)
        metrics = {"responses": len(records), "claims_per_response": label_counts.total() / len(records)}
        return {**metrics, **label_counts, **_get_judge_metrics(run)}

    run.stages.run_cached_stage("responses", run.response_inputs, RESPONSES_PATH, write_responses)
    inputs = run.response_inputs | run.label_inputs
    return LabelResult(inputs, run.stages.run_cached_stage("claims", inputs, CLAIMS_PATH, write_claims))


def _get_judge_metrics(run: RlfrContext) -> Metrics:
    """Return the judge's usage and failure counts since the command started."""
    judge = run.labeler if run.settings.judge else None
    if not isinstance(judge, Judge):
        return {}
    metrics = judge.usage | {
        "dropped_spans": judge.dropped_span_count,
        "unanswered": judge.unanswered_count,
        "refused": judge.refused_count,
        "adapted_parameters": dict(judge.client.adaptations),
    }
    return {"judge": metrics}


def _collect_annotated_records(run: RlfrContext) -> list[ResponseRecord]:
    """Return the annotated responses that are not empty. Raise `UserError` if one exceeds the context length."""
    assert run.annotated_splits is not None
    policy = run.load_policy(run.model)
    context_length = get_context_length(policy.model)
    records = [record | {"pool": split} for split in PROBE_SPLITS for record in run.annotated_splits[split]]
    for record in records:
        rollout = policy.restore_rollout(record)
        if len(rollout.prompt_ids) + len(rollout.ids) > context_length:
            excerpt = get_prompt_text(record["prompt"])[:60]
            raise UserError(
                f"The annotated response to {excerpt!r} exceeds the model's {context_length}-token context. Remove it."
            )
    return [record for record in records if record["response"]]


def prepare_initial_policy(run: RlfrContext, inputs: StageInputs, lora: LoraConfig | None) -> InitialPolicy:
    """Return the warm-up adapter, training it if needed, or the base model if `rlfr.warmup` is not set."""
    config = run.settings.warmup
    inputs = inputs | {"interventions": run.settings.interventions.model_dump()}
    if config is None:
        return InitialPolicy(run.model, inputs)

    def write_adapter(output_directory: Path) -> None:
        policy = run.load_policy(run.model)
        if isinstance(policy.model, PeftModel):
            raise UserError(
                f"`rlfr.warmup` adds an adapter, but {run.model} is an adapter. Merge it, or remove `rlfr.warmup`."
            )
        run.release_policy()  # the warm-up modifies the model
        records = [record for record in read_rows(run.directory / CLAIMS_PATH) if record["pool"] == "fit"]
        train_warmup_adapter(policy, records, config, lora, output_directory, run.seed)

    inputs |= {"warmup": config.model_dump(), "lora": run.config.lora}
    run.stages.run_cached_stage("warmup", inputs, "warmup", write_adapter)
    return InitialPolicy(str(run.directory / "warmup"), inputs)


def run_intervention_labeling(run: RlfrContext, initial_policy: InitialPolicy) -> LabelResult:
    """Sample interventions from `initial_policy`, and label their outcomes.

    Most actions are declared, so that each reward probe gets examples of its action whichever the policy prefers.
    """

    def write_interventions(output_path: Path) -> None:
        write_rows(output_path, _sample_interventions(run, initial_policy.name))

    def write_outcomes(output_path: Path) -> Metrics:
        records: list[ResponseRecord] = read_rows(run.directory / CLAIMS_PATH)
        rows: list[InterventionRecord] = read_rows(run.directory / UNLABELED_INTERVENTIONS_PATH)
        examples = [
            build_intervention_example(records[row["record"]], row["claim"], Intervention(row["action"], row["text"]))
            for row in rows
        ]
        rows = [
            row | {"pool": records[row["record"]]["pool"], "outcome": outcome}
            for row, outcome in zip(rows, run.labeler.label_outcomes(examples), strict=True)
            if outcome
        ]
        write_rows(output_path, rows)
        outcome_counts: Counter[str] = Counter(row["outcome"] for row in rows)
        return {"fixable": _compute_fixable_rate(rows), **outcome_counts, **_get_judge_metrics(run)}

    inputs = initial_policy.inputs | {"intervened_claims": run.settings.probes.intervened_claims}
    run.stages.run_cached_stage("replies", inputs, UNLABELED_INTERVENTIONS_PATH, write_interventions)
    return LabelResult(inputs, run.stages.run_cached_stage("interventions", inputs, INTERVENTIONS_PATH, write_outcomes))


def _sample_interventions(run: RlfrContext, policy_name: str) -> list[InterventionRecord]:
    """Return the distinct, complete and well-formed interventions on a sample of the labeled claims."""
    records = read_rows(run.directory / CLAIMS_PATH)
    selected = _select_claims(records, run.settings.probes.intervened_claims, Random(run.seed))
    flagged_claims = [build_flagged_claim(records[index], claim) for index, claim in selected]
    policy = run.load_policy(policy_name)
    groups = policy.generate_interventions(flagged_claims, run.derive_seeds("replies"), DECLARED_ACTIONS)
    rows = []
    for (index, claim), flagged, group in zip(selected, flagged_claims, groups, strict=True):
        sample_counts = Counter(rollout.text for rollout, _ in group)
        for rollout, gate_result in {gated.rollout.text: gated for gated in group}.values():
            if rollout.truncated or (intervention := parse_intervention(rollout.text)) is None:
                continue
            row = InterventionRecord(
                record=index,
                claim=claim,
                flagged=flagged,
                ids=rollout.ids,
                verdict=gate_result,
                samples=sample_counts[rollout.text],
                action=intervention.action,
                text=intervention.text,
            )
            rows.append(row)
    return rows


def _compute_fixable_rate(rows: list[InterventionRecord]) -> float:
    """Return the fraction of false claims whose most frequently sampled correction is labeled Fixed."""
    modal_outcomes = {  # the last row of each claim is kept
        (row["record"], row["claim"]["start"]): row["outcome"]
        for row in sorted(rows, key=lambda row: (row["verdict"] in PASSING_RESULTS, row["samples"]))
        if row["action"] == "correct" and row["claim"]["label"] == "Not Supported" and row["pool"] != "test"
    }
    return list(modal_outcomes.values()).count("Fixed") / max(1, len(modal_outcomes))


def _select_claims(records: list[ResponseRecord], claim_count: int, rng: Random) -> list[IndexedClaim]:
    """Select claims from the first responses of each split, since one response's claims share a prompt prefix."""
    selected = []
    for split, fraction in SPLIT_FRACTIONS.items():
        candidates = [
            IndexedClaim(index, claim)
            for index, record in enumerate(records)
            if record["pool"] == split
            for claim in get_decided_claims(record)
        ]
        false_count = round(claim_count * fraction * FALSE_CLAIM_FRACTION)
        true_count = max(1, round(claim_count * fraction * (1 - FALSE_CLAIM_FRACTION)))
        false_claims = [item for item in candidates if item.claim["label"] == "Not Supported"][:false_count]
        true_claims = [item for item in candidates if item.claim["label"] == "Supported"]
        last_index = false_claims[-1].record_index if false_claims else -1
        nearby_claims = [item for item in true_claims if item.record_index <= last_index]
        selected += false_claims
        selected += (
            rng.sample(nearby_claims, true_count) if len(nearby_claims) > true_count else true_claims[:true_count]
        )
    return sorted(selected, key=lambda item: (item.record_index, item.claim["start"]))
