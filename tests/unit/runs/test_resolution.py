import json
import sys

import pytest
import yaml

from rlmech import load_config
from rlmech.errors import UserError
from rlmech.runs.resolution import ResolvedConfig


@pytest.mark.parametrize(
    ("extra", "setting"),
    [("vllm", "use_vllm=true"), ("wandb", "report_to=wandb"), ("deepspeed", "deepspeed={zero_optimization: {}}")],
)
def test_resolved_config_reports_missing_extra(monkeypatch, extra, setting):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(UserError, match=rf"^This needs .*pip install '\.\[{extra}\]'"):
        ResolvedConfig(load_config("quickstart", [f"trainer.{setting}"]))


@pytest.mark.parametrize("model", ["r1-distill-1.5b", "qwen2.5-1.5b"])
def test_grpo_r_recipe_differs_from_baseline_only_in_reward_shaping(model):
    baseline = load_config(f"grpo-{model}", ["trainer.output_dir=x"])
    shaped = load_config(f"grpo-r-{model}", ["trainer.output_dir=x"])
    assert shaped.rewards.pop()["type"] == "reasoning_score"
    assert shaped == baseline


def test_dry_run_reports_batch_sizes_and_memory_estimate(tmp_path):
    model_config = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
    model_config |= {
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "model_type": "qwen2",
    }
    (tmp_path / "config.json").write_text(json.dumps(model_config))

    def format_dry_run(device_count, *overrides):
        return ResolvedConfig(load_config("grpo-r-qwen2.5-1.5b", [f"model={tmp_path}", *overrides])).format_dry_run(
            device_count
        )

    text = format_dry_run(8, "lora=null")
    assert yaml.safe_load(text)["data"]["limit"] == 2000
    assert "2 per device × 8 accumulated × 8 devices = 128 responses" in text and "8 prompts × 16 samples" in text
    gib_by_strategy = {line[1:20].strip(): line[20:].split() for line in text.splitlines() if line.startswith("#   ")}
    assert "1,543,714,304 weights" in text  # so 5.75 GiB in float32, and as much again for the frozen model
    assert (gib_by_strategy["DDP"][:2], gib_by_strategy["ZeRO-2"][:2]) == (["11.5", "17.3"], ["5.8", "2.9"])
    assert (
        float(gib_by_strategy["ZeRO-3, offload"][-1])
        < float(gib_by_strategy["ZeRO-3"][-1])
        < float(gib_by_strategy["ZeRO-2"][-1])
    )
    assert "of which 18,464,768 train" in format_dry_run(1)
    assert "Memory is not estimated" in format_dry_run(1, f"model={tmp_path / 'missing'}")
    with pytest.raises(UserError, match="On 3 devices a generation batch has 32 responses"):
        format_dry_run(3, "trainer.generation_batch_size=32")
