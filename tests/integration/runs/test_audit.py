import json

import pytest
from typer.testing import CliRunner

from rlmech import load_config
from rlmech.cli import app
from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.runs.audit import audit_rewards


def count_tokens(completion_ids, **kwargs):
    return [float(len(ids)) for ids in completion_ids]


async def match_parity(completion_ids, remainder, **kwargs):
    return [float(ids[0] % 2 == expected) for ids, expected in zip(completion_ids, remainder, strict=True)]


@pytest.fixture
def config_path(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}", "remainder": 0} for n in range(11)])
    (tmp_path / "audit.yaml").write_text(f"""
        model: {tiny_model}
        data: {{source: rows.jsonl}}
        rewards:
          - {{type: "tests.integration.runs.test_audit:match_parity"}}
          - {{type: "tests.integration.runs.test_audit:match_parity", name: "\\e[2J", weight: -1}}
          - {{type: "tests.integration.runs.test_audit:count_tokens", weight: -0.1}}
          - {{type: reasoning_score, layers: [1]}}
        trainer: {{per_device_train_batch_size: 32, num_generations: 8, max_completion_length: 6, report_to: wandb}}
    """)
    return "audit.yaml"


def test_audit_covers_all_reward_types_and_writes_no_files(config_path, tmp_path):
    result = audit_rewards(load_config(config_path), truth_reward="match_parity")
    assert (result["prompts"], result["samples"]) == (11, 8)
    rewards = result["rewards"]
    assert rewards["match_parity"]["auc"] == rewards["match_parity"]["auc_without_length"]
    assert rewards["match_parity"]["auc"] == {"value": 1, "interval": [1, 1]}
    assert rewards["\x1b[2J"]["verdict"] == "favours wrong answers"
    assert rewards["count_tokens"]["length_correlation"]["value"] == pytest.approx(-1)
    assert rewards["count_tokens"]["auc"] == result["shortness"]
    assert 0 < rewards["reasoning_score"]["auc"]["value"] < 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audit.yaml", "rows.jsonl"]


def test_audit_command_suggests_truth_option_without_answers(config_path):
    output = CliRunner().invoke(app, ["audit", config_path, "--prompts", "2"], catch_exceptions=False).stdout
    assert "2 prompts × 8 responses" in output and "--truth" in output
    assert "\\x1b[2J cannot be judged" in output and "\x1b" not in output


def test_audit_command_omits_interval_for_too_few_groups(config_path):
    output = CliRunner().invoke(app, ["audit", config_path, "--prompts", "3", "--truth", "match_parity"]).stdout
    assert "1.00" in output and " to " not in output.partition("shortness alone")[0]
    assert "Raise --prompts" in output


def test_audit_grading_matches_accuracy_reward(tiny_model):
    overrides = [
        f"model={tiny_model}",
        "data.limit=16",
        "data.holdout=0",
        "data.examples=[]",
        "rewards.reasoning_score=null",
    ]
    arguments = ["audit", "quickstart", *overrides, "trainer.max_completion_length=4", "--prompts", "3", "--json"]
    graded = json.loads(CliRunner().invoke(app, arguments).stdout)
    by_reward = json.loads(CliRunner().invoke(app, [*arguments, "--truth=accuracy"]).stdout)
    assert graded == by_reward
    assert graded["accuracy"] is not None


def test_audit_rejects_invalid_arguments_before_loading_model():
    with pytest.raises(UserError, match="Did you mean 'accuracy'"):
        audit_rewards(load_config("quickstart", ["model=missing"]), truth_reward="acuracy")
    with pytest.raises(UserError, match="--prompts must be at least 1"):
        audit_rewards(load_config("quickstart", ["model=missing"]), prompt_count=0)
