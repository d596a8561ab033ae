"""Caches the frozen model's hidden states on the labeled responses and interventions, as the probes' training data."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmech.probes import ActivationStore
from rlmech.probes.claims import BEGIN, INSIDE, OUTSIDE
from rlmech.rlfr.claims import Claim
from rlmech.rlfr.context import RlfrContext, build_intervention_example
from rlmech.rlfr.interventions.formatting import FlaggedClaim, format_intervention
from rlmech.rlfr.labelers.statements import StatementGenerator
from rlmech.rlfr.records import (
    PROBE_SPLITS,
    SYNTHETIC_SPLIT,
    ActivationRecord,
    ClaimRecord,
    InterventionRecord,
    ResponseRecord,
    StageInputs,
    TokenClaim,
    get_decided_claims,
)
from rlmech.rlfr.splits import get_bootstrap_group
from rlmech.rlfr.stages.cache import read_rows
from rlmech.rlfr.stages.labeling import CLAIMS_PATH, INTERVENTIONS_PATH
from rlmech.rollout import Rollout
from rlmech.signals import Entropy, Hidden, LogProb, Signal, SignalValues
from rlmech.utils.logging import create_progress_bar

CLAIM_ACTIVATIONS_PATH = "activations/claims"
INTERVENTION_ACTIVATIONS_PATH = "activations/interventions"
ALL_SPLITS = (*PROBE_SPLITS, SYNTHETIC_SPLIT)
TRAINING_SPLITS = ("fit", SYNTHETIC_SPLIT)


def resolve_probe_layers(run: RlfrContext) -> list[Hidden]:
    """Return the hidden-state signals that the probes are fitted on. This loads the base model."""
    return run.get_probe_signals(run.load_policy(run.model))


def cache_claim_activations(run: RlfrContext, inputs: StageInputs) -> list[ActivationRecord]:
    """Write `CLAIM_ACTIVATIONS_PATH` unless it is up to date, and return the labels of its rows."""
    stored_rows = run.stages.run_cached_stage(
        "claim-activations",
        _add_activation_inputs(run, inputs),
        CLAIM_ACTIVATIONS_PATH,
        lambda output_directory: _write_claim_activations(run, output_directory),
    )
    return [
        ActivationRecord(row["pool"], row["group"], row["tags"], [TokenClaim(*fields) for fields in row["claims"]])
        for row in stored_rows
    ]


def _write_claim_activations(run: RlfrContext, output_directory: Path) -> list[dict[str, Any]]:
    """Write each response's hidden states, and return the stored form of its `ActivationRecord`."""
    policy = run.load_policy(run.model)
    layers = resolve_probe_layers(run)
    records: list[ResponseRecord] = read_rows(run.directory / CLAIMS_PATH)
    if generator := _create_statement_generator(run, records):
        synthetic_records = [
            record | {"pool": SYNTHETIC_SPLIT, "ids": policy.encode_text(record["response"])}
            for record in generator.generate_responses()
        ]
        records += run.label_records(synthetic_records)
    stored_rows = []

    def iterate_hidden_states() -> Iterator[Tensor]:
        for split in ALL_SPLITS:
            split_records = [record for record in records if record["pool"] == split]
            rollouts = [policy.restore_rollout(record) for record in split_records]
            baselines: list[Signal] = [] if split in TRAINING_SPLITS else [LogProb(), Entropy()]
            signal_values = policy.iterate_signals(rollouts, [*layers, *baselines])
            for record, rollout, values in zip(split_records, rollouts, signal_values, strict=True):
                claims = []
                for claim in get_decided_claims(record):
                    start, end = rollout.get_token_span(claim["start"], claim["end"])
                    scores = [values[signal][start:end].sum().item() for signal in baselines]
                    claims.append([start, end, claim["label"], claim["domain"], *scores])
                tags = _build_token_tags(rollout, record["claims"])
                stored_rows.append(
                    {"pool": split, "group": get_bootstrap_group(record), "tags": tags, "claims": claims}
                )
                yield _stack_layers(values, layers)

    with create_progress_bar() as bar:
        hidden_states = bar.track(iterate_hidden_states(), len(records), description="Caching response activations")
        ActivationStore.write(output_directory, hidden_states)
    return stored_rows


