"""Reproduce docs/results/detection.md's results on factual claims: python scripts/study_pruning.py TABLE OUT

The model completes "The RELATION of SUBJECT is", and the fact table labels the claim. Subjects are assigned to three
splits: one to fit a detector, one to prune, and one to test students that were trained on the kept rows.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from study_detection import Rows, load_rows

from rlmech.backends import load_model_with_backend
from rlmech.cli.detect import print_fit_summary, print_prune_summary
from rlmech.config.detection import FitSettings
from rlmech.data.responses import build_rollout_from_text
from rlmech.data.writers import write_rows
from rlmech.detection import fit_detector, prune_file
from rlmech.detection.features.halluprune import SPIKE_Z_THRESHOLD
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.loading import get_eos_token_ids
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.rlfr.claims import Response
from rlmech.rlfr.labelers.fact_table import Fact, FactTable
from rlmech.rollout import Rollout
from rlmech.signals import HeadEntropy, compute_signals
from rlmech.signals.entropy_spikes import ENTROPY_SIGNAL, SPIKE_RULES, compute_entropy_statistics, get_layer_band
from rlmech.statistics.bootstrap import estimate_from_bootstrap, generate_bootstrap_weights
from rlmech.statistics.intervals import estimate_difference, estimate_mean
from rlmech.storage.atomic import write_json
from rlmech.text.prompts import convert_to_messages, insert_examples
from rlmech.utils.process_settings import configure_process

SYSTEM_PROMPT = "Answer briefly."
QUESTION_TEMPLATE = "What is the {1} of {0}?"
PREFIX_TEMPLATE = "The {1} of {0} is"
# Without few-shot examples, a small model does not stop after one sentence.
FEW_SHOT_FACTS = {("Hamlet", "author"): "Shakespeare", ("Lisbon", "language"): "Portuguese"}
FEW_SHOT_EXAMPLES = [
    (QUESTION_TEMPLATE.format(*fact), f"{PREFIX_TEMPLATE.format(*fact)} {value}.")
    for fact, value in FEW_SHOT_FACTS.items()
]
ENTROPY_WINDOW_SIZE = 8  # the number of tokens before a claim over which the entropy's variance is computed
STUDENT_BATCH_SIZE = 16

type ModelLoader = Callable[[], tuple[Any, Any]]  # returns a model and its tokenizer


def generate_claims(model: Any, tokenizer: Any, table: FactTable, facts: Sequence[Fact], temperature: float) -> Rows:
    """Generate one sentence for each of `facts`. `hallucinated` is None if it is truncated or `table` has no label."""
    facts = sorted(facts, key=lambda fact: fact[1])  # prompts with the same relation share a longer prefix
    eos_token_ids = get_eos_token_ids(model, tokenizer)
    prompts = [
        insert_examples(convert_to_messages(QUESTION_TEMPLATE.format(*fact), SYSTEM_PROMPT), FEW_SHOT_EXAMPLES)
        for fact in facts
    ]
    prefixes = [PREFIX_TEMPLATE.format(*fact) for fact in facts]
    prefills = [build_rollout_from_text(tokenizer, *pair) for pair in zip(prompts, prefixes, strict=True)]
    requests = [GenerationRequest(prefill.prompt_ids + prefill.ids, seed) for seed, prefill in enumerate(prefills)]
    stop_token_ids = [*eos_token_ids, tokenizer.convert_tokens_to_ids(".")]
    list(GenerationEngine(model, SamplingParams(10, stop_token_ids, temperature)).generate(requests))
    rows = []
    for fact, prompt, prefix, request in zip(facts, prompts, prefixes, requests, strict=True):
        text = prefix + Rollout.from_ids(request.prompt, request.tokens, tokenizer, eos_token_ids).text
        claim = next(iter(table.label_claims([Response({"facts": [fact]}, text)])[0]), None)
        label = None
        if claim and not request.truncated:
            label = {"Supported": False, "Not Supported": True}.get(claim.label)
        rows.append(
            {
                "subject": fact[0],
                "relation": fact[1],
                "prompt": prompt,
                "response": text,
                "hallucinated": label,
                "claim_start": claim and claim.start,
            }
        )
    return rows


def estimate_rate(values: Sequence[bool]) -> dict[str, Any]:
    """Return the count and the fraction of true `values`, with the fraction's interval."""
    return {"count": int(sum(values)), "of": len(values), **estimate_mean(values).to_dict()}


def estimate_flag_rates(rows: Rows, flags: Sequence[bool]) -> dict[str, Any]:
    """Return the fractions of true claims and of false claims among `rows` that `flags` marks."""
    flagged_rows = list(zip(rows, flags, strict=True))
    return {
        name: estimate_rate([bool(flag) for row, flag in flagged_rows if row["hallucinated"] is label])
        for name, label in {"true_claims": False, "false_claims": True}.items()
    }


