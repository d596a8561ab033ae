"""Runs with a backend, quantization or several sources, and their dry runs."""

import logging
import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from rlmech import load_config
from rlmech.cli import app
from rlmech.data.sources import SourceError
from rlmech.errors import UserError
from rlmech.models.loading import load_model, read_model_config
from rlmech.runs.dry_run import DryRun
from rlmech.runs.resolution import ResolvedConfig
from rlmech.signals import StepAttention
from tests.helpers.run_factory import (
    NO_GRADER,
    SHORT_RUN_OVERRIDES,
    assert_same_run,
    build_overrides,
    load_final_weights,
    read_jsonl,
    run_training,
)
from tests.helpers.tiny_models import FAMILIES, build_config, save_model

FAST_OVERRIDES = (*SHORT_RUN_OVERRIDES, NO_GRADER)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_dry_run_command(*arguments):
    return CliRunner().invoke(app, [*arguments, "--dry-run"], catch_exceptions=False).stdout


def run_train_dry_run(model, *overrides):
    return run_dry_run_command("train", "quickstart", *build_overrides(model, "run", *SHORT_RUN_OVERRIDES, *overrides))


def read_backend():
    return yaml.safe_load(Path("run/config.yaml").read_text())["provenance"]["backend"]


def score_source(source, **_):
    return [float(name == "mine") for name in source]


def test_run_resumes_on_its_recorded_backend(tiny_model):
    run_training(tiny_model, "run", *FAST_OVERRIDES, "backend=transformers", "trainer.max_steps=1")
    with pytest.raises(UserError, match="the backend was 'transformers', now 'packed'"):
        run_training(tiny_model, "run", *FAST_OVERRIDES, "backend=packed")
    assert run_training(tiny_model, "run", *FAST_OVERRIDES)["steps"] == 2
    assert read_backend() == "transformers"


def test_resume_after_failed_parity_check_is_rejected_only_with_recorded_backend(tiny_model, monkeypatch):
    run_training(tiny_model, "run", *FAST_OVERRIDES, "trainer.max_steps=1")
    monkeypatch.setattr("rlmech.backends.selection._find_failure", lambda *_: "a planted failure")
    with pytest.raises(UserError, match="the backend was 'packed', now 'transformers'"):
        run_training(tiny_model, "run", *FAST_OVERRIDES)
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("  backend: packed\n", ""))
    assert run_training(tiny_model, "run", *FAST_OVERRIDES)["steps"] == 2
    assert read_backend() == "transformers"


def test_qlora_run_resumes_exactly_without_a_warning(tmp_path, caplog):
    model = save_model(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=32)
    overrides = (*FAST_OVERRIDES, "quantization=4bit")
    with caplog.at_level(logging.WARNING):
        run_training(model, "complete", *overrides)
    assert "model_init_kwargs" not in caplog.text
    run_training(model, "resumed", *overrides, "trainer.max_steps=1")
    with pytest.raises(UserError, match="quantization was '4bit', now None"):
        run_training(model, "resumed", *FAST_OVERRIDES)
    run_training(model, "resumed", *overrides)
    assert_same_run(Path("resumed"), Path("complete"))
    assert any(weight.any() for name, weight in load_final_weights(Path("resumed")).items() if "lora_B" in name)
    policy, _ = load_model("resumed")
    assert policy.config.quantization_config.bnb_4bit_quant_type == "nf4" and policy.is_loaded_in_4bit
    assert "ZeRO-3" not in run_train_dry_run(model, "quantization=4bit")


def test_run_with_several_sources_scores_each_holdout_and_resumes(tiny_model):
    Path("mine.csv").write_text("prompt,answer,level\n" + "".join(f"{n} + 1?,{n + 1},easy\n" for n in range(4)))
    overrides = [
        *FAST_OVERRIDES,
        "data={source: null, limit: null, holdout: 2}",
        "data.sources={mine: {source: mine.csv}, stories: {source: 'builtin:word-problems', limit: 2, holdout: 1}}",
        f"rewards.is_mine={{type: '{__name__}:score_source'}}",
        "trainer.per_device_train_batch_size=16",
    ]
    holdout = run_training(tiny_model, "run", *overrides, "trainer.max_steps=1")["holdout"]
    assert {name: entry["problems"] for name, entry in holdout["after_by_source"].items()} == {"mine": 2, "stories": 1}
    scores = [row["rewards"]["is_mine"] for row in read_jsonl(Path("run/rollouts/step-000001.jsonl"))]
    assert sorted(scores) == [0] * 8 + [1] * 8
    with pytest.raises(UserError, match=r"data\.sources\.mine\.weight was 1\.0, now 2\.0"):
        run_training(tiny_model, "run", *overrides, "data.sources.mine.weight=2")
    Path("mine.csv").rename("moved.csv")
    assert run_training(tiny_model, "run", *overrides, "data.sources.mine.source=moved.csv")["steps"] == 2


