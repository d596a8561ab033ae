"""The memory estimate for a colocated vLLM engine, and the recipes' settings for it."""

import pytest
import torch
import transformers

from rlmech import load_config
from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.errors import UserError
from rlmech.training.vllm_memory import compute_memory_fraction

H100_BYTES = 81_559 * 2**20


def test_memory_fraction_of_gemma_3_12b_fits_the_recipe():
    shape = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "sliding_window": 1024}
    config = transformers.Gemma3TextConfig(**shape, num_attention_heads=16, num_key_value_heads=8, head_dim=256)
    with torch.device("meta"):
        model = transformers.Gemma3ForCausalLM(config)
    recipe = load_rlfr_config("rlfr-gemma-3-12b").trainer
    fraction = compute_memory_fraction(model, recipe["vllm_max_model_length"], 1, H100_BYTES)
    # 21.9 GiB of weights, 4 of workspace, and 8 KiB for each of 8 × 8,192 + 40 × 5,120 cached tokens, of 79.6 GiB
    assert 0.3 < fraction == 0.36 < recipe["vllm_gpu_memory_utilization"]
    with pytest.raises(UserError, match="vllm_tensor_parallel_size"):
        compute_memory_fraction(model, recipe["vllm_max_model_length"], 1, 24 * 2**30)


@pytest.mark.parametrize("name", ["grpo-r-r1-distill-1.5b", "grpo-qwen2.5-1.5b", "combined"])
def test_recipe_max_model_length_allows_long_prompts(name):
    settings = load_config(name).trainer
    assert settings["vllm_max_model_length"] - settings["max_completion_length"] >= 4096
