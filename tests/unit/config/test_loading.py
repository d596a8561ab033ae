"""Loading, merging and validation of configs."""

import sys

import pytest

from rlmech.config.composition import RECIPES_DIRECTORY
from rlmech.config.run import load_config
from rlmech.errors import UserError
from rlmech.runs.comparison import describe_changes
from rlmech.runs.resolution import ResolvedConfig


def get_reward_weights(config):
    return {entry["name"]: entry["weight"] for entry in ResolvedConfig(config).to_dict()["rewards"]}


def test_load_config_merges_rewards_by_name(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: quickstart\nrewards: [{type: format, weight: 0.1}]")
    (tmp_path / "child.yaml").write_text(
        "extends: base.yaml\nrewards:\n- {name: accuracy, remove: true}\n- {name: format, boxed: true}\n"
        "- {name: jsd, type: reasoning_score, divergence: jsd}"
    )
    config = load_config(tmp_path / "child.yaml", ["rewards.reasoning_score.weight=0", "lora=null"])
    assert get_reward_weights(config) == {"reasoning_score": 0, "format": 0.1, "jsd": 0.3}
    assert config.lora is None and ResolvedConfig(config).dtype == "float32"
    assert get_reward_weights(load_config("quickstart", ["rewards.reasoning_score=null"])) == {"accuracy": 1}


def test_load_config_accepts_bom_and_crlf(tmp_path):
    text = (RECIPES_DIRECTORY / "quickstart.yaml").read_text()
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert load_config(tmp_path / "a.yaml") == load_config("quickstart")


def test_config_imports_trl_reward_functions_and_factories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_brevity.py").write_text(
        "def brevity(completions: OnlyForTypeCheckers, per=1, **_):\n    return [-len(c) / per for c in completions]"
    )
    entries = "{type: 'my_brevity:brevity', per: 2, weight: 0.05}, "
    entries += "{name: long, type: trl.rewards.get_soft_overlong_punishment"
    resolved = ResolvedConfig(
        load_config("quickstart", [f"rewards=[{entries}, max_completion_len: 4, soft_punish_cache: 2}}]"])
    )
    assert resolved.args.reward_weights == [1, 1, 0.05, 1]
    assert resolved.rewards[2](completions=["four"]) == [-2]
    assert resolved.rewards[3](completion_ids=[[1], [1] * 3]) == [0, -0.5]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modle=x", "Unknown key 'modle'. Did you mean 'model'"),
        ("data.holdot=3", "'data.holdot'. Did you mean 'holdout'"),
        ("trainer.learning_rat=1", "'trainer.learning_rat'. Did you mean 'learning_rate'"),
        ("lora.alpha=3", "Unknown key 'lora.alpha'"),
        ("eval.benchmark=gsm8k", "'eval.benchmark'. Did you mean 'benchmarks'"),
        ("rewards.reasoning_score.wieght=1", "Did you mean 'weight'"),
        ("rewards.reasoning.weight=1", "Did you mean 'reasoning_score'"),
        ("rewards.accuracy.type=acuracy", "Unknown reward 'acuracy'. Did you mean 'accuracy'"),
        ("rewards.accuracy.type=nowhere:f", "Cannot import the reward 'nowhere:f'"),
        ("rewards.accuracy.type=mine.py:f", "such as `my_module:my_function` for my_module.py"),
        ("rewards.accuracy.weight=heavy", "Invalid value for 'rewards.accuracy.weight'"),
        ("rewards.reasoning_score.divergence=kl", "'reverse_kl' or 'jsd'"),
        ("rewards=[{name: other, remove: true}]", "inherits no reward"),
        ("rewards=[{type: format}, {type: format}]", "Two rewards are named 'format'"),
        ("trainer.max_steps=many", "Invalid value for 'trainer.max_steps'"),
        ("trainer.num_generations=5", r"\(32\) must be divisible by `num_generations` \(5\).*per_device"),
        ("trainer.num_generations=0", "must be above 0"),
        ("trainer.loss_type=ppo", "Choose from: grpo"),
        ("trainer.importance_sampling_level=sequence", "averages away"),
        ("trainer.reward_weights=[1,1]", "its own `weight`"),
        ("max_steps", "KEY=VALUE"),
    ],
)
def test_config_rejects_an_invalid_override(override, message):
    with pytest.raises(UserError, match=message):
        ResolvedConfig(load_config("quickstart", [override]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no settings"),
        ("- a", "has no settings"),
        ("model: [", "Cannot read the config"),
        ("model: a\nmodel: b", "duplicate key"),
        ("extends: a.yaml", "extends itself"),
        ("extends: quickstrat", "Did you mean 'quickstart'"),
        ("model: m", "'data' is missing"),
        ("extends: quickstart\nrewards: [accuracy]", "must be a list of mappings"),
    ],
)
def test_load_config_rejects_an_invalid_file(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "a.yaml")


def test_attention_entropy_requires_an_outcome_reward():
    def resolve_config(*overrides):
        return ResolvedConfig(load_config("quickstart", ["rewards.spikes={type: attention_entropy}", *overrides]))

    resolve_config()
    resolve_config("rewards.accuracy=null", "rewards.custom={type: trl.rewards.think_format_reward}")
    for override in ("rewards.accuracy=null", "rewards.accuracy.weight=0", "rewards.accuracy.type=format"):
        with pytest.raises(UserError, match=r"'spikes' .* needs an outcome reward"):
            resolve_config(override)


def test_describe_changes_distinguishes_default_lora_from_no_lora():
    resolved = ResolvedConfig(load_config("quickstart", ["lora=null"]))
    saved = resolved.to_dict() | {"provenance": {"format": 2}}
    values = resolved.get_values()
    assert describe_changes(saved, resolved.config, values) == []
    assert describe_changes(saved, resolved.config, values | {"lora": {}}) == ["lora was None, now {}"]