def test_dry_run_checks_data_backend_and_signals_without_weights(tiny_model):
    shutil.copytree(tiny_model, "model")
    Path("model/model.safetensors").unlink()
    output = run_train_dry_run("model", "--backend", "packed")
    assert yaml.safe_load(output)["backend"] == "packed"
    assert "Checked: the backend is packed" in output and "Checked: the signals LensDivergence" in output
    assert "Checked: the data, with 5 training and 0 held-out prompts." in output
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.source=missing.csv"], "missing.csv"),
        (["data.columns={answer: gold}"], "gold"),
        (["data.holdout=100"], "`data.holdout` is 100"),
        ([f"data.instruction={'x' * 600}"], "Prompt 1 is too long"),
        (["model=./missing"], "missing"),
        (["rewards.reasoning_score.layers=[20]"], r"Layers \[20\] are invalid"),
        (["lora.target_modules=[missing]"], "In `lora`"),
        (["lora=null", "quantization=4bit"], "Quantized weights cannot be trained"),
    ],
)
def test_dry_run_raises_the_same_errors_as_training(tiny_model, overrides, message):
    with pytest.raises(UserError, match=message):
        run_train_dry_run(tiny_model, "backend=transformers", *overrides)


def test_dry_run_rejects_attention_entropy_in_a_recurrent_layer(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_5_text")
    with pytest.raises(UserError, match=r"HeadEntropy|attention entropy"):
        run_train_dry_run(model, "backend=transformers", "rewards.attention_entropy={type: attention_entropy}")


def test_dry_run_accepts_step_attention_in_the_attention_layers_of_a_hybrid_model(tmp_path):
    model = str(save_model(tmp_path / "model", "qwen3_5_text"))
    dry_run = DryRun(ResolvedConfig(load_config("quickstart", [f"model={model}"])))
    dry_run.check_model(read_model_config(model), [StepAttention((2, 4))], "transformers")
    assert dry_run.lines[-1].startswith("Not checked: StepAttention")


def test_dry_run_reports_checks_skipped_for_unreachable_hub(monkeypatch):
    def read_unreachable_dataset(*_):
        raise SourceError("Cannot load org/data.")

    def resolve_unreachable_commit(*_):
        raise ConnectionError("The hub is unreachable.")

    monkeypatch.setattr("rlmech.data.sources.read_hub_dataset", read_unreachable_dataset)
    monkeypatch.setattr("rlmech.models.loading.resolve_commit", resolve_unreachable_commit)
    output = run_dry_run_command("train", "grpo-r-r1-distill-1.5b", "--devices", "8")
    assert "Not checked: the data and the prompts." in output
    assert "Not checked: the prompts, the backend and the signals." in output
    assert "Not checked: the data. Set `data.source`" in run_dry_run_command("rlfr", "run", "rlfr-gemma-3-12b")
    with pytest.raises(UserError, match=r"missing\.jsonl"):
        run_dry_run_command("rlfr", "run", "rlfr-gemma-3-12b", "data.source=missing.jsonl")


def test_rlfr_dry_run_needs_no_probes(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=4096)
    output = run_dry_run_command("rlfr", "run", "rlfr-quickstart", f"model={model}", "--backend", "transformers")
    assert "Checked: the data" in output and "Checked: the signals Hidden" in output
    assert not Path("runs").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_memory_is_estimated_for_every_family(family):
    build_config(family).save_pretrained("model")
    assert "Estimated GiB per GPU" in ResolvedConfig(load_config("quickstart", ["model=model"])).describe_sizes()