def evaluate_published_rules(model: Any, tokenizer: Any, rows: Rows) -> dict[str, Any]:
    """Evaluate HalluPrune's rules at a fixed threshold, and its entropy ratios between false and true claims."""
    rollouts = [build_rollout_from_text(tokenizer, row["prompt"], row["response"]) for row in rows]
    head_entropy = HeadEntropy(ENTROPY_WINDOW_SIZE)
    all_signal_values = compute_signals(model, rollouts, [ENTROPY_SIGNAL, head_entropy])
    max_rule_scores = []
    window_statistics = []
    for row, rollout, signal_values in zip(rows, rollouts, all_signal_values, strict=True):
        z_scores = compute_entropy_statistics(signal_values, len(rollout.ids)).z_scores
        max_rule_scores.append([compute_scores(z_scores).max() for compute_scores in SPIKE_RULES.values()])
        claim_index = rollout.get_token_span(row["claim_start"], row["claim_start"] + 1).start
        entropy = signal_values[head_entropy][claim_index : claim_index + ENTROPY_WINDOW_SIZE].mean(-1).numpy()
        middle_layer_entropy = entropy[:, get_layer_band(12, 16, z_scores.shape[1])]
        late_layer_entropy = entropy[:, get_layer_band(24, 28, z_scores.shape[1])]
        window_statistics.append([middle_layer_entropy.var(0).mean(), late_layer_entropy.mean()])
    is_false = np.array([row["hallucinated"] for row in rows])
    values = np.array(window_statistics)
    ratios = np.array(
        [
            np.average(values, 0, weights * is_false) / np.average(values, 0, weights * ~is_false)
            for weights in generate_bootstrap_weights([row["subject"] for row in rows])
        ]
    )
    return {
        "rules": {
            name: estimate_flag_rates(rows, scores > SPIKE_Z_THRESHOLD)
            for name, scores in zip(SPIKE_RULES, np.array(max_rule_scores).T, strict=True)
        },
        "variance_ratio_12_16": estimate_from_bootstrap(ratios[:, 0]),
        "entropy_ratio_24_28": estimate_from_bootstrap(ratios[:, 1]),
    }


def train_student(model_name: str, rows: Rows) -> tuple[Any, Any]:
    """Train a new LoRA adapter on `rows` for two epochs, and return the model and its tokenizer."""
    model, tokenizer = load_model_with_backend(model_name)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-4)
    rollouts = [build_rollout_from_text(tokenizer, row["prompt"], row["response"]) for row in rows]
    shuffled_rollouts = [rollout for epoch in range(2) for rollout in Random(epoch).sample(rollouts, len(rollouts))]
    for offset in range(0, len(shuffled_rollouts), STUDENT_BATCH_SIZE):
        batch = shuffled_rollouts[offset : offset + STUDENT_BATCH_SIZE]
        sequences = [rollout.prompt_ids + rollout.ids for rollout in batch]
        prompt_lengths = [len(rollout.prompt_ids) for rollout in batch]
        loss = -compute_response_logprobs(ModelRunner(model), sequences, prompt_lengths, 1.0)[0].mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("output_directory", metavar="OUT", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--subjects", type=int, nargs=3, default=[800, 500, 250], metavar=("FIT", "PRUNE", "TEST"))
    args = parser.parse_args()
    configure_process()
    output_directory = args.output_directory
    table = FactTable.load(args.table)
    load_teacher = partial(load_model_with_backend, args.model)
    subjects = iter(Random(0).sample(table.group_by_subject(), sum(args.subjects)))
    fit_facts, prune_facts, test_facts = (
        [fact for _ in range(subject_count) for fact in next(subjects)] for subject_count in args.subjects
    )

    def load_or_generate_claims(name: str, loader: ModelLoader, facts: Sequence[Fact], temperature: float) -> Rows:
        path = output_directory / f"{name}-{len(facts)}.jsonl"
        if not path.exists():
            write_rows(path, generate_claims(*loader(), table, facts, temperature))
        return load_rows(path)

    labeled_rows = {}
    for split, facts in {"fit": fit_facts, "prune": prune_facts}.items():
        rows = load_or_generate_claims(f"claims-to-{split}", load_teacher, facts, 0.7)
        labeled_rows[split] = [row for row in rows if row["hallucinated"] is not None]
        write_rows(output_directory / f"{split}.jsonl", labeled_rows[split])

    detector_directory = output_directory / "detector"
    settings = FitSettings(group="subject", layers=[20, 26], force=True)
    fit_summary = fit_detector(output_directory / "fit.jsonl", args.model, detector_directory, settings)
    print_fit_summary(fit_summary)
    prune_summary = prune_file(output_directory / "prune.jsonl", [detector_directory], output_directory / "pruned")
    print_prune_summary(prune_summary)
    kept_rows = load_rows(output_directory / "pruned/kept.jsonl")
    removed_rows = load_rows(output_directory / "pruned/removed.jsonl")
    is_removed = [False] * len(kept_rows) + [True] * len(removed_rows)
    results = {
        "fit": fit_summary,
        "prune": prune_summary,
        "removed": estimate_flag_rates(kept_rows + removed_rows, is_removed),
        "published": evaluate_published_rules(*load_teacher(), labeled_rows["prune"]),
    }

    loaders = {
        "teacher": load_teacher,
        "pruned": partial(train_student, args.model, kept_rows),
        "random": partial(train_student, args.model, Random(0).sample(labeled_rows["prune"], len(kept_rows))),
    }
    is_correct = {
        name: [row["hallucinated"] is False for row in load_or_generate_claims(name, loader, test_facts, 0)]
        for name, loader in loaders.items()
    }
    differences = np.subtract(is_correct["pruned"], is_correct["random"], dtype=float).tolist()
    results["students"] = {name: estimate_rate(values) for name, values in is_correct.items()}
    results["students"]["pruned_minus_random"] = estimate_difference(differences)
    results_path = output_directory / "facts.json"
    write_json(results_path, results)
    print(f"The results are in {results_path}.")


if __name__ == "__main__":
    main()
