"""One GRPO step, with stock TRL or with rlmech."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedModel
from trl import GRPOConfig, GRPOTrainer

from .models import build_tokenizer

PROMPTS = ["10 11 12", "20 21 22 23 24"]  # of different lengths, so that one is padded
TRAINING_ARGUMENTS = {
    "max_steps": 1,
    "per_device_train_batch_size": 4,
    "num_generations": 2,
    "max_completion_length": 4,
    "temperature": 10.0,  # some random models would otherwise repeat one token, which gives no gradient
    "optim": "sgd",
    "learning_rate": 0.01,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
}


def score_completions(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids)) for ids in completion_ids]


def train_one_step(
    model: PreTrainedModel,
    trainer_class: type[GRPOTrainer] = GRPOTrainer,
    config_class: type[GRPOConfig] = GRPOConfig,
    rewards: Sequence[Any] = (),
) -> GRPOTrainer:
    """Train `model` on an outcome reward and `rewards`, and raise unless its weights change and stay finite."""
    initial_weights = [parameter.detach().clone() for parameter in model.parameters()]
    arguments = TRAINING_ARGUMENTS | {"activation_checkpointing": model.supports_gradient_checkpointing}
    with TemporaryDirectory() as output_directory:
        trainer = trainer_class(
            model,
            [score_completions, *rewards],
            config_class(output_dir=output_directory, **arguments),
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            processing_class=build_tokenizer(model),
        )
        trainer.train()
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ArithmeticError("The weights are not finite after one step.")
    if all(map(torch.equal, initial_weights, model.parameters(), strict=True)):
        raise ArithmeticError("The weights are unchanged after one step.")
    return trainer
