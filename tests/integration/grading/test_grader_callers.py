import json
from contextlib import nullcontext

import pytest

from rlmech.evaluation import grade_file
from rlmech.rewards import Accuracy, Format
from rlmech.rollout import Rollout
from tests.helpers.tiny_models import build_tokenizer

TOKENIZER = build_tokenizer()
DEEPLY_NESTED = r"\boxed{" + "-" * 990 + "1" + "}"


def build_rollout(*turns, answer="7", prompt="Add."):
    """Build a rollout whose `turns` alternate between the policy and the environment."""
    turn_ids = [TOKENIZER.encode(turn, add_special_tokens=False) for turn in turns]
    ids = [token for turn in turn_ids for token in turn]
    mask = [index % 2 == 0 for index, turn in enumerate(turn_ids) for _ in turn]
    return Rollout(TOKENIZER.encode("Add."), ids, TOKENIZER, row={"answer": answer, "prompt": prompt}, policy_mask=mask)


def grade_rows(tmp_path, rows, **options):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    grade_file(tmp_path / "in.jsonl", tmp_path / "graded" / "out.jsonl", **options)
    return [json.loads(line) for line in (tmp_path / "graded" / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("reward", [Accuracy(), Format(think=False, boxed=True)], ids=["accuracy", "format"])
def test_reward_scores_only_policy_tokens(reward):
    assert reward.score(build_rollout("Run it.", r"\boxed{7}", "Done."), None) == 0
    assert reward.score(build_rollout(r"\boxed{7}", r"\boxed{8}", "Done."), None) == 1


def test_format_accepts_other_delimiters():
    assert Format().score(build_rollout("[THINK]Add.[/THINK]7"), None) == 1
    assert Format(think=False, boxed=True).score(build_rollout(r"[THINK]\boxed{7}"), None) == 0


def test_accuracy_and_grade_file_agree(tmp_path):
    rows = [
        {"question": "Pick one.", "answer": "J", "response": "I would pick J."},
        {"question": "Pick one.", "answer": "(F)", "response": "The answer is (F) 12 m."},
        {"question": "Pick one.", "answer": "E", "response": "The answer is E or F."},
        {"question": "What is 84 / 4?", "answer": "21", "response": r"\boxed{84/4}"},
        {"question": "Prove it.", "answer": "proof", "response": r"\boxed{proof}"},
    ]
    rollouts = [build_rollout(row["response"], answer=row["answer"], prompt=row["question"]) for row in rows]
    assert Accuracy().score_batch(rollouts, [None] * len(rows)) == [1, 1, 0, 0, None]
    assert [row["correct"] for row in grade_rows(tmp_path, rows)] == [True, True, False, False, None]


def test_grade_file_finds_question(tmp_path):
    restating_row = {"answer": "21", "response": r"\boxed{84/4}"}
    rows = [
        restating_row | {"problem": "What is 84 / 4?", "prompt": "Solve: what is 84 / 4?"},
        {"answer": "21", "response": r"\boxed{21}", "prompt": "Divide. Assistant: <think>\n"},
        restating_row,
    ]
    assert [row["correct"] for row in grade_rows(tmp_path, rows)] == [False, False, True]
    assert grade_rows(tmp_path, [restating_row | {"task": "84 / 4"}], columns={"prompt": "task"})[0]["correct"] is False


def test_accuracy_reports_failed_comparison_and_continues(grader, monkeypatch):
    monkeypatch.setattr(Accuracy, "_grader", grader)
    reward = Accuracy()
    rollouts = [build_rollout(DEEPLY_NESTED), build_rollout(r"\boxed{\sqrt{49}}")]
    assert reward.score_batch(rollouts, [None, None]) == [None, 1]
    assert reward.metrics()["error_rate"] == 0.5


def test_grade_file_reports_failed_comparison(grader, monkeypatch, tmp_path):
    monkeypatch.setattr("rlmech.evaluation.grade.Grader", lambda: nullcontext(grader))
    [row] = grade_rows(tmp_path, [{"answer": "7", "response": DEEPLY_NESTED}])
    assert row["correct"] is None
    assert "RecursionError" in row["grade_note"]
