"""On a ZeRO-3 model, one rank alone verifies and computes signals on the transformers backend."""

import torch

from rlmech.models.backends import set_backend
from rlmech.models.zero3_inference import gather_for_inference
from rlmech.signals import HeadEntropy, Hidden, LensDivergence, LogProb, compute_signals
from tests.helpers.fixed_rollouts import OUTCOME_REWARD, make_trainer
from tests.helpers.launcher import assert_layout, launch_ranks
from tests.helpers.signal_references import build_random_rollout
from tests.helpers.tiny_models import build_model, save_model

FAMILY = "gpt_oss"  # its attention sinks are sharded parameters
SIGNALS = [LogProb(), Hidden(2), LensDivergence(), HeadEntropy()]


def compute_flat_signals(model):
    rollouts = [build_random_rollout(7, 20), build_random_rollout(7, 3, seed=1)]
    all_values = compute_signals(model, rollouts, SIGNALS)
    return torch.cat([value.flatten() for values in all_values for value in values.values()])


def compute_signals_on_main_rank(model_directory):
    trainer = make_trainer(model_directory, [OUTCOME_REWARD], per_device_train_batch_size=4, learning_rate=0.0)
    trainer.train()
    assert_layout(trainer, 3)
    set_backend(trainer.model, "transformers")
    with gather_for_inference(trainer.model):
        return compute_flat_signals(trainer.model) if trainer.accelerator.is_main_process else None


def test_compute_signals_on_one_zero3_rank_matches_a_single_process(tmp_path):
    actual, _ = launch_ranks("zero3", compute_signals_on_main_rank, save_model(tmp_path, FAMILY))
    torch.testing.assert_close(actual, compute_flat_signals(build_model(FAMILY)), rtol=1e-4, atol=1e-4)
