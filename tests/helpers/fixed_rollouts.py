"""Trainers that take one plain SGD step on fixed rollouts, so that the weight update is the negative gradient."""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from rlmech import MechGRPOConfig, MechGRPOTrainer
from rlmech.distributed.zero3_parameters import gather_parameter
from tests.helpers.tiny_models import EOS, build_tokenizer

TOKENIZER = build_tokenizer()
PROMPTS = ["Two and two?", "A longer question?"]
TEXTS = ["4", "So.\n\nIt is 5.", "One.\n\nTwo.\n\nThree, four.", "So.\n\nNo", "x", "ab\n\ncd", "Hm. But 4.", "Eight"]
RESPONSES = [[*TOKENIZER.encode(text, add_special_tokens=False), EOS] for text in TEXTS]
RESPONSES[3].pop()  # a truncated response


def build_lora_config(**options):
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def build_outcome_reward(values):
    """Return a TRL reward function named `outcome` that scores `RESPONSES` with `values`."""

    def score_outcome(completion_ids, **_):
        return [values[RESPONSES.index(ids)] for ids in completion_ids]

    score_outcome.__name__ = "outcome"
    return score_outcome


OUTCOME_REWARD = build_outcome_reward([1, 0, 1, 0, 0, 1, 0, 0])


def score_token_ids(completion_ids, **_):
    """Score any response with an arbitrary, deterministic function of its token ids."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def make_trainer(model, rewards, base=MechGRPOTrainer, responses=RESPONSES, lora=None, prompts=PROMPTS, **settings):
    """Create a trainer of class `base` that generates `responses`, or samples if they are None.

    Its attribute `batches` records the inputs of the loss. `settings` override the default arguments, except
    `backend`, which is passed to the trainer.
    """

    class FixedRolloutTrainer(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.batches = []

        def _generate_single_turn(self, prompt_ids, *args):
            if responses is None:
                return super()._generate_single_turn(prompt_ids, *args)
            start = self.accelerator.process_index * len(prompt_ids)
            return responses[start : start + len(prompt_ids)], None, None

        def _compute_loss(self, model, inputs):
            self.batches.append(inputs)
            return super()._compute_loss(model, inputs)

    defaults = {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 24,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "shuffle_dataset": False,
        "save_strategy": "no",
        "activation_checkpointing": False,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    options = {"backend": settings.pop("backend")} if "backend" in settings else {}
    args = MechGRPOConfig(**defaults | settings)  # first, so that ZeRO-3 shards the model as it loads
    if isinstance(model, str):
        model = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    dataset = Dataset.from_dict({"prompt": prompts, "answer": ["4"] * len(prompts)})
    return FixedRolloutTrainer(
        model, list(rewards), args, dataset, processing_class=build_tokenizer(), peft_config=lora, **options
    )


def flatten_trainable_weights(trainer):
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    return torch.cat([gather_parameter(weight).flatten() for weight in weights])


def compute_weight_update(trainer):
    """Train, and return the change of the trainable weights as one vector."""
    initial_weights = flatten_trainable_weights(trainer)
    trainer.train()
    return flatten_trainable_weights(trainer) - initial_weights


def assert_tensors_close(actual, expected):
    """Assert a small relative error in the L2 norm, and that `expected` is not zero."""
    assert expected.norm() > 0
    assert (actual - expected).norm() / expected.norm() < 2e-4
