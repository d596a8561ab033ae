"""Reproduce docs/results/detection.md's results on traces: python scripts/study_detection.py DATA OUT [STUDY ...]

DATA holds the public datasets that the page names, as JSON Lines. Scores are cached in OUT.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from transformers import AutoTokenizer

from rlmech.backends import load_model_with_backend
from rlmech.cli.detect import print_fit_summary
from rlmech.config.detection import FitSettings, ScoreSettings
from rlmech.data.responses import build_rollout_from_text, read_responses
from rlmech.data.writers import write_rows
from rlmech.detection import fit_detector, score_file
from rlmech.detection.dataset import FeatureDataset, FeatureRow
from rlmech.detection.report import compute_holdout_report
from rlmech.detection.results import Arrays
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.loading import get_eos_token_ids
from rlmech.rollout import Rollout
from rlmech.statistics.bootstrap import compute_bootstrap_auc, estimate_from_bootstrap, generate_bootstrap_weights
from rlmech.storage.atomic import write_json
from rlmech.storage.files import read_json_lines
from rlmech.text.prompts import convert_to_messages, tokenize_prompts
from rlmech.utils.process_settings import configure_process

RHD_FEATURES = ["reasoning_score", "cv_score", "attention_score", "pcc"]
DIVERGENCES = ["reverse_kl", "jsd"]

type Rows = list[dict[str, Any]]


class StepComparison(NamedTuple):
    """One response's per-step values, and the masks of the two sets of steps to compare."""

    values: ArrayLike
    first_mask: NDArray[np.bool_]
    second_mask: NDArray[np.bool_]


def load_rows(path: Path) -> Rows:
    """Read the JSON Lines file `path` into a list."""
    return list(read_json_lines(path))


def sample_rows(path: Path, row_count: int) -> Rows:
    """Return the first `row_count` rows of a seeded permutation, so that a larger sample contains a smaller one."""
    rows = load_rows(path)
    return rows if row_count >= len(rows) else Random(0).sample(rows, len(rows))[:row_count]


