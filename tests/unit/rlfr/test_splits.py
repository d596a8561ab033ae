from itertools import combinations

import pytest

from rlmech.errors import UserError
from rlmech.rlfr.labelers.fact_table import FactTable
from rlmech.rlfr.splits import build_table_examples, split_facts, split_prompts
from tests.helpers.toy_fact_model import FACTS


def test_split_facts_keeps_subjects_disjoint_across_splits_and_examples():
    table = FactTable(FACTS)
    sizes = {"test": 30, "calibration": 30, "fit": 90, "train": 30}
    examples = build_table_examples(table, 3, 2)
    splits = split_facts(table, 3, sizes, examples)
    subjects = [{subject for row in rows for subject, _ in row["facts"]} for rows in splits.values()]
    assert all(subjects)
    assert all(a.isdisjoint(b) for a, b in combinations(subjects, 2))
    assert not any(subject in example.prompt for example in examples for split in subjects for subject in split)
    assert len(splits["fit"]) > 2 * len(splits["test"])


def test_split_prompts_keeps_duplicate_prompts_in_one_split():
    rows = [{"prompt": case(f"Who is {n}?")} for n in range(30) for case in (str.lower, str.upper)]
    splits = split_prompts(rows, {"test": 20, "fit": 40})
    assert {row["prompt"].lower() for row in splits["test"]}.isdisjoint(row["prompt"].lower() for row in splits["fit"])
    with pytest.raises(UserError, match="2 distinct prompts"):
        split_prompts(rows[:4], {"test": 20, "fit": 40})
