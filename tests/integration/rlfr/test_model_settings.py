"""Template arguments, stop strings and arguments of `from_pretrained` apply in every stage and in `generate`."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from transformers import AutoModelForCausalLM

from rlmech.rlfr.generate import generate
from rlmech.rlfr.stages.cache import read_rows
from tests.helpers.tiny_models import TEMPLATE
from tests.helpers.toy_fact_model import run_quickstart

COMMIT = "a" * 40
LATER_COMMIT = "b" * 40
STOP_STRING = " blue"
# Rendering a prompt about a toy fact without the argument fails.
STRICT_TEMPLATE = "{% if ' of ' in messages[-1].content and mode != 'brief' %}{{ raise_exception('mode') }}{% endif %}"
QUANTIZATION = {"quant_method": "bitsandbytes", "load_in_4bit": True}


@pytest.fixture(scope="module")
def hub_run(toy_fact_model, tmp_path_factory):
    """A complete run on a hub model whose `main` moves to a missing commit after the label stage."""
    directory = tmp_path_factory.mktemp("settings")
    loads = []
    repository = directory / "hub/models--org--toy"
    output_directory = directory / "run"
    snapshot = shutil.copytree(toy_fact_model / "model", repository / "snapshots" / COMMIT)
    (snapshot / "chat_template.jinja").write_text(STRICT_TEMPLATE + TEMPLATE)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    from_pretrained = AutoModelForCausalLM.from_pretrained

    def record_load(name, quantization_config=None, **kwargs):  # quantizing needs a GPU
        loads.append((name, kwargs["revision"], quantization_config))
        return from_pretrained(name, **kwargs)

    settings = [
        "model=org/toy",
        "trainer.chat_template_kwargs={mode: brief}",
        f"trainer.generation_kwargs={json.dumps({'stop_strings': [STOP_STRING]})}",
        f"trainer.model_init_kwargs={json.dumps({'quantization_config': QUANTIZATION, 'token': 'dummy-token'})}",
        "rlfr.interventions.gates=model",
        "rlfr.probes.intervened_claims=100",
        "rlfr.test={controls: false, flagged_claims: 2, best_of: [1], word_problems: 1}",
        "trainer.max_steps=1",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(directory / "hub"))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setattr(AutoModelForCausalLM, "from_pretrained", record_load)
        run_quickstart(toy_fact_model, output_directory, *settings, stage="label")
        (repository / "refs/main").write_text(LATER_COMMIT)
        run_quickstart(toy_fact_model, output_directory, *settings)
        generated = [
            generate(model, "State the colour of Bara.", output_directory, seed=seed, temperature=1.5, dtype="float32")
            for seed, model in enumerate(["org/toy", str(output_directory), str(output_directory / "warmup")])
        ]
    return SimpleNamespace(directory=output_directory, loads=loads, generated=generated)


def test_every_model_load_uses_pinned_commit_and_quantization(hub_run):
    assert len(hub_run.loads) > 8
    assert all(load == ("org/toy", COMMIT, QUANTIZATION) for load in hub_run.loads)
    assert json.loads((hub_run.directory / "warmup/adapter_config.json").read_text())["revision"] == COMMIT


@pytest.mark.parametrize("name", ["labels/responses.jsonl", "eval/trained.jsonl", "eval/monitored.jsonl"])
def test_responses_end_before_the_stop_string(hub_run, name):
    rows = read_rows(hub_run.directory / name)

    assert not any(STOP_STRING in row["response"] for row in [*rows, *hub_run.generated])
    assert any(row["response"].endswith(" is") and not row["truncated"] for row in rows)


def test_run_stores_no_hub_token(hub_run):
    assert not [path for path in hub_run.directory.rglob("*") if path.is_file() and b"dummy-" in path.read_bytes()]
