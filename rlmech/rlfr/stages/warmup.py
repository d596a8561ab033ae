"""Supervised fine-tuning on the intervention format. Its data has no new facts, and favors no action."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from rlmech.backends import select_backend
from rlmech.config.rlfr import Action, WarmupConfig
from rlmech.errors import UserError
from rlmech.models.base_model import describe_model
from rlmech.models.loading import get_context_length
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.rlfr.interventions.formatting import FlaggedClaim, format_insertion, format_intervention, parse_intervention
from rlmech.rlfr.policy import InferencePolicy
from rlmech.rlfr.records import ClaimRecord, ResponseRecord, build_flagged_claim
from rlmech.training.base_files import copy_processor_files, needs_saved_embeddings
from rlmech.utils.logging import create_progress_bar

ACTION_WEIGHTS: dict[Action, float] = {"correct": 0.45, "retract": 0.45, "maintain": 0.1}
CONTINUATION_INTERVAL_STEPS = 4


class SftExample(NamedTuple):
    prompt_ids: list[int]
    target_ids: list[int]
    loss_weights: list[float]  # one per target token


def train_warmup_adapter(
    policy: InferencePolicy,
    records: Sequence[ResponseRecord],
    config: WarmupConfig,
    lora: LoraConfig,
    output_directory: Path,
    seed: int,
) -> None:
    """Train an adapter on the labeled `records`, and save it to `output_directory`. This modifies `policy.model`."""
    if not any(claim["label"] == "Supported" for record in records for claim in record["claims"]):
        raise UserError("`rlfr.warmup` needs claims that are labeled Supported, and the `fit` split has none.")
    batches = _generate_batches(policy, records, config, Random(seed))
    torch.manual_seed(seed)
    model = get_peft_model(policy.model, lora)
    select_backend(model, policy.requested_backend)  # the parity check depends on the adapter
    metadata = describe_model(model, policy.metadata.chat_template_kwargs, policy.metadata.stop_strings)
    runner = ModelRunner(model)
    context_length = get_context_length(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, config.learning_rate, weight_decay=0.0)
    scheduler = get_linear_schedule_with_warmup(optimizer, config.steps // 10, config.steps + 1)
    with create_progress_bar() as bar:
        for batch in bar.track(batches, config.steps, description="Warming up"):
            examples = [example for example in batch if len(example.prompt_ids + example.target_ids) <= context_length]
            if examples:
                with runner.use_packed_attention():  # activation checkpointing repeats the forward pass
                    _compute_loss(runner, examples).backward()
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
    model.save_pretrained(output_directory, save_embedding_layers=needs_saved_embeddings(model))
    policy.tokenizer.save_pretrained(output_directory)
    metadata.save(output_directory)
    copy_processor_files(model, output_directory)


def _generate_batches(
    policy: InferencePolicy, records: Sequence[ResponseRecord], config: WarmupConfig, rng: Random
) -> Iterator[list[SftExample]]:
    """Yield the examples of each training step."""
    claims = [(record, claim) for record in records for claim in record["claims"]]
    texts_by_domain: dict[str, list[str]] = {}
    true_claims_by_domain: dict[str, list[tuple[ResponseRecord, ClaimRecord]]] = {}
    for record, claim in claims:
        if claim["label"] == "Supported":
            true_claims_by_domain.setdefault(claim["domain"], []).append((record, claim))
        texts_by_domain.setdefault(claim["domain"], []).append(record["response"][claim["start"] : claim["end"]])
    # Domains are sampled round-robin. Otherwise the domain with the most errors would be underrepresented.
    domains = cycle(true_claims_by_domain.values())
    for step in range(config.steps):
        selected = [rng.choice(next(domains)) for _ in range(config.claims_per_step)]
        examples = []
        for record, claim in selected:
            replacement = rng.choice(texts_by_domain[claim["domain"]])
            examples += _build_action_examples(policy, build_flagged_claim(record, claim), replacement)
        if step % CONTINUATION_INTERVAL_STEPS == 0:
            record, _ = rng.choice(claims)
            examples.append(_build_continuation_example(policy, record, rng))
        yield examples


def _compute_loss(runner: ModelRunner, examples: Sequence[SftExample]) -> Tensor:
    """Return the weighted mean negative log-likelihood of the target tokens."""
    sequences = [example.prompt_ids + example.target_ids for example in examples]
    prompt_lengths = [len(example.prompt_ids) for example in examples]
    log_probs = compute_response_logprobs(runner, sequences, prompt_lengths, 1.0)[0]
    weights = torch.tensor([weight for example in examples for weight in example.loss_weights], device=log_probs.device)
    return -(log_probs * weights).sum() / weights.sum()


def _build_action_examples(policy: InferencePolicy, original: FlaggedClaim, replacement: str) -> list[SftExample]:
    """Replace a true claim by `replacement`, and build an example of each action. The correction restores the claim."""
    sentence = original.sentence[: original.start] + replacement + original.sentence[original.end :]
    prompt_ids = policy.encode_intervention_prompt(
        original._replace(sentence=sentence, end=original.start + len(replacement))
    )
    examples = []
    for action, weight in ACTION_WEIGHTS.items():
        if action == "correct" and sentence == original.sentence:
            continue
        completion = format_intervention(action, original.sentence if action == "correct" else sentence)
        target_ids = [*policy.encode_text(completion), policy.end_of_turn_token_id]
        examples.append(SftExample(prompt_ids, target_ids, [weight] * len(target_ids)))
    return examples


def _build_continuation_example(policy: InferencePolicy, record: ResponseRecord, rng: Random) -> SftExample:
    """Add insertions of loss weight 0 to a response, so the model continues after but does not imitate them."""
    text = record["response"]
    target_ids: list[int] = []
    loss_weights: list[float] = []

    def append_tokens(ids: list[int], weight: float) -> None:
        target_ids.extend(ids)
        loss_weights.extend([weight] * len(ids))

    offset = 0
    for claim in record["claims"]:
        flagged = build_flagged_claim(record, claim)
        sentence_end = len(flagged.preceding_text + flagged.sentence)
        append_tokens(policy.encode_text(text[offset:sentence_end]), 1.0)
        offset = max(offset, sentence_end)
        if rng.random() < 0.5:
            completion = format_intervention(rng.choice(["correct", "retract"]), flagged.sentence)
            if intervention := parse_intervention(completion):
                append_tokens(policy.encode_text(format_insertion(intervention)), 0.0)
    append_tokens(policy.encode_text(text[offset:]), 1.0)
    append_tokens([policy.end_of_turn_token_id], 0.0 if record.get("truncated") else 1.0)
    return SftExample(policy.encode_prompt(record["prompt"]), target_ids, loss_weights)
