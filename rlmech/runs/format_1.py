"""The data preprocessing rules of format 1 that differ from the current ones, so that its runs resume unchanged."""

from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any

from rlmech.config.interpolation import map_scalars
from rlmech.grading.gold import extract_gold, parse_gold
from rlmech.text.prompts import PromptBuilder, convert_to_messages, has_prefill

Rows = list[dict[str, Any]]

RULE_DESCRIPTIONS = {
    "keep_placeholder_golds": "it keeps the rows whose answer is a placeholder such as `proof`",
    "drop_prefills": "it drops a prompt's final assistant turn",
    "template_rendered_prompts": "it applies the chat template to prompts that already have it",
    "drop_answers": "it does not read answers from `ground_truth`",
    "normalize_newlines": "it reads CRLF in a cell as LF",
}


def apply_row_rules(rows: Rows, rules: Collection[str]) -> Rows:
    """Return `rows` as they were loaded under `rules`."""
    if "drop_prefills" in rules:
        rows = [
            row | {"prompt": row["prompt"][:-1]} if has_prefill(convert_to_messages(row["prompt"])) else row
            for row in rows
        ]
    if "drop_answers" in rules:
        rows = [row | {"answer": None} for row in rows]
    if "normalize_newlines" in rules:
        rows = map_scalars(rows, lambda _, value: value.replace("\r\n", "\n") if isinstance(value, str) else value)
    return rows


def iterate_rule_sets(rows: Rows, builder: PromptBuilder, needs_answers: bool) -> Iterator[tuple[str, ...]]:
    """Yield each non-empty combination of the rules that affect `rows`."""
    rules = [rule for rule in ("drop_prefills", "normalize_newlines") if apply_row_rules(rows, [rule]) != rows]
    if not needs_answers:
        rules.append("drop_answers")
    elif any(parse_gold(row["answer"]) != extract_gold(row["answer"]) for row in rows):
        rules.append("keep_placeholder_golds")
    if any(builder.is_rendered(row["prompt"]) for row in rows):
        rules.append("template_rendered_prompts")
    for rule_count in range(len(rules), 0, -1):
        yield from combinations(rules, rule_count)
