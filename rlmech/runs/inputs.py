"""Loads a run's inputs: the model, its tokenizer, and the dataset splits with their prompts built."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlmech.config.run import Config, index_by_key
from rlmech.errors import UserError
from rlmech.models.base_model import find_run_revision
from rlmech.models.loading import get_context_length, load_model, resolve_model
from rlmech.runs import format_1
from rlmech.runs.resolution import ResolvedConfig
from rlmech.text.prompts import (
    PromptBuilder,
    convert_to_messages,
    get_prompt_key,
    insert_examples,
    tokenize_prompts,
    validate_prompt_lengths,
)
from rlmech.training.dataset import DatasetSplits, Rows, load_rows, mix_sources, split_rows
from rlmech.utils.hashing import hash_json
from rlmech.utils.logging import get_logger
from rlmech.utils.secrets import HIDDEN

logger = get_logger(__name__)


@dataclass(frozen=True, kw_only=True)
class PreparedProblems:
    """The data of a run, as the trainer receives it."""

    problems: DatasetSplits
    prompt_hashes: list[str]  # of the training prompts as they were loaded
    format_1_rules: list[str]


@dataclass(frozen=True, kw_only=True)
class RunInputs(PreparedProblems):
    """The loaded model and data of a run."""

    model_name: str  # a Hub id or a directory
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase


def hash_problems(problems: DatasetSplits) -> str:
    """Return the data fingerprint that a run records."""
    return hash_json(problems, sort_keys=False)


def load_inputs(
    resolved: ResolvedConfig, *, shard: bool = False, provenance: Mapping[str, Any] | None = None
) -> RunInputs:
    """Load the data and then the model, so that invalid data is rejected before the slower load.

    Args:
        resolved: The config to run.
        shard: Whether ZeRO-3 partitions the model while it loads.
        provenance: The `provenance` section of the run to resume, if there is one.
    """
    reject_redacted_values(resolved.config)
    rows = load_rows(resolved.config.data, resolved.needs_answers)
    model_name = resolve_model(resolved.config.model)
    options = resolved.load_kwargs
    if provenance and (revision := find_run_revision(Path(resolved.args.output_dir), model_name, options)):
        options["revision"] = revision
    model, tokenizer = load_model(model_name, resolved.dtype, shard=shard, **options)
    prepared = prepare_problems(rows, resolved, tokenizer, get_context_length(model), provenance or {})
    return RunInputs(model_name=model_name, model=model, tokenizer=tokenizer, **vars(prepared))


def prepare_problems(
    rows: Rows,
    resolved: ResolvedConfig,
    tokenizer: PreTrainedTokenizerBase,
    context_length: int,
    provenance: Mapping[str, Any],
) -> PreparedProblems:
    """Split the loaded `rows`, build and validate their prompts, and mix their sources.

    `provenance` is that of the run to resume, and is empty for a new run.
    """
    data = resolved.config.data
    examples = [(example.prompt, example.response) for example in data.examples]
    builder = PromptBuilder(
        tokenizer, data.system_prompt, data.instruction, examples, resolved.args.chat_template_kwargs
    )
    rules = _find_format_1_rules(rows, resolved, builder, provenance)
    for rule in rules:
        logger.info(
            f"This run was started by an earlier rlmech version, so {format_1.RULE_DESCRIPTIONS[rule]}. "
            "A new run does not."
        )
    rows = format_1.apply_row_rules(rows, rules)
    split = split_rows(rows, data, resolved.needs_answers, keep_placeholders="keep_placeholder_golds" in rules)
    problems = _build_prompts(split, builder, rules)
    resolved.tool_set.validate_inputs(tokenizer, [*problems.train, *problems.holdout])
    _validate_problems(rows, split, problems, resolved, tokenizer, context_length)
    problems = problems._replace(train=mix_sources(problems.train, data))
    _validate_row_count(len(problems.train), resolved)
    return PreparedProblems(
        problems=problems,
        prompt_hashes=[hash_json(get_prompt_key(row)) for row in split.train],
        format_1_rules=rules,
    )


def reject_redacted_values(config: Config) -> None:
    """Reject a config that was loaded from a run's config.yaml and still has a placeholder for a secret."""
    for key, value in index_by_key(config.model_dump(mode="json")).items():
        if isinstance(value, str) and HIDDEN in value and key.startswith(("rewards.", "trainer.")):
            raise UserError(f"`{key}` was saved as {HIDDEN}. Give its value as an override, as in {key}=VALUE.")


def _build_prompts(split: DatasetSplits, builder: PromptBuilder, rules: Collection[str]) -> DatasetSplits:
    def build_row(row: dict[str, Any]) -> dict[str, Any]:
        if "template_rendered_prompts" in rules:
            messages = insert_examples(row["prompt"], builder.examples)
            return row | {"prompt": convert_to_messages(messages, builder.system_prompt, builder.instruction)}
        return row | {"prompt": builder.build_prompt(row["prompt"])}

    return DatasetSplits([build_row(row) for row in split.train], [build_row(row) for row in split.holdout])


def _find_format_1_rules(
    rows: Rows, resolved: ResolvedConfig, builder: PromptBuilder, provenance: Mapping[str, Any]
) -> list[str]:
    """Return the rules under which `rows` give the data fingerprint of the run to resume."""
    if provenance.get("format") != 1:
        return provenance.get("format_1_rules", [])
    for rules in format_1.iterate_rule_sets(rows, builder, resolved.needs_answers):
        options = {"keep_placeholders": "keep_placeholder_golds" in rules, "is_quiet": True}
        split = split_rows(
            format_1.apply_row_rules(rows, rules), resolved.config.data, resolved.needs_answers, **options
        )
        if hash_problems(_build_prompts(split, builder, rules)) == provenance["data_fingerprint"]:
            return list(rules)
    return []


def _validate_problems(
    rows: Rows,
    split: DatasetSplits,
    problems: DatasetSplits,
    resolved: ResolvedConfig,
    tokenizer: PreTrainedTokenizerBase,
    context_length: int,
) -> None:
    """Validate `problems`, which are `split` with built prompts. Errors number a prompt by its index in `rows`."""
    args = resolved.args
    prompts = [row["prompt"] for row in (*problems.train, *problems.holdout)]
    template_kwargs = {"tools": resolved.tool_set.tools} if resolved.tool_set.tools else {}
    encoded_prompts = tokenize_prompts(tokenizer, prompts, **template_kwargs | (args.chat_template_kwargs or {}))
    ids_by_row = dict(zip(map(id, (*split.train, *split.holdout)), encoded_prompts, strict=True))
    ids_in_source_order = [ids_by_row.pop(id(row), [0]) for row in rows]  # [0] is a placeholder for an unused row
    validate_prompt_lengths([*ids_in_source_order, *ids_by_row.values()], context_length)
    max_response_length = args.max_completion_length or 0
    limited_count = sum(len(ids) + max_response_length > context_length for ids in encoded_prompts)
    if limited_count:
        logger.warning(
            f"For {limited_count} of {len(prompts)} prompts, the model's context ends responses before "
            f"`{resolved.max_tokens_setting}`."
        )


def _validate_row_count(row_count: int, resolved: ResolvedConfig) -> None:
    prompts_per_batch = resolved.args.generation_batch_size // resolved.args.num_generations
    if row_count < prompts_per_batch:
        source = resolved.config.data.source or "`data.sources`"
        raise UserError(
            f"A generation batch needs {prompts_per_batch} prompts, but {source} leaves {row_count} to train on. "
            "Add rows, or lower `data.holdout` or the batch size."
        )