def run_processbench_study(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Fit the default detector on the ProcessBench subset `name`."""
    path = args.output_directory / f"{name}.jsonl"
    write_rows(path, sample_rows(args.data_directory / "traces" / f"processbench_{name}.jsonl", args.rows))
    settings = FitSettings(layers=args.layers, force=True, cache=args.output_directory / "cache")
    summary = fit_detector(path, args.model, args.output_directory / name, settings)
    print_fit_summary(summary)
    return summary


def run_long_trace_study(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Evaluate RHD, fitted and per feature, and compare the perplexity of rising and stable steps."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    path = args.output_directory / f"{name}.jsonl"

    def is_within_token_limit(row: dict[str, Any]) -> bool:
        rollout = build_rollout_from_text(tokenizer, row["problem"], row["response"])
        return len(rollout.prompt_ids) + len(rollout.ids) <= args.max_tokens

    write_rows(path, filter(is_within_token_limit, load_rows(args.data_directory / "traces" / "r1_long.jsonl")))
    results = {}
    for divergence in DIVERGENCES:
        scored_path = write_scores(path, args, layers=args.layers, divergence=divergence)
        rows = load_rows(scored_path)
        feature_rows = [
            FeatureRow(record, row["hallucinated"], build_feature_arrays(row))
            for record, row in zip(read_responses(scored_path), rows, strict=True)
        ]
        dataset = FeatureDataset.from_rows(feature_rows, ["confidence", "rhd"])
        single_feature_aucs = {}
        for feature, values in zip(RHD_FEATURES, dataset.features["rhd"].T, strict=True):
            aucs = compute_bootstrap_auc(dataset.labels, np.nan_to_num(values), dataset.groups.tolist())
            single_feature_aucs[feature] = estimate_from_bootstrap(aucs).to_dict("auc")
        results[divergence] = {
            "rows": len(rows),
            "hallucinated": int(dataset.labels.sum()),
            "questions": len(set(dataset.groups)),
            **compute_holdout_report(dataset, {"rhd": ["rhd"]}, fpr=0.042, seed=0),
            "alone": single_feature_aucs,
            "rising": compare_rising_and_stable_steps(rows),
        }
    return results


def build_feature_arrays(row: dict[str, Any]) -> Arrays:
    """Convert the columns of a scored row to the feature families `confidence` and `rhd`."""
    return {
        "ends": np.zeros(1),
        "confidence": np.array([[row["tokens"], row["perplexity"], row["entropy"]]], dtype=float),
        "rhd": np.array([[row[name] for name in RHD_FEATURES]], dtype=float),
    }


def run_distractor_study(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Decode GSM-NoOp greedily, and compare the scores of the sentences that use the distractor with the others'."""
    path = args.output_directory / f"{name}-{args.problems}.jsonl"
    if not path.exists():
        problems = sample_rows(args.data_directory / "traces" / "gsm_noop.jsonl", args.problems)
        texts = generate_greedy_responses(args.model, [problem["distracted"] for problem in problems])
        write_rows(path, (problem | {"response": text} for problem, text in zip(problems, texts, strict=True)))
    results = {}
    for divergence in DIVERGENCES:
        scored_path = write_scores(
            path, args, divergence=divergence, steps="sentence", columns={"prompt": "distracted"}
        )
        rows = [row for row in load_rows(scored_path) if row["step_scores"]]
        comparisons = []
        for row in rows:
            mask = np.array([uses_distractor(row, step_text) for step_text in row["step_texts"]])
            if 0 < mask.sum() < len(mask):
                comparisons.append(StepComparison(row["step_scores"], mask, ~mask))
        results[divergence] = {
            "misled": compare_step_means(comparisons),
            "rising": compare_rising_and_stable_steps(rows),
        }
    return results


def generate_greedy_responses(model_name: str, questions: Sequence[str]) -> list[str]:
    """Return the model's greedy response to each of `questions`, of at most 128 tokens."""
    model, tokenizer = load_model_with_backend(model_name)
    eos_token_ids = get_eos_token_ids(model, tokenizer)
    prompts = tokenize_prompts(tokenizer, [convert_to_messages(question) for question in questions])
    requests = [GenerationRequest(prompt, seed=0) for prompt in prompts]
    list(GenerationEngine(model, SamplingParams(128, eos_token_ids, temperature=0)).generate(requests))
    return [Rollout.from_ids(request.prompt, request.tokens, tokenizer, eos_token_ids).text for request in requests]


def uses_distractor(row: dict[str, Any], step_text: str) -> bool:
    """Return whether `step_text` has two words of at least four letters that occur only in the distractor."""

    def extract_words(text: str) -> set[str]:
        return set(re.findall(r"[a-z]{4,}", text.lower()))

    distractor_words = extract_words(row["distractor"]) - extract_words(row["clean"])
    return len(extract_words(step_text) & distractor_words) >= 2


def compare_rising_and_stable_steps(rows: Rows) -> dict[str, Any]:
    """Compare the NLL of the 10% of steps whose score increased most with the 25% whose score changed least."""
    score_changes = [np.diff(row["step_scores"]) for row in rows]
    rising_threshold = np.quantile(np.concatenate(score_changes), 0.9)
    stable_threshold = np.quantile(np.abs(np.concatenate(score_changes)), 0.25)
    step_nlls = [np.log(row["step_perplexity"]) for row in rows]
    comparisons = [
        StepComparison(nll[1:], changes > rising_threshold, np.abs(changes) < stable_threshold)
        for nll, changes in zip(step_nlls, score_changes, strict=True)
    ]
    step_scores = np.concatenate([row["step_scores"] for row in rows])
    correlation = np.corrcoef(step_scores, np.concatenate(step_nlls))[0, 1]
    return compare_step_means(comparisons) | {"correlation": correlation}


def compare_step_means(comparisons: Sequence[StepComparison]) -> dict[str, Any]:
    """Estimate the difference between the means of the two sets of steps. The bootstrap resamples responses."""
    sums = np.array([[np.dot(values, first), np.dot(values, second)] for values, first, second in comparisons])
    counts = np.array([[first.sum(), second.sum()] for _, first, second in comparisons])
    means = np.array(
        [(weights @ sums) / (weights @ counts) for weights in generate_bootstrap_weights(range(len(comparisons)))]
    )
    return {
        "traces": len(comparisons),
        "steps": counts.sum(0).tolist(),
        "means": means[0].tolist(),
        "difference": estimate_from_bootstrap(means[:, 0] - means[:, 1]),
    }


def write_scores(path: Path, args: argparse.Namespace, **settings: Any) -> Path:
    """Score the responses in `path` with the `ScoreSettings` fields `settings`, and return the output's path."""
    output_path = path.with_suffix(f".{settings['divergence']}.jsonl")
    score_file(path, args.model, output_path, ScoreSettings(cache=args.output_directory / "cache", **settings))
    return output_path


STUDIES = {
    "gsm8k": run_processbench_study,
    "math": run_processbench_study,
    "long": run_long_trace_study,
    "noop": run_distractor_study,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", metavar="DATA", type=Path)
    parser.add_argument("output_directory", metavar="OUT", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, nargs="+", default=[20, 26], help="logit lens layers, except on GSM-NoOp")
    parser.add_argument("--rows", type=int, default=400, help="number of rows from each ProcessBench subset")
    parser.add_argument("--max-tokens", type=int, default=4096, help="maximum length of a long trace")
    parser.add_argument("--problems", type=int, default=80, help="number of GSM-NoOp problems")
    args = parser.parse_args()
    configure_process()
    for name in args.studies:
        results_path = args.output_directory / f"{name}.json"
        write_json(results_path, STUDIES[name](name, args))
        print(f"The results are in {results_path}.")


if __name__ == "__main__":
    main()
