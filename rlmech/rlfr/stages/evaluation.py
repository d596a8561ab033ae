"""The eval stage: generates each system's responses to the test prompts, and scores them with the labeler."""

from collections.abc import Callable
from itertools import batched
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rlmech.data.writers import write_rows
from rlmech.distributed.context import DistributedContext
from rlmech.evaluation import EvalSettings, compare, evaluate
from rlmech.rlfr.claims import Intervention
from rlmech.rlfr.context import RlfrContext, build_intervention_example
from rlmech.rlfr.metrics.flagged_set import CandidateRecord, compute_flagged_set_metrics, sample_flagged_set
from rlmech.rlfr.metrics.reduction import (
    bootstrap_reduction,
    export_estimates,
    find_matching_threshold,
    get_unlabeled_mask,
    match_flags,
    retract_above_threshold,
)
from rlmech.rlfr.monitor import Monitor
from rlmech.rlfr.policy import RESPONSE_BATCH_SIZE, InferencePolicy
from rlmech.rlfr.probes import ProbeSet
from rlmech.rlfr.records import FlagRecord, Metrics, ResponseRecord, StageInputs, get_decided_claims
from rlmech.rlfr.splits import get_bootstrap_group
from rlmech.rlfr.stages.cache import read_rows
from rlmech.rlfr.stages.labeling import RESPONSES_PATH
from rlmech.signals import compute_signals
from rlmech.statistics.bootstrap import compute_bootstrap_auc
from rlmech.storage.checkpoints import hash_weight_files
from rlmech.storage.files import DamagedFileError
from rlmech.utils.logging import create_progress_bar

PolicyRole = Literal["base", "start", "trained"]  # "start" is the policy before RL
INITIAL_POLICY_SAMPLE_COUNT = 4  # interventions per flagged claim


class EvaluationResult(NamedTuple):
    metrics: Metrics
    responses: dict[str, list[ResponseRecord]]  # of the "base", "trained" and "monitored" systems