def load_intervention_records(run: RlfrContext) -> list[InterventionRecord]:
    """Return the labeled interventions, and any synthetic corrections of the claims in the `fit` split."""
    rows: list[InterventionRecord] = read_rows(run.directory / INTERVENTIONS_PATH)
    records: list[ResponseRecord] = read_rows(run.directory / CLAIMS_PATH)
    if not (generator := _create_statement_generator(run, records)):
        return rows
    rows_by_claim = {_get_claim_key(row): row for row in rows if row["pool"] == "fit"}
    corrections = [
        (row, correction)
        for row in rows_by_claim.values()
        for correction in generator.generate_corrections(Claim(**row["claim"]))
    ]
    outcomes = run.labeler.label_outcomes(
        [
            build_intervention_example(records[row["record"]], row["claim"], correction)
            for row, correction in corrections
        ]
    )
    policy = run.load_policy(run.model)
    for (row, (action, text)), outcome in zip(corrections, outcomes, strict=True):
        assert outcome is not None  # a fact table labels every intervention
        ids = [*policy.encode_text(format_intervention(action, text)), policy.end_of_turn_token_id]
        rows.append(row | {"action": action, "text": text, "ids": ids, "outcome": outcome, "pool": SYNTHETIC_SPLIT})
    return sorted(rows, key=_get_claim_key)  # adjacent rows share the forward pass over their prompt


def cache_intervention_activations(run: RlfrContext, inputs: StageInputs, rows: Sequence[InterventionRecord]) -> None:
    """Write the hidden states of `rows` to `INTERVENTION_ACTIVATIONS_PATH`, unless it is up to date."""

    def write_activations(output_directory: Path) -> None:
        policy = run.load_policy(run.model)
        layers = resolve_probe_layers(run)
        rollouts = [
            policy.build_rollout(policy.encode_intervention_prompt(FlaggedClaim(*row["flagged"])), row["ids"])
            for row in rows
        ]
        hidden_states = (_stack_layers(values, layers) for values in policy.iterate_signals(rollouts, layers))
        with create_progress_bar() as bar:
            tracked_states = bar.track(hidden_states, len(rows), description="Caching intervention activations")
            ActivationStore.write(output_directory, tracked_states)

    inputs = _add_activation_inputs(run, inputs)
    run.stages.run_cached_stage("intervention-activations", inputs, INTERVENTION_ACTIVATIONS_PATH, write_activations)


def _add_activation_inputs(run: RlfrContext, inputs: StageInputs) -> StageInputs:
    return inputs | run.settings.probes.model_dump(include={"depths", "table_statements"})


def _create_statement_generator(run: RlfrContext, records: Sequence[ResponseRecord]) -> StatementGenerator | None:
    if run.table is None or not run.settings.probes.table_statements:
        return None
    return StatementGenerator(run.table, [record for record in records if record["pool"] == "fit"], Random(run.seed))


def _get_claim_key(row: InterventionRecord) -> tuple[int, int]:
    return row["record"], row["claim"]["start"]


def _stack_layers(values: SignalValues, layers: Sequence[Hidden]) -> Tensor:
    """Return the hidden states, shape (token_count, layer_count, hidden_size)."""
    return torch.stack([values[layer] for layer in layers], dim=1)


def _build_token_tags(rollout: Rollout, claims: Sequence[ClaimRecord]) -> list[int]:
    tags = np.full(len(rollout.ids), OUTSIDE)
    for claim in claims:
        start, end = rollout.get_token_span(claim["start"], claim["end"])
        tags[start:end] = INSIDE
        tags[start] = BEGIN
    return tags.tolist()
