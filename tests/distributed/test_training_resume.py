"""Interrupting, resuming and saving a run on two CPU ranks."""

import shutil
import signal

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from rlmech import MechGRPOTrainer, load_config, train
from rlmech.errors import UserError
from rlmech.models.loading import load_model
from rlmech.rollout import Rollout
from rlmech.signals import LogProb, compute_signals
from rlmech.storage.checkpoints import list_checkpoints
from tests.helpers.fault_injection import train_with_signal
from tests.helpers.launcher import ZERO_STAGES, Job, assert_layout, launch_ranks
from tests.helpers.run_factory import (
    NO_GRADER,
    SHORT_RUN_OVERRIDES,
    assert_same_run,
    build_overrides,
    run_training,
)


def train_and_compute_logprobs(stage, *arguments):
    """Train, and return the in-memory model's log-probabilities of three fixed tokens."""
    signal_values = []

    class RecordingTrainer(MechGRPOTrainer):
        def train(self, **options):
            super().train(**options)
            assert_layout(self, stage)
            with self.create_engine():
                signal_values.extend(
                    compute_signals(self.model, [Rollout([5], [6, 7, 8], self.processing_class)], [LogProb()])
                )

    train(load_config("quickstart", build_overrides(*arguments)), RecordingTrainer)
    return signal_values[0][LogProb()]


@pytest.mark.parametrize(
    ("layout", "adapter", "backend"),
    [
        ("ddp", False, "transformers"),
        ("zero2", True, "packed"),
        ("zero2", False, "packed"),
        ("zero3", True, "packed"),
        ("zero3", False, "packed"),
        ("zero3", False, "transformers"),
    ],
)
def test_two_rank_run_exits_on_signal_resumes_exactly_and_saves_loadable_model(
    tiny_model, tmp_path, layout, adapter, backend
):
    settings = (
        *SHORT_RUN_OVERRIDES,
        f"backend={backend}",
        NO_GRADER,
        "trainer.max_steps=4",
        "trainer.num_iterations=2",
        "trainer.learning_rate=0.01",
    )
    settings += ("trainer.beta=0.5", "trainer.sync_ref_model=true", "trainer.ref_model_sync_steps=2")
    settings += () if adapter else ("lora=null",)
    uninterrupted_directory = tmp_path / "uninterrupted"
    interrupted_directory = tmp_path / "interrupted"
    trained, _ = launch_ranks(
        layout, train_and_compute_logprobs, ZERO_STAGES[layout], tiny_model, uninterrupted_directory, *settings
    )
    job = Job(layout, train_with_signal, signal.SIGTERM, "sampling", 6, tiny_model, interrupted_directory, *settings)
    assert job.wait_for_exit_codes(grace_seconds=60) == [128 + signal.SIGTERM] * 2
    assert [step for step, _ in list_checkpoints(interrupted_directory)] == [2]
    launch_ranks(layout, run_training, tiny_model, interrupted_directory, *settings)
    assert_same_run(interrupted_directory, uninterrupted_directory)

    def compute_logprobs(model):
        return model(torch.tensor([[5, 6, 7]])).logits[0].log_softmax(-1)[range(3), [6, 7, 8]]

    reloaded_model = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(
        uninterrupted_directory / "final"
    )
    torch.testing.assert_close(compute_logprobs(reloaded_model), trained, rtol=0, atol=1e-4)
    assert not torch.allclose(compute_logprobs(load_model(tiny_model, "float32")[0]), trained, atol=1e-2)
    if layout == "zero3":  # as if interrupted after its last step
        shutil.rmtree(interrupted_directory / "final")
        launch_ranks(layout, run_training, tiny_model, interrupted_directory, *settings)
        assert_same_run(interrupted_directory, uninterrupted_directory)
        with pytest.raises(UserError, match="the sharding was 'ZeRO-3 on 2 ranks'"):
            run_training(tiny_model, interrupted_directory, *settings, "trainer.per_device_train_batch_size=8")


def test_zero3_run_from_adapter_scores_holdout_and_evaluates(tiny_model, tmp_path):
    run_training(tiny_model, tmp_path / "adapter", *SHORT_RUN_OVERRIDES, NO_GRADER, "trainer.learning_rate=0.01")
    (tmp_path / "a.csv").write_text("prompt,answer\na,1\nb,2\nc,3\n")
    settings = (
        *SHORT_RUN_OVERRIDES,
        "trainer.max_steps=1",
        "trainer.learning_rate=0",
        "trainer.ds3_gather_for_generation=false",
    )
    eval_settings = ("data.holdout=1", f"eval={{benchmarks: [custom], data: {tmp_path / 'a.csv'}, max_tokens: 4}}")
    summary, _ = launch_ranks(
        "zero3", run_training, tmp_path / "adapter", tmp_path / "merged", *settings, *eval_settings, "lora=null"
    )
    assert (summary["holdout"]["problems"], summary["eval"]["custom"]["problems"]) == (1, 3)
    launch_ranks("zero3", run_training, tmp_path / "adapter", tmp_path / "continued", *settings, NO_GRADER)
    input_ids = torch.tensor([[5, 6, 7]])
    expected = load_model(str(tmp_path / "adapter"), "float32")[0](input_ids).logits
    for name in ("merged", "continued"):
        actual = load_model(str(tmp_path / name), "float32")[0](input_ids).logits
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
