from rlmech.config.run import DataConfig
from rlmech.training.dataset import split_rows


def test_split_rows_excludes_holdout_duplicates_from_training():
    rows = [{"prompt": template.format(index), "answer": "1"} for index in range(20) for template in ("Q {}", "q  {} ")]
    problems = split_rows(rows, DataConfig(source="a.csv", holdout=5), needs_answers=True)
    train_ids = {row["prompt"].split()[1] for row in problems.train}
    holdout_ids = {row["prompt"].split()[1] for row in problems.holdout}
    assert (len(train_ids), len(holdout_ids), train_ids & holdout_ids) == (15, 5, set())
