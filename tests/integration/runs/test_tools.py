"""Runs whose config names tools, an environment or a rollout function. The model's turns are scripted."""

import json
import sys
from pathlib import Path

import pytest

from rlmech import load_config, train
from rlmech.errors import UserError
from rlmech.runs.audit import audit_rewards
from rlmech.runs.dry_run import check_run
from rlmech.runs.resolution import ResolvedConfig
from rlmech.training.generation import RolloutGenerator
from tests.helpers.run_factory import load_final_weights, read_jsonl
from tests.helpers.tool_runs import save_tool_model, write_tool_run_inputs


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("tool-model"))


@pytest.fixture(autouse=True)
def rendered_prompts(tool_model, tmp_path, monkeypatch):
    """Script a policy that calls `multiply`, in every other row with a wrong factor, and then repeats its result."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    write_tool_run_inputs(tool_model)
    prompts = []

    def generate_scripted_turns(self, prompt_ids, *_):
        turns = []
        for index, text in enumerate(self.tokenizer.batch_decode(prompt_ids)):
            prompts.append(text)
            if "<tool_response>" in text:
                result = text.partition("<tool_response>")[2].split()[0]
                turns.append(f"\\boxed{{{result}}}")
            else:
                call = {"name": "multiply", "arguments": {"a": 6, "b": 7 + index % 2}}
                turns.append(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
        return [self.tokenizer.encode(f"{turn}<|im_end|>", add_special_tokens=False) for turn in turns]

    monkeypatch.setattr(RolloutGenerator, "_generate_with_engine", generate_scripted_turns)
    yield prompts
    sys.modules.pop("run_tools", None)


def load_tool_config(*overrides):
    return load_config("config.yaml", overrides)


def test_train_executes_tool_in_training_and_holdout_and_rejects_a_changed_tool(rendered_prompts):
    overrides = ["tools=[run_tools:multiply]", "rewards.text={type: 'run_tools:ToolText'}"]
    overrides += ["rewards.count={type: 'run_tools:count_tool_tokens', weight: 0}"]
    summary = train(load_tool_config(*overrides))

    module = sys.modules["run_tools"]
    assert module.calls == [(6, 7), (6, 8)] * 3  # the holdout, the training step, and the holdout again
    assert all("The second factor." in prompt for prompt in rendered_prompts)
    assert (summary["holdout"]["before"], summary["holdout"]["after"]) == (0.5, 0.5)
    rollouts = read_jsonl(Path("run/rollouts/step-000001.jsonl"))
    assert [rollout["rewards"]["accuracy"] for rollout in rollouts] == [1, 0]
    assert all(rollout["rewards"]["count"] > 0 for rollout in rollouts)
    assert "<tool_response>\n42\n" in module.masks[0] and "boxed" not in module.masks[0]
    assert read_jsonl(Path("run/metrics.jsonl"))[0]["tools/call_frequency"] == 1
    assert "Tool calls per response" in Path("run/report.html").read_text()
    assert any(weight.any() for name, weight in load_final_weights(Path("run")).items() if "lora_B" in name)

    overrides.append("trainer.max_steps=2")
    with pytest.raises(UserError, match="different run: tools was"):
        train(load_tool_config(*overrides, "tools=null"))
    docstring = module.multiply.__doc__
    module.multiply.__doc__ = docstring.replace("Multiply", "Add")
    with pytest.raises(UserError, match="different run: the tool fingerprint was"):
        train(load_tool_config(*overrides))
    module.multiply.__doc__ = docstring
    assert train(load_tool_config(*overrides))["steps"] == 2


def test_train_and_audit_use_the_reward_of_an_environment(rendered_prompts):
    config = load_tool_config("environment=run_tools:Calculator", "rewards.accuracy=null", "data.holdout=0")
    train(config)
    assert all("Use the calculator." in prompt for prompt in rendered_prompts)
    rollouts = read_jsonl(Path("run/rollouts/step-000001.jsonl"))
    assert [rollout["rewards"] for rollout in rollouts] == [{"Calculator": 1}, {"Calculator": 0}]
    assert "Calculator, mean" in Path("run/report.html").read_text()

    result = audit_rewards(config, 2, "Calculator")
    assert (result["accuracy"], result["rewards"]["Calculator"]["auc"]["value"]) == (0.5, 1)


def test_holdout_and_audit_grade_only_the_policy_tokens_of_a_rollout_function():
    config = load_tool_config("rollout_func=run_tools:generate_fixed_turns")
    assert train(config)["holdout"]["before"] == 1
    assert audit_rewards(config, 1)["accuracy"] == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tools=[run_tools:divide]", "Cannot import 'run_tools:divide' for `tools`"),
        ("tools=[run_tools:calls]", "is not a function or class"),
        ("tools=[run_tools:undocumented]", "'undocumented' needs type hints"),
        ("tools=[run_tools:multiply,run_tools:multiply]", "Two of `tools` are named"),
        ("environment=run_tools:ToolText", "needs a method `reset"),
        ("environment={math: 'run_tools:Calculator'}", "`environment` column is None"),
    ],
)
def test_dry_run_rejects_an_invalid_tool(override, message):
    with pytest.raises(UserError, match=message):
        check_run(ResolvedConfig(load_tool_config(override, "backend=transformers")))


def test_train_rejects_tools_without_template_support(tiny_model):
    with pytest.raises(UserError, match="chat template supports tool calls"):
        train(load_tool_config(f"model={tiny_model}", "tools=[run_tools:multiply]"))
