"""The private parts of `GRPOTrainer` are as rlmech/compat/trl_trainer.py expects."""

import inspect
import re

import pytest
from trl import GRPOTrainer

from rlmech import MechGRPOTrainer
from rlmech.compat.trl_trainer import ENVIRONMENT_ATTRIBUTES, OVERRIDDEN_METHODS, PRIVATE_ATTRIBUTES, GenerationOutput
from tests.helpers.fixed_rollouts import OUTCOME_REWARD, PROMPTS, RESPONSES, TOKENIZER, make_trainer


@pytest.fixture(scope="module")
def trl_trainer(tiny_model):
    return make_trainer(tiny_model, [OUTCOME_REWARD], GRPOTrainer)


def test_trainer_inherits_directly_from_grpo_trainer():
    assert MechGRPOTrainer.__bases__ == (GRPOTrainer,)


def test_overridden_private_methods_have_the_listed_parameters():
    private_names = [name for name in vars(MechGRPOTrainer) if re.match(r"_[a-z]", name)]
    actual = {
        name: list(inspect.signature(getattr(GRPOTrainer, name)).parameters)[1:]
        for name in private_names
        if hasattr(GRPOTrainer, name)
    }
    assert actual == OVERRIDDEN_METHODS


@pytest.mark.parametrize("name", PRIVATE_ATTRIBUTES)
def test_trl_trainer_has_the_private_attribute(trl_trainer, name):
    assert hasattr(trl_trainer, name)


@pytest.mark.parametrize("name", ENVIRONMENT_ATTRIBUTES)
def test_trl_trainer_assigns_the_environment_attribute(name):
    assert f"self.{name} = " in inspect.getsource(GRPOTrainer)


def test_generate_returns_the_fields_of_generation_output(trl_trainer):
    output = GenerationOutput(*trl_trainer._generate(PROMPTS))
    assert output == GenerationOutput(
        prompt_ids=[TOKENIZER.encode(prompt) for prompt in PROMPTS],
        completion_ids=RESPONSES[:2],
        tool_mask=None,
        completions=TOKENIZER.batch_decode(RESPONSES[:2], skip_special_tokens=True),
        logprobs=None,
        sampling_mask=None,
        extra_fields={},
        images=None,
    )
