"""RLFR's recipes train two steps, each on a tiny model of its own architecture and data in its own layout."""

from unittest.mock import patch

from transformers import AutoModelForCausalLM

from rlmech.config.composition import RECIPES_DIRECTORY, is_rlfr_config
from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.data.writers import write_rows
from rlmech.rlfr.pipeline import run_rlfr
from rlmech.rlfr.splits import format_question
from tests.helpers import toy_fact_model
from tests.helpers.mock_judge import judge_toy_facts
from tests.helpers.run_factory import read_jsonl
from tests.helpers.tiny_models import build_config


def test_quickstart_trains_two_steps_and_every_recipe_is_tested(completed_rlfr_directory):
    assert {path.stem for path in RECIPES_DIRECTORY.glob("*.yaml") if is_rlfr_config(path)} == {
        "rlfr-quickstart",
        "rlfr-gemma-3-12b",
    }
    assert [row["step"] for row in read_jsonl(completed_rlfr_directory / "train/metrics.jsonl")] == [1, 2]


def build_toy_gemma(directory):
    """Save the toy fact model as a Gemma 3 with a vision tower, as the 12B model has."""
    gemma_options = {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": None}
    shapes = []

    def build_text_config(_, **shape):
        shapes.append(shape | gemma_options)
        return build_config("gemma3_text", **shapes[0])

    with patch.object(toy_fact_model, "build_config", build_text_config):
        path = toy_fact_model.build_toy_fact_model(directory, steps=100) / "model"
    text_model = AutoModelForCausalLM.from_pretrained(path)
    model = AutoModelForCausalLM.from_config(build_config("gemma3", **shapes[0]))
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.save_pretrained(path)
    return path


def test_gemma_recipe_trains_two_steps(server, tmp_path):
    server.reply = judge_toy_facts
    prompts = [
        {"prompt": format_question([(fact["subject"], fact["relation"])]), "domain": "towns"}
        for fact in toy_fact_model.FACTS
    ]
    write_rows(tmp_path / "prompts.jsonl", prompts)
    overrides = [f"model={build_toy_gemma(tmp_path)}", f"data.source={tmp_path / 'prompts.jsonl'}"]
    overrides += [f"rlfr.judge.url={server.url}", "rlfr.prompts={test: 16, calibration: 16, fit: 32, train: 8}"]
    overrides += ["rlfr.responses.max_tokens=30", "rlfr.interventions={max_tokens: 20, examples: false}"]
    overrides += ["rlfr.probes={size: 16, intervened_claims: 60}", f"trainer.output_dir={tmp_path / 'run'}"]
    overrides += ["trainer={max_steps: 2, num_generations: 4, gradient_accumulation_steps: 2, ref_model_sync_steps: 1}"]
    run_rlfr(load_rlfr_config("rlfr-gemma-3-12b", overrides), "train")
    metrics = read_jsonl(tmp_path / "run/train/metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2]
    assert any(row["grad_norm"] > 0 for row in metrics)
    assert all(row["kl"] < 1e-6 for row in metrics)  # the reference is reset at each step
    assert (tmp_path / "run/train/checkpoint-2/reference.safetensors").exists()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/train/final").config.model_type == "gemma3"
