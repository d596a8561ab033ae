"""Layouts that other tools write: verl, DAPO, ShareGPT, OpenR1 and pandas."""

import json

import numpy as np
import pandas as pd
import pytest

from rlmech.data.columns import Columns
from rlmech.data.responses import read_responses
from rlmech.data.sources import load_problems, read_records
from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.evaluation.grade import grade_file

USER_TURN, ASSISTANT_TURN = {"role": "user", "content": "3 * 4?"}, {"role": "assistant", "content": "It's 12."}
VERL_ROWS = [
    {
        "data_source": "shop",
        "prompt": [{"role": "system", "content": "Count."}, USER_TURN],
        "reward_model": {"style": "rule", "ground_truth": gold},
        "extra_info": {"index": index, "solution": {"steps": ["add", f"so {gold}"]}},
    }
    for index, gold in enumerate(["12", "021"])
]
FRAME = pd.DataFrame({"prompt": ["a", "b", "c"], "answer": ["025", "1/2", "3"]})


def write_file(path, rows):
    write_rows(path, rows)
    return str(path)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("columns", [None, {"answer": "Reward_Model.ground_truth"}])
def test_load_problems_finds_verl_ground_truth(tmp_path, suffix, columns):
    rows = load_problems(write_file(tmp_path / f"a.{suffix}", VERL_ROWS), columns=columns)
    assert [(row["prompt"], row["answer"]) for row in rows] == [
        (VERL_ROWS[0]["prompt"], gold) for gold in ("12", "021")
    ]
    assert "reward_model" in rows[0]


@pytest.mark.parametrize("flatten", [False, True])
def test_load_problems_reads_verl_rows_exported_by_pandas(tmp_path, flatten):
    frame = pd.read_parquet(write_file(tmp_path / "a.parquet", VERL_ROWS))
    (pd.json_normalize(VERL_ROWS) if flatten else frame).to_csv(tmp_path / "a.csv")
    rows = load_problems(str(tmp_path / "a.csv"))
    assert [(row["prompt"], row["answer"]) for row in rows] == [
        (VERL_ROWS[0]["prompt"], gold) for gold in ("12", "021")
    ]


def test_list_cell_is_rejected_if_numpy_abbreviated_it(tmp_path):
    (record,) = read_responses(write_file(tmp_path / "a.csv", [{"prompt": "Q", "steps": "['a' 'b' ... 'y' 'z']"}]))
    with pytest.raises(UserError, match="must be a list"):
        record.get_response()


def test_answer_column_takes_precedence_over_ground_truth(tmp_path):
    source = write_file(tmp_path / "a.jsonl", [VERL_ROWS[0] | {"answer": "7", "ground_truth": "8"}])
    assert load_problems(source)[0]["answer"] == "7"


def test_dotted_path_selects_any_column(tmp_path):
    source = write_file(tmp_path / "a.jsonl", VERL_ROWS)
    rows = load_problems(source, columns={"prompt": "prompt.-1.content", "answer": "extra_info.solution.steps.1"})
    assert [(row["prompt"], row["answer"]) for row in rows] == [("3 * 4?", "so 12"), ("3 * 4?", "so 021")]
    with pytest.raises(UserError, match=r"no column 'reward_model\.gold'"):
        load_problems(source, columns={"answer": "reward_model.gold"})
    with pytest.raises(UserError, match=r"line 1: .* as in answer=reward_model\.style"):
        load_problems(source, columns={"answer": "reward_model"})


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_grade_file_reads_sharegpt(tmp_path, suffix):
    rows = [
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": text}], "answer": "12"}
        for text in ("The answer is 13.", "The answer is 12.")
    ]
    write_rows(tmp_path / f"a.{suffix}", rows)
    assert grade_file(tmp_path / f"a.{suffix}", tmp_path / "out.jsonl") == {"correct": 1, "wrong": 1, "ungraded": 0}


def test_sharegpt_prompt_has_system_column_and_no_final_turn(tmp_path):
    row = {"system": "S", "conversations": [{"from": "human", "value": "3 * 4?"}, {"from": "gpt", "value": "12"}]}
    (problem,) = load_problems(write_file(tmp_path / "a.jsonl", [row]), require_answer=False)
    assert problem["prompt"] == [{"role": "system", "content": "S"}, USER_TURN]


def test_conversation_joins_text_parts_and_rejects_images(tmp_path):
    parts = [{"type": "text", "text": "3 * "}, {"type": "text", "text": "4?"}]
    rows = [{"messages": [{"role": "user", "content": content}]} for content in (parts, [{"type": "image_url"}])]
    text_record, image_record = read_records(write_file(tmp_path / "a.jsonl", rows), Columns(["messages"]))
    assert text_record.get_prompt() == [USER_TURN]
    with pytest.raises(UserError, match=r"line 2: .* not text"):
        image_record.get_prompt()


