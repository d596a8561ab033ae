"""Builds the prompts of an RLFR run, in splits that have no subject in common."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from random import Random
from statistics import median

from rlmech.config.run import FewShotExample
from rlmech.errors import UserError
from rlmech.rlfr.labelers.fact_table import FactTable, normalize_case_and_accents
from rlmech.rlfr.records import Fact, ResponseRecord
from rlmech.text.prompts import get_prompt_key
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

Splits = dict[str, list[ResponseRecord]]


def format_question(facts: Sequence[Fact], as_list: bool = True) -> str:
    """Return a prompt that asks for `facts`, as one list, which is shorter, or as one sentence per fact.

    >>> format_question([("Lyon", "country"), ("Lima", "country"), ("Lima", "language")])
    'State the country of Lyon, Lima; the language of Lima.'
    """
    if not as_list:
        return " ".join(format_question([fact]) for fact in facts)
    clauses = [
        f"the {relation} of {', '.join(subject for subject, _ in group)}"
        for relation, group in groupby(facts, key=lambda fact: fact[1])
    ]
    return f"State {'; '.join(clauses)}."


def build_table_examples(table: FactTable, facts_per_prompt: int, example_count: int) -> list[FewShotExample]:
    """Build few-shot examples from the first subjects of `table`, each about a different relation."""
    facts_by_relation: dict[str, list[Fact]] = {}
    for group in _group_facts(table.group_by_subject(), facts_per_prompt):
        for facts in group:
            _, relation = facts[0]
            facts_by_relation.setdefault(relation, facts)
    as_list = _has_short_subjects(table)
    return [
        FewShotExample(prompt=format_question(facts, as_list), response=table.format_statements(facts))
        for facts in list(facts_by_relation.values())[:example_count]
    ]


def split_facts(
    table: FactTable, facts_per_prompt: int, split_sizes: Mapping[str, int], examples: Sequence[FewShotExample]
) -> Splits:
    """Build each split's prompts from `table`. A subject that `examples` mention is in no split."""
    example_text = normalize_case_and_accents(" ".join(example.prompt for example in examples))
    facts_by_subject = [
        facts
        for facts in table.group_by_subject()
        if not _contains_name(example_text, normalize_case_and_accents(_get_subject(facts)))
    ]
    rng = Random(0)
    rng.shuffle(facts_by_subject)
    groups = _group_facts(facts_by_subject, facts_per_prompt)
    rng.shuffle(groups)
    as_list = _has_short_subjects(table)
    record_groups = [
        [ResponseRecord(prompt=format_question(facts, as_list), facts=facts) for facts in group] for group in groups
    ]
    return assign_splits(record_groups, split_sizes)


def _get_subject(facts: Sequence[Fact]) -> str:
    subject, _ = facts[0]
    return subject


def _has_short_subjects(table: FactTable) -> bool:
    """Return whether the median subject is one word. With longer ones, a small model only copies a list prompt."""
    return median(len(_get_subject(facts).split()) for facts in table.group_by_subject()) == 1


def _contains_name(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _group_facts(facts_by_subject: Sequence[list[Fact]], group_size: int) -> list[list[list[Fact]]]:
    """Return a group of prompts for every `group_size` subjects. Where possible, a prompt has one relation of them all.

    Claims about a single subject have correlated labels, so they would be less informative for the probes.
    """
    ordered = sorted(facts_by_subject, key=lambda facts: sorted(relation for _, relation in facts))
    groups = []
    for start in range(0, len(ordered) - group_size + 1, group_size):
        facts = [fact for subject_facts in ordered[start : start + group_size] for fact in subject_facts]
        facts.sort(key=lambda fact: fact[1])
        prompt_count = len(facts) // group_size
        boundaries = [len(facts) * index // prompt_count for index in range(prompt_count + 1)]
        groups.append([facts[lower:upper] for lower, upper in pairwise(boundaries)])
    return groups


def get_bootstrap_group(record: ResponseRecord) -> str:
    """Return the key of the resampling unit: the prompts about one set of subjects, or else the rows of one prompt."""
    return min(subject for subject, _ in record["facts"]) if "facts" in record else get_prompt_key(record)


def split_prompts(records: Sequence[ResponseRecord], split_sizes: Mapping[str, int]) -> Splits:
    """Assign `records` to splits. Records with the same prompt are in the same split."""
    records_by_prompt: dict[str, list[ResponseRecord]] = {}
    for record in records:
        records_by_prompt.setdefault(get_prompt_key(record), []).append(record)
    groups = list(records_by_prompt.values())
    return assign_splits(Random(0).sample(groups, len(groups)), split_sizes)


def assign_splits[T](groups: Sequence[list[T]], split_sizes: Mapping[str, int]) -> dict[str, list[T]]:
    """Assign entire groups to each split, in order. With too few rows, every split shrinks in proportion."""
    minimum_group_count = 3 * len(split_sizes)
    if len(groups) < minimum_group_count:
        raise UserError(
            f"The data has {len(groups)} distinct prompts or groups of subjects. "
            f"RLFR needs at least {minimum_group_count}, and many more to fit accurate probes."
        )
    scale = min(1, sum(map(len, groups)) / sum(split_sizes.values()))
    if scale < 1:
        logger.warning("The data has %.0f%% of the rows in `rlfr.prompts`, so each split is scaled down.", 100 * scale)
    splits: dict[str, list[T]] = {}
    remaining = list(reversed(groups))
    for name, size in split_sizes.items():
        split = splits[name] = []
        later_split_count = len(split_sizes) - len(splits)
        while len(split) < max(1, int(size * scale)) and len(remaining) > later_split_count:
            split += remaining.pop()
    return splits
