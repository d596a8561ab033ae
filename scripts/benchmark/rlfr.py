"""Benchmarks of the monitor's overhead and of the probe reward, on a finished run or with random probes."""

from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.rlfr.claims import Claim, Intervention, InterventionExample, Response
from rlmech.rlfr.interventions.formatting import FlaggedClaim, format_intervention
from rlmech.rlfr.labelers.judge_questions import build_outcome_question
from rlmech.rlfr.monitor import Monitor
from rlmech.rlfr.policy import InferencePolicy
from rlmech.rlfr.probes import ProbeSet
from rlmech.rlfr.stages.cache import read_rows
from rlmech.text.prompts import Prompt, tokenize_prompts
from rlmech.text.steps import find_sentence_starts

from . import workload
from .options import Options
from .random_probes import create_random_run
from .report import Result
from .timing import measure_repeatedly

INTERVENTIONS = 16
VERDICT_TOKENS = 32  # a very short reason and a label


def prepare_run(options: Options) -> str:
    return options.run or str(create_random_run(options))


def _load_policy(options: Options, frozen: bool = True) -> tuple[InferencePolicy, ProbeSet]:
    """Load the policy and probes of `options.run`, or random ones whose responses have `options.tokens` tokens."""
    directory = Path(prepare_run(options))
    probes = ProbeSet(directory)
    probes.classifier.metadata.threshold = 1
    policy = InferencePolicy(str(directory), options.dtype, probes.metadata)
    if not options.run:
        policy.stop_ids, probes.metadata.responses.max_tokens = [], options.tokens
    if frozen:
        policy.load_scoring_model(probes.classifier.metadata.model)
    return policy, probes


def _build_prompts(policy: InferencePolicy, options: Options) -> list[Prompt]:
    if not options.run:
        return workload.build_prompts(policy.tokenizer, options.prompts)
    records = read_rows(Path(options.run, "labels/claims.jsonl"))
    return [record["prompt"] for record in islice(cycle(records), options.prompts)]


def _generate_responses(policy: InferencePolicy, prompts: list[Prompt]) -> list[GenerationRequest]:
    rows = [GenerationRequest(policy.encode_prompt(prompt), seed) for seed, prompt in enumerate(prompts)]
    list(policy.response_engine.generate(rows))
    return rows


def measure_monitor(implementation: str, options: Options) -> Result:
    policy, probes = _load_policy(options, frozen=implementation == "frozen")
    prompts = _build_prompts(policy, options)
    if implementation != "sampler":
        monitor = Monitor(policy, probes, probes.metadata.monitor)
        return measure_repeatedly(
            lambda: monitor.generate_responses(prompts, range(len(prompts))), policy.model, options
        )
    rows: list[GenerationRequest] = []
    measurement = measure_repeatedly(lambda: rows.extend(_generate_responses(policy, prompts)), policy.model, options)
    rollouts = [policy.build_rollout(row.prompt, row.tokens) for row in rows[: len(prompts)]]
    tokens, sentences = sum(len(r.ids) for r in rollouts), sum(1 + len(find_sentence_starts(r.text)) for r in rollouts)
    return measurement | {
        "notes": [f"{tokens} tokens in {sentences} sentences; probes at {probes.classifier.metadata.layers}"]
    }


def check_monitor(options: Options) -> str:
    """Check that the monitor changes no response. It uses float32, because batching changes half-precision samples."""
    options = replace(options, dtype="float32", prompts=2, tokens=min(32, options.tokens))
    policy, probes = _load_policy(options)
    prompts = _build_prompts(policy, options)
    watched = Monitor(policy, probes, probes.metadata.monitor).generate_responses(prompts, range(len(prompts)))
    plain = [
        "".join(policy.build_rollout(row.prompt, row.tokens).token_texts)
        for row in _generate_responses(policy, prompts)
    ]
    assert [(result["response"], result["flags"]) for result in watched] == [(text, []) for text in plain]
    return "the monitor flags nothing, and gives the sampler's responses"


def _build_interventions(
    policy: InferencePolicy, options: Options
) -> list[tuple[InterventionExample, FlaggedClaim, list[int]]]:
    """Return each intervention as the judge's example, the flagged claim and the policy's token ids."""
    if options.run:
        records, rows = (read_rows(Path(options.run, f"labels/{name}.jsonl")) for name in ("claims", "interventions"))
        chosen = [(records[row["record"]], row) for row in rows if row["action"] != "maintain"][:INTERVENTIONS]
    else:
        chosen = [_build_synthetic_rows(policy, problem) for problem in workload.get_problems()[:INTERVENTIONS]]
    return [
        (
            InterventionExample(
                Response(record, record["response"]), Claim(**row["claim"]), Intervention(row["action"], row["text"])
            ),
            FlaggedClaim(*row["flagged"]),
            row["ids"],
        )
        for record, row in chosen
    ]


def _build_synthetic_rows(policy: InferencePolicy, problem: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return one row in the layout of a run's claims, and one in that of its interventions."""
    response, fixed = "The answer is 99.", f"The answer is {problem['answer']}."
    return {"prompt": problem["prompt"], "response": response}, {
        "claim": {"start": 14, "end": 16, "label": "Not Supported"},
        "flagged": FlaggedClaim.from_response(problem["prompt"], response, 14, 16),
        "action": "correct",
        "text": fixed,
        "ids": [*policy.encode_text(format_intervention("correct", fixed)), policy.end_of_turn_token_id],
    }


def measure_reward(implementation: str, options: Options) -> Result:
    policy, probes = _load_policy(options)
    cases, flags, ids = zip(*_build_interventions(policy, options), strict=True)
    if implementation == "judge":
        prompt_ids = tokenize_prompts(
            policy.tokenizer, [build_outcome_question(case).build_request()["messages"] for case in cases]
        )
        judge = GenerationEngine(policy.scoring_model, SamplingParams(VERDICT_TOKENS, []))
        return measure_repeatedly(
            lambda: list(judge.generate(map(GenerationRequest, prompt_ids, range(len(prompt_ids)), strict=True))),
            policy.model,
            options,
        )
    actions = [case.intervention.action for case in cases]
    replies = list(map(policy.build_rollout, map(policy.encode_intervention_prompt, flags), ids, strict=True))

    def grade_interventions() -> list[float]:
        return list(
            map(
                probes.score_intervention,
                actions,
                flags,
                replies,
                policy.compute_signals(replies, probes.get_signals()),
                strict=True,
            )
        )

    return measure_repeatedly(grade_interventions, policy.model, options)