@pytest.mark.parametrize(
    ("column", "columns", "turn_count"),
    [("prompt", None, 2), ("messages", None, 1), ("conversations", None, 1), ("messages", {"prompt": "messages"}, 1)],
)
def test_final_assistant_turn_is_prefill_only_in_prompt_column(tmp_path, column, columns, turn_count):
    source = write_file(tmp_path / "a.jsonl", [{column: [USER_TURN, ASSISTANT_TURN], "answer": "12"}])
    assert load_problems(source, columns=columns)[0]["prompt"] == [USER_TURN, ASSISTANT_TURN][:turn_count]


def test_openr1_yields_one_record_per_generation_if_mapped(tmp_path):
    row = {"problem": "3 * 4?", "solution": "s", "answer": "12", "messages": [USER_TURN, ASSISTANT_TURN]}
    row |= {"generations": ["12", "13"], "correctness_math_verify": [True, False]}
    source = write_file(tmp_path / "a.parquet", [row])
    assert [(problem["prompt"], problem["answer"]) for problem in load_problems(source)] == [("3 * 4?", "12")]
    assert [record.get_response() for record in read_responses(source)] == ["It's 12."]
    records = read_responses(source, {"response": "generations"})
    assert [(record.get_response(), record.values["correctness_math_verify"]) for record in records] == [
        ("12", True),
        ("13", False),
    ]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_verl_responses_are_found_without_mapping(tmp_path, suffix):
    source = write_file(tmp_path / f"a.{suffix}", [VERL_ROWS[0] | {"responses": ["a", "b"]}])
    assert [(record.get_response(), record.get_answer()) for record in read_responses(source)] == [
        ("a", "12"),
        ("b", "12"),
    ]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize("row_count", [1, 3])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_load_problems_reads_pandas_orient(tmp_path, orient, row_count, suffix):
    FRAME[:row_count].to_json(tmp_path / f"a.{suffix}", orient=orient)
    rows = load_problems(str(tmp_path / f"a.{suffix}"))
    assert [{name: row[name] for name in FRAME} for row in rows] == FRAME[:row_count].to_dict("records")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_pandas_index_is_kept_in_file_order(tmp_path, orient):
    FRAME.set_axis(["q9", "q10", "q2"]).to_json(tmp_path / "a.json", orient=orient)
    rows = load_problems(str(tmp_path / "a.json"))
    assert [(row["index"], row["prompt"]) for row in rows] == [("q9", "a"), ("q10", "b"), ("q2", "c")]


def test_pandas_values_orient_numbers_its_columns(tmp_path):
    FRAME.to_json(tmp_path / "a.json", orient="values")
    assert load_problems(str(tmp_path / "a.json"), columns={"prompt": "0", "answer": "1"}) == FRAME.to_dict("records")


def test_load_problems_reads_list_per_column(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(FRAME.to_dict("list")))
    assert load_problems(str(tmp_path / "a.json")) == FRAME.to_dict("records")


def test_single_row_of_lists_is_not_transposed(tmp_path):
    source = write_file(tmp_path / "a.jsonl", [{"prompt": [USER_TURN], "answer": ["12"]}])
    assert load_problems(source) == [{"prompt": [USER_TURN], "answer": "12"}]


@pytest.mark.parametrize(("method", "suffix"), [("to_csv", "csv"), ("to_parquet", "parquet"), ("to_excel", "xlsx")])
@pytest.mark.parametrize("frame", [FRAME, FRAME.set_axis([5, 3, 9]), FRAME.set_index("prompt")], ids=range(3))
def test_load_problems_reads_pandas_index_column(tmp_path, frame, method, suffix):
    getattr(frame, method)(tmp_path / f"a.{suffix}")
    rows = load_problems(str(tmp_path / f"a.{suffix}"))
    assert [{name: row[name] for name in FRAME} for row in rows] == FRAME.to_dict("records")


def test_read_responses_splits_numpy_array_in_csv(tmp_path):
    responses = ["It's 12.", 'Say "12".\n' * 20, r"\boxed{12}"]
    pd.DataFrame([{"prompt": "3 * 4?", "responses": np.array(responses, dtype=object)}]).to_csv(tmp_path / "a.csv")
    assert [record.get_response() for record in read_responses(tmp_path / "a.csv")] == responses


def test_load_problems_unwraps_serialized_single_answer(tmp_path):
    golds = [json.dumps([r"\frac{1}{2}"]), repr([r"\sqrt{2}"]), "[1, 2]", '["a", "b"]', "['a"]
    rows = load_problems(write_file(tmp_path / "a.csv", [{"prompt": "a", "answer": gold} for gold in golds]))
    assert [row["answer"] for row in rows] == [r"\frac{1}{2}", r"\sqrt{2}", *golds[2:]]
