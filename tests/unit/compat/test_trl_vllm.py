"""The private parts of TRL's `VLLMGeneration` are as rlmech/compat/trl_vllm.py expects."""

import pytest

from rlmech.compat.trl_vllm import PRIVATE_ATTRIBUTES, ExtensibleVLLMGeneration
from rlmech.training.vllm_generation import AdapterEngine
from tests.helpers.fake_vllm import patch_vllm
from tests.helpers.fixed_rollouts import OUTCOME_REWARD, build_lora_config, make_trainer


@pytest.fixture(scope="module")
def vllm_generation(tiny_model):
    with patch_vllm():
        settings = {"use_vllm": True, "vllm_enable_sleep_mode": True}
        return make_trainer(tiny_model, [OUTCOME_REWARD], lora=build_lora_config(), **settings).vllm_generation


@pytest.mark.parametrize("name", PRIVATE_ATTRIBUTES)
def test_vllm_generation_has_the_private_attribute(vllm_generation, name):
    assert hasattr(vllm_generation, name)


def test_trl_uses_the_replaced_generation_class_and_engine(vllm_generation):
    assert isinstance(vllm_generation, ExtensibleVLLMGeneration)
    assert isinstance(vllm_generation.llm, AdapterEngine)
