from collections import Counter

import pytest

from rlmech.config.run import DataConfig
from rlmech.config.validation import validate_config
from rlmech.errors import UserError
from rlmech.training.dataset import load_rows, mix_sources, split_rows


@pytest.fixture(autouse=True)
def source_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("prompt,answer,source\n" + "".join(f"task {n},{n},web\n" for n in range(12)))
    (tmp_path / "b.csv").write_text("text,gold,level\n" + "".join(f"TASK  {n},{n},1\n" for n in range(6, 46)))


def build_data(a=None, b=None, **options):
    columns = {"prompt": "text", "answer": "gold"}
    sources = {"a": {"source": "a.csv", **(a or {})}, "b": {"source": "b.csv", "columns": columns, **(b or {})}}
    return validate_config(DataConfig, {"sources": sources, **options}, "data")


def test_load_rows_applies_the_options_of_each_source():
    rows = load_rows(build_data(a={"limit": 1}, b={"limit": 1}), needs_answers=True)
    assert rows == [
        {"prompt": "task 0", "answer": "0", "source": "a", "original_source": "web", "level": None},
        {"prompt": "TASK  6", "answer": "6", "source": "b", "original_source": None, "level": "1"},
    ]


def test_mix_sources_samples_in_proportion_to_weights_and_keeps_every_row():
    data = build_data(a={"weight": 3})
    rows = load_rows(data, needs_answers=True)
    mixture = mix_sources(rows, data)
    assert Counter(row["source"] for row in mixture) == {"a": 120, "b": 40}
    assert Counter(Counter(row["prompt"] for row in mixture).values()) == {10: 12, 1: 40}
    reordered = DataConfig(sources=dict(reversed(data.sources.items())))
    assert mix_sources(load_rows(reordered, needs_answers=True), reordered) == mixture


def test_mix_sources_limits_the_epoch_for_a_tiny_weight():
    data = build_data(b={"weight": 1e-9})
    assert Counter(row["source"] for row in mix_sources(load_rows(data, True), data)) == {"a": 520, "b": 1}


def test_split_rows_holds_out_from_each_source_without_duplicates_in_any():
    data = build_data(a={"holdout": 10}, holdout=30)
    train, holdout = split_rows(load_rows(data, needs_answers=False), data, needs_answers=False)
    assert Counter(row["source"] for row in holdout) == {"a": 10, "b": 30}
    holdout_answers = {row["answer"] for row in holdout}  # duplicate prompts have the same answer
    assert len(holdout_answers) == 40
    assert {row["answer"] for row in train} == set(map(str, range(46))) - holdout_answers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "a.csv"}, "Remove `data.source`"),
        ({"limit": 3}, "Remove `data.limit`"),
        ({"a": {"weight": 0}}, "data.sources.a.weight"),
        ({"a": {"wieght": 1}}, "data.sources.a.wieght"),
        ({"sources": [{"source": "a.csv"}]}, "expected a mapping from names to sources"),
        ({"sources": {"a": None}}, "'data.source' is missing"),
        ({"holdout": 13}, "`data.sources.a.holdout` is 13"),
        ({"a": {"holdout": 12}}, "`data.sources.a` leaves no row"),
    ],
)
def test_invalid_sources_are_rejected_by_name(options, message):
    with pytest.raises(UserError, match=message):
        data = build_data(**options)
        mix_sources(split_rows(load_rows(data, False), data, False).train, data)
