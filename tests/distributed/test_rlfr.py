"""RLFR on two ranks."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.models.loading import load_model
from rlmech.rlfr.pipeline import run_rlfr
from rlmech.rlfr.trainer import InterventionTrainer
from tests.helpers.launcher import ZERO_STAGES, Job, assert_layout
from tests.helpers.run_factory import read_jsonl
from tests.helpers.tiny_models import TEMPLATE
from tests.helpers.toy_fact_model import build_rlfr_overrides

SCRIPT = Path(__file__).parents[2] / "scripts/train.py"


def train_without_flags_on_second_rank(stage, arguments):
    flag_claims = InterventionTrainer._flag_claims

    def flag_claims_on_first_rank(trainer, rows):
        assert_layout(trainer, stage)
        results = flag_claims(trainer, rows)
        return results if os.environ["RANK"] == "0" else [result._replace(flagged_claims=[]) for result in results]

    with patch.object(InterventionTrainer, "_flag_claims", flag_claims_on_first_rank):
        if stage != 3:
            return run_rlfr(load_rlfr_config("rlfr-quickstart", arguments), "train")
        run_script(["rlfr-quickstart", *arguments])  # every stage, as a user launches them


@pytest.mark.parametrize("layout", ZERO_STAGES)
def test_rlfr_trains_on_two_ranks_when_one_has_no_flagged_claim(toy_fact_model, untrained_directory, tmp_path, layout):
    output_directory = tmp_path / "new-run" if layout == "zero3" else untrained_directory
    reference_overrides = ["trainer.beta=0.02", "trainer.sync_ref_model=true", "trainer.ref_model_sync_steps=1"]
    arguments = [
        *build_rlfr_overrides(toy_fact_model, output_directory),
        *reference_overrides,
        "trainer.cast_lm_head_to_fp32=true",
    ]
    arguments.append("rlfr.test={controls: false, word_problems: 2}")
    assert Job(layout, train_without_flags_on_second_rank, ZERO_STAGES[layout], arguments).wait_for_exit_codes() == [
        0,
        0,
    ]
    metrics = read_jsonl(output_directory / "train/metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2]
    assert all(row["rlfr/flags_per_response"] > 0 for row in metrics)
    rollouts = [row for path in (output_directory / "train/rollouts").iterdir() for row in read_jsonl(path)]
    assert len(rollouts) == 32 and any(row["trained"] for row in rollouts)
    assert not any(row["trained"] for row in rollouts if row["rewards"]["intervention"] is None)  # the padding
    start, end = (load_model(str(output_directory / name), "float32")[0] for name in ("warmup", "train"))
    assert not torch.equal(*(model(torch.tensor([[5, 6, 7]])).logits for model in (start, end)))
    assert layout != "zero3" or (output_directory / "report.html").exists()


def run_script(arguments):
    sys.argv = [str(SCRIPT), *arguments]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def test_quickstart_finishes_on_two_ranks_with_every_option_of_its_recipe(toy_fact_model, tmp_path):
    """Override only the model, data and sizes. The toy model's chat template omits the few-shot examples."""
    model_directory = shutil.copytree(toy_fact_model / "model", tmp_path / "model")
    turns = "in messages if messages | length <= 2 or m is sameas messages[-1]"
    (model_directory / "chat_template.jinja").write_text(TEMPLATE.replace("in messages", turns))
    sizes = [
        f"model={model_directory}",
        f"data.source={toy_fact_model / 'facts.jsonl'}",
        "rlfr.facts_per_prompt=1",
        "rlfr.prompts={test: 9, calibration: 15, fit: 45, train: 20}",
        "rlfr.responses.max_tokens=30",
        "rlfr.probes={size: 16, intervened_claims: 80}",
        "rlfr.warmup.steps=2",
        "rlfr.test={flagged_claims: 4, word_problems: 2}",
        f"trainer={{max_steps: 3, per_device_train_batch_size: 8, output_dir: {tmp_path / 'run'}}}",
    ]

    assert Job("ddp", run_script, ["rlfr-quickstart", *sizes]).wait_for_exit_codes() == [0, 0]

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["word_problems"].keys() == {"before", "after", "interval"}
    assert {"RLFR", "Without RL"} < summary["systems"].keys()
    metrics = read_jsonl(tmp_path / "run/train/metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert all("kl" in row for row in metrics)
    assert any(row["grad_norm"] > 0 for row in metrics)