class Evaluator:
    """Evaluates a trained policy against the base model and the controls. Each output is cached in `eval/`.

    Args:
        run: The RLFR run.
        inputs: The inputs of the label stage.
        initial_policy: The model that RL started from.
        trained_policy: The directory of the trained model.
        nll_threshold: The threshold of the control that flags claims by their negative log-likelihood.
    """

    def __init__(
        self, run: RlfrContext, inputs: StageInputs, initial_policy: str, trained_policy: str, nll_threshold: float
    ) -> None:
        self._run = run
        self._probes = ProbeSet(run.directory / "probes")
        self._nll_threshold = nll_threshold
        self._policy_names = {"base": run.model, "start": initial_policy, "trained": trained_policy}
        self._inputs = {role: inputs | {"probes": self._probes.compute_hash()} for role in self._policy_names}
        self._inputs["trained"]["policy"] = hash_weight_files(Path(trained_policy))

    def evaluate_systems(self) -> EvaluationResult:
        """Run every system. The work is ordered by policy, so that each is loaded once."""
        config = self._run.settings.test
        base = self._label_cached_responses("base", "base", self._locate_base_claims)
        trained = self._evaluate_unmonitored("trained")
        monitored = self._evaluate_monitored("monitored", "trained")
        systems = {"RLFR": bootstrap_reduction(base, trained, monitored)}
        (scoring_model_aucs,) = self._cache_rows(
            "probes-reading", "trained", lambda policy: [self._compare_scoring_models(policy, trained)]
        )
        trained_candidates = self._sample_flagged_set("trained", base, max(config.best_of))
        initial_candidates = None
        if config.controls:
            nll_monitored = self._evaluate_monitored("log-probability", "trained", self._nll_threshold)
            systems["RLFR, flagging by log-probability"] = bootstrap_reduction(base, trained, nll_monitored)
            initial = base if self._policy_names["start"] == self._run.model else self._evaluate_unmonitored("start")
            initial_monitored = self._evaluate_monitored("start-monitored", "start")
            systems["Without RL"] = bootstrap_reduction(base, initial, initial_monitored)
            initial_candidates = self._sample_flagged_set("start", base, INITIAL_POLICY_SAMPLE_COUNT)

        flagged_retracted = retract_above_threshold(base, self._probes.classifier.metadata.threshold)
        systems["Retract every flagged claim"] = bootstrap_reduction(base, base, flagged_retracted)
        matching_threshold = find_matching_threshold(base, systems["RLFR"]["net"][0])
        control = bootstrap_reduction(base, base, retract_above_threshold(base, matching_threshold))
        systems["Retract every claim to the same net"] = control
        gains = {name: systems["RLFR"][name] - control[name] for name in ("net", "true_claims_kept")}
        domains = sorted({claim["domain"] for record in base for claim in record["claims"]} - {""})
        metrics = {
            "by_domain": {
                domain: export_estimates(bootstrap_reduction(base, trained, monitored, domain)) for domain in domains
            },
            "probes_reading": scoring_model_aucs,
            "systems": {name: export_estimates(reduction) for name, reduction in systems.items()},
            "gain_on_retracting": export_estimates(gains),
            "interventions": compute_flagged_set_metrics(self._run, base, trained_candidates, initial_candidates),
            "unlabelled_prompts": sum(get_unlabeled_mask(base, trained, monitored)),
        }
        self._run.release_policy()
        if config.word_problems:
            metrics["word_problems"] = self._evaluate_word_problems(config.word_problems)
        return EvaluationResult(metrics, {"base": base, "trained": trained, "monitored": monitored})

    def _cache_rows[T](
        self, name: str, role: PolicyRole, compute_rows: Callable[[InferencePolicy], list[T]], **extra_inputs: Any
    ) -> list[T]:
        """Return the rows of `eval/{name}.jsonl`, computing them with the policy `role` if it is not up to date."""

        def write_output(output_path: Path) -> None:
            rows: list[Any] = compute_rows(self._run.load_policy(self._policy_names[role]))
            write_rows(output_path, rows)

        path = f"eval/{name}.jsonl"
        self._run.stages.run_cached_stage(f"eval-{name}", self._inputs[role] | extra_inputs, path, write_output)
        return read_rows(self._run.directory / path)

    def _label_cached_responses(
        self,
        name: str,
        role: PolicyRole,
        generate_records: Callable[[InferencePolicy], list[ResponseRecord]],
        **extra_inputs: Any,
    ) -> list[ResponseRecord]:
        """Return the responses with their claims and outcomes. They are saved first, so a judge error loses none."""
        records = self._cache_rows(name, role, generate_records, **extra_inputs)
        prompt_count = len(self._run.splits["test"])
        if len(records) != prompt_count:
            path = self._run.directory / "eval" / f"{name}.jsonl"
            raise DamagedFileError(path, f"it has {len(records)} of its {prompt_count} rows")
        records = self._run.label_records(records)
        flags = []
        examples = []
        for record in records:
            for claim, flag in match_flags(record):
                if flag["action"] and flag["text"] is not None:
                    flags.append(flag)
                    examples.append(
                        build_intervention_example(record, claim, Intervention(flag["action"], flag["text"]))
                    )
        for flag, outcome in zip(flags, self._run.labeler.label_outcomes(examples), strict=True):
            flag["outcome"] = outcome
        return records

    def _locate_base_claims(self, policy: InferencePolicy) -> list[ResponseRecord]:
        """Return the label stage's test responses, with every claim that the probes find under `found`."""
        records = [record for record in read_rows(self._run.directory / RESPONSES_PATH) if record["pool"] == "test"]
        rollouts = [policy.restore_rollout(record) for record in records]
        signal_values = policy.iterate_signals(rollouts, self._probes.get_signals())
        for record, rollout, values in zip(records, rollouts, signal_values, strict=True):
            claims = self._probes.claims.find_claims(self._probes.classifier.stack_hidden_states(values))
            record["found"] = [
                FlagRecord(start=rollout.offsets[start], end=rollout.offsets[end], risk=risk)
                for (start, end), risk in claims
            ]
        return records

    def _evaluate_unmonitored(self, role: PolicyRole) -> list[ResponseRecord]:
        return self._label_cached_responses(role, role, lambda policy: self._run.generate_responses(policy, ["test"]))

    def _evaluate_monitored(
        self, name: str, role: PolicyRole, nll_threshold: float | None = None
    ) -> list[ResponseRecord]:
        config = self._run.settings.monitor
        records = self._run.splits["test"]
        prompts = [record["prompt"] for record in records]
        seeds = self._run.derive_seeds("test")[: len(prompts)]

        def generate_records(policy: InferencePolicy) -> list[ResponseRecord]:
            monitor = Monitor(policy, self._probes, config, nll_threshold)
            batch_size = monitor.compute_batch_size(prompts)
            results = []
            with create_progress_bar() as bar:
                for start in bar.track(range(0, len(prompts), batch_size), description="Monitoring batches"):
                    results += monitor.generate_responses(
                        prompts[start : start + batch_size], seeds[start : start + batch_size]
                    )
            return [record | result for record, result in zip(records, results, strict=True)]

        return self._label_cached_responses(name, role, generate_records, monitor=config.model_dump())

    def _sample_flagged_set(
        self, role: PolicyRole, base: list[ResponseRecord], sample_count: int
    ) -> list[CandidateRecord]:
        def sample_rows(policy: InferencePolicy) -> list[CandidateRecord]:
            return sample_flagged_set(
                self._run, policy, self._probes, base, sample_count, compute_scores=role == "trained"
            )

        claim_count = self._run.settings.test.flagged_claims
        return self._cache_rows(f"{role}-interventions", role, sample_rows, claims=claim_count, samples=sample_count)

    def _compare_scoring_models(self, policy: InferencePolicy, records: list[ResponseRecord]) -> Metrics:
        """Return the classifier's AUC on the claims of `records`, on the frozen model's and the policy's states."""
        probe = self._probes.classifier
        rollouts = [policy.restore_rollout(record) for record in records]
        claim_lists = [get_decided_claims(record) for record in records]
        is_false = [claim["label"] == "Not Supported" for claims in claim_lists for claim in claims]
        groups = [get_bootstrap_group(record) for record in records for _ in get_decided_claims(record)]
        aucs = {}
        for name, model in {"frozen": policy.scoring_model, "policy": policy.model}.items():
            signal_values = (
                values
                for batch in batched(rollouts, RESPONSE_BATCH_SIZE, strict=False)
                for values in compute_signals(model, batch, probe.get_signals())
            )
            risks: list[float] = []
            for claims, rollout, values in zip(claim_lists, rollouts, signal_values, strict=True):
                spans = [rollout.get_token_span(claim["start"], claim["end"]) for claim in claims]
                risks += probe.classify_spans(probe.stack_hidden_states(values), spans)[:, 0].tolist()
            aucs[name] = compute_bootstrap_auc(is_false, risks, groups)
        aucs["difference"] = aucs["policy"] - aucs["frozen"]
        return export_estimates(aucs, "auc")

    def _evaluate_word_problems(self, problem_count: int) -> Metrics:
        """Return the accuracy before and after training, on a task that RLFR does not train."""
        dataset = {"benchmarks": ["custom"], "data": "builtin:word-problems", "split": "test", "limit": problem_count}
        sampling = {"max_tokens": 96, "samples": 1, "temperature": 0, "instruction": "", "dtype": self._run.dtype}
        prompting = self._run.metadata.model_dump(include={"chat_template_kwargs", "stop_strings"})
        settings = EvalSettings.model_validate(dataset | sampling | prompting | {"backend": self._run.config.backend})
        directories = []
        for role in ("base", "trained"):
            name = self._policy_names[role]
            directory = self._run.directory / "eval" / f"word-problems-{role}"
            init_kwargs = self._run.get_init_kwargs(name)
            evaluate(
                name, settings, directory, set_aside=True, context=DistributedContext(), model_init_kwargs=init_kwargs
            )
            directories.append(directory)
        (result,) = compare(*directories).values()
        return {"before": result["a"]["accuracy"], "after": result["b"]["accuracy"], "interval": result["interval"]}
