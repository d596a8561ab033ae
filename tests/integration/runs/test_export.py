"""`rlmech export`: the exported model's logits in plain transformers equal the trained policy's."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.config.export import ExportConfig
from rlmech.errors import UserError
from rlmech.models.base_model import describe_model
from rlmech.models.fingerprint import are_fingerprints_close, get_lineage, sample_parameters, validate_model_lineage
from rlmech.models.loading import load_model
from rlmech.models.metadata import read_generation_settings
from rlmech.runs.export import export_model, exporter
from rlmech.storage.checkpoints import write_completion_marker
from rlmech.storage.locks import lock_directory
from rlmech.training.base_files import needs_saved_embeddings
from tests.helpers.run_factory import NO_GRADER, SHORT_RUN_OVERRIDES, read_all_files, run_training
from tests.helpers.tiny_models import END_OF_TURN, EOS, VOCAB_SIZE, save_model

ARCHIVE = Path(__file__).parents[2] / "fixtures/format_1/project.tar.xz"
INPUT_IDS = torch.arange(4, 260, 8).view(2, 16)
OUTPUT = Path("exported")
TIED = {"tie_word_embeddings": True}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def extracted_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory / "project"


@pytest.fixture
def moved_project(extracted_project, tmp_path):
    """A copy of the format-1 project in the working directory, which is not the directory that its runs record."""
    shutil.copytree(extracted_project, tmp_path, dirs_exist_ok=True)


def run_command(command_line):
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@torch.no_grad()
def compute_logits(model, input_ids=INPUT_IDS):
    return model.eval()(input_ids).logits.float()


def load_exported_model(**kwargs):
    model, loading_info = AutoModelForCausalLM.from_pretrained(OUTPUT, output_loading_info=True, **kwargs)
    assert not any(loading_info.values())
    return model


def save_adapter_run(base, lora=None, dtype="float32", update_scale=0.05, added_tokens=(), **load_kwargs):
    """Save a randomly updated adapter as the final model of a run in `run`, and return the policy."""
    model, tokenizer = load_model(base, dtype, device_map="cpu", **load_kwargs)
    lineage = get_lineage(model)
    torch.manual_seed(0)
    if tokenizer.add_tokens(list(added_tokens)):
        model.resize_token_embeddings(len(tokenizer))
    policy = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": "all-linear"} | (lora or {})))
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter.data += update_scale * torch.randn_like(parameter)
    directory = Path("run/final")
    policy.save_pretrained(directory, save_embedding_layers=needs_saved_embeddings(policy))
    tokenizer.save_pretrained(directory)
    metadata = describe_model(policy)
    metadata.save(directory)
    write_completion_marker(directory, 1, base=metadata.base_hash, lineage=lineage)
    provenance = {"base_model": base, "dtype": dtype, "versions": {"rlmech": "0"}}
    rewards = [{"name": "accuracy", "type": "accuracy", "weight": 1.0}]
    Path("run/config.yaml").write_text(yaml.safe_dump({"rewards": rewards, "provenance": provenance}))
    return policy


def read_card():
    return (OUTPUT / "README.md").read_text()


@pytest.mark.usefixtures("moved_project")
@pytest.mark.parametrize(
    ("run", "checkpoint", "base"),
    [
        ("runs/lora", "runs/lora/final", "model"),
        ("runs/lora/checkpoint-1", "runs/lora/checkpoint-1", "model"),
        ("runs/full", "runs/full/final", None),
        ("runs/rlfr", "runs/rlfr/train/final", "facts/model"),
    ],
)
def test_export_matches_policy_of_moved_format_1_run(run, checkpoint, base, tmp_path):
    policy = AutoModelForCausalLM.from_pretrained(base or checkpoint)
    policy = PeftModel.from_pretrained(policy, checkpoint) if base else policy
    input_ids = INPUT_IDS % policy.config.vocab_size
    run_files = read_all_files(Path("runs"))

    run_command(f"export {run} --out {OUTPUT}")

    actual = compute_logits(load_exported_model(), input_ids)
    torch.testing.assert_close(actual, compute_logits(policy, input_ids), atol=1e-4, rtol=0)
    assert read_all_files(Path("runs")) == run_files
    for path in OUTPUT.iterdir():
        assert path.suffix in (".json", ".jinja", ".md", ".safetensors")
        assert not any(local_path in path.read_bytes() for local_path in (b"/srv", bytes(tmp_path)))
    assert ("Accuracy after training | 0.0% | 0.0% to 65.8% | 2" in read_card()) == (run in ("runs/lora", "runs/full"))
    assert ("with rlmech's monitor | 9.1% | 0.0% to 17.4%" in read_card()) == (run == "runs/rlfr")


@pytest.mark.parametrize(
    ("family", "overrides", "lora", "is_tied"),
    [
        ("gpt2", {}, {"fan_in_fan_out": True}, True),
        ("llama", {}, {"use_dora": True}, False),
        ("llama", {}, {"init_lora_weights": "pissa"}, False),
        ("llama", TIED, {"target_modules": ["q_proj", "lm_head"]}, False),
        ("gemma3", {}, {"target_modules": ["q_proj", "embed_tokens"]}, False),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}, False),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("llama", TIED, {"trainable_token_indices": [4, 12]}, True),
        ("qwen3_moe", {}, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, False),
        ("gpt_oss", {}, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, False),
    ],
)
def test_export_matches_policy_for_adapter_variant(family, overrides, lora, is_tied, tmp_path):
    policy = save_adapter_run(save_model(tmp_path / "base", family, **overrides), lora)

    export_model(Path("run"), OUTPUT)

    model = load_exported_model(attn_implementation="eager")
    policy.set_attn_implementation("eager")
    torch.testing.assert_close(compute_logits(model), compute_logits(policy), atol=2e-4, rtol=0)
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == is_tied
    assert model.config.tie_word_embeddings == model.config.get_text_config().tie_word_embeddings == is_tied


@pytest.mark.parametrize("generation_kwargs", [{"eos_token_id": 9}, {"stop_token_ids": [9]}])
def test_export_adds_stop_token_ids_of_run(tiny_model, generation_kwargs):
    save_adapter_run(tiny_model)
    with Path("run/config.yaml").open("a") as file:
        yaml.safe_dump({"trainer": {"generation_kwargs": generation_kwargs}}, file)

    export_model(Path("run"), OUTPUT)

    assert load_exported_model().generation_config.eos_token_id == [EOS, END_OF_TURN, 9]


def test_export_keeps_added_tokens(tiny_model):
    policy = save_adapter_run(tiny_model, {"trainable_token_indices": [VOCAB_SIZE]}, added_tokens=["<tool>"])

    export_model(Path("run"), OUTPUT)

    input_ids = AutoTokenizer.from_pretrained(OUTPUT)("a<tool>b", return_tensors="pt").input_ids
    assert VOCAB_SIZE in input_ids
    expected = compute_logits(policy, input_ids)
    torch.testing.assert_close(compute_logits(load_exported_model(), input_ids), expected, atol=1e-4, rtol=0)


def test_export_merges_qlora_into_dequantized_weights(tiny_model):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    policy = save_adapter_run(tiny_model, quantization_config=quantization)

    export_model(Path("run"), OUTPUT)

    with torch.enable_grad():  # without gradients, bitsandbytes may select a bfloat16 kernel
        expected = policy.train()(INPUT_IDS).logits.detach()
    torch.testing.assert_close(compute_logits(load_exported_model()), expected, atol=1e-4, rtol=0)
    assert "quantization_config" not in (OUTPUT / "config.json").read_text()
    assert "dequantized" in read_card()


def test_export_keeps_small_update_of_bfloat16_run_and_reports_rounding(tiny_model, capsys):
    policy = save_adapter_run(tiny_model, {"target_modules": r".*\.0\..*q_proj"}, "bfloat16", update_scale=1e-4)
    name = "model.layers.0.self_attn.q_proj"
    layer = policy.get_base_model().get_submodule(name)
    initial = layer.base_layer.weight.detach().double()
    update = 4 * (layer.lora_B.default.weight.double() @ layer.lora_A.default.weight.double()).detach()

    export_model(Path("run"), OUTPUT)
    torch.testing.assert_close(load_exported_model().get_submodule(name).weight - initial, update, atol=1e-7, rtol=0)
    shutil.rmtree(OUTPUT)
    export_model(Path("run"), OUTPUT, ExportConfig(dtype="bfloat16"))

    model = load_exported_model()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert torch.equal(model.get_submodule(name).weight, (initial + update).bfloat16())
    rounded_update = model.get_submodule(name).weight - initial
    fraction = (rounded_update * update).sum() / update.square().sum()
    error = (rounded_update - update).norm() / update.norm()
    assert fraction < 0.9
    expected = f"keeps {fraction:.1%} of the training update, with an error of {error:.1%}"
    assert expected in read_card()
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_export_error_in_half_precision_is_at_most_that_of_policy(tiny_model, dtype):
    policy = save_adapter_run(tiny_model, dtype=dtype)
    policy_logits = compute_logits(policy)
    exact_logits = compute_logits(policy.float())

    export_model(Path("run"), OUTPUT, ExportConfig(dtype=dtype))

    assert compute_logits(load_exported_model()).dist(exact_logits) < 1.5 * policy_logits.dist(exact_logits)


@pytest.mark.usefixtures("moved_project")
@pytest.mark.parametrize("has_base", [True, False])
def test_export_of_full_model_in_bfloat16_equals_rounded_checkpoint(has_base):
    if not has_base:
        shutil.rmtree("model")

    run_command(f"export runs/full --out {OUTPUT} --dtype bfloat16")

    expected = compute_logits(AutoModelForCausalLM.from_pretrained("runs/full/final", dtype="bfloat16"))
    assert torch.equal(compute_logits(load_exported_model()), expected)
    assert ("to bfloat16 keeps" if has_base else "loses an unknown part") in read_card()
    assert load_exported_model().config.use_cache


def test_export_keeps_generation_settings_and_lineage_of_trained_run(tiny_model):
    settings = ["trainer.chat_template_kwargs={note: '```'}", "trainer.generation_kwargs={stop_strings: [ab]}"]
    settings += ["dtype=float32", "trainer.learning_rate=0.05"]
    run_training(tiny_model, "run", *SHORT_RUN_OVERRIDES, NO_GRADER, *settings)

    export_model(Path("run"), OUTPUT)

    model = load_exported_model()
    torch.testing.assert_close(
        compute_logits(model), compute_logits(load_model("run", "float32")[0]), atol=1e-4, rtol=0
    )
    assert (model.generation_config.eos_token_id, model.generation_config.stop_strings) == ([EOS, END_OF_TURN], ["ab"])
    assert read_generation_settings(OUTPUT) == ({"note": "```"}, ["ab"])
    base_sample = sample_parameters(load_model(tiny_model, "float32")[0])
    assert not are_fingerprints_close(base_sample, sample_parameters(model))
    validate_model_lineage(load_model(str(OUTPUT))[0], base_sample, "probe", "the base")
    (code,) = [token.content for token in MarkdownIt().parse(read_card()) if token.type == "fence"]
    variables = {}
    exec(code.replace("DIRECTORY_OR_HUB_ID", str(OUTPUT)).replace("=64", "=2"), variables)
    assert variables["template_kwargs"] == {"note": "```"}


@pytest.mark.usefixtures("moved_project")
def test_exported_rlfr_policy_generates_with_its_probes():
    export_model(Path("runs/rlfr"), OUTPUT)

    options = "State --probes runs/rlfr/probes --json --dtype float32 --temperature 0"
    actual, expected = (json.loads(run_command(f"generate {name} {options}").stdout) for name in (OUTPUT, "runs/rlfr"))
    assert actual["response"] == expected["response"]


def test_export_uses_trained_commit_after_hub_model_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commits = tmp_path / "hub/models--acme--tiny", ["a" * 40, "b" * 40]
    for seed, commit in enumerate(commits):
        save_model(repository / "snapshots" / commit, "gemma3", seed)
        (repository / "snapshots" / commit / "preprocessor_config.json").write_text(json.dumps({"size": seed}))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commits[0])
    policy = save_adapter_run("acme/tiny")
    (repository / "refs/main").write_text(commits[1])

    export_model(Path("run"), OUTPUT)

    torch.testing.assert_close(compute_logits(load_exported_model()), compute_logits(policy), atol=1e-4, rtol=0)
    assert json.loads((OUTPUT / "preprocessor_config.json").read_text()) == {"size": 0}
    assert ModelCard(read_card()).data.base_model == "acme/tiny"
    assert f"`acme/tiny` at revision `{commits[0]}`" in read_card()


@pytest.mark.usefixtures("moved_project")
def test_model_card_has_only_evaluations_of_exported_weights():
    with pytest.raises(UserError, match="--evaluation evals/base has no finished benchmark"):
        run_command(f"export runs/lora --out {OUTPUT} --evaluation evals/base")
    shutil.copytree("evals/base", "runs/lora/eval")

    result = run_command(f"export runs/lora --out {OUTPUT} --evaluation evals/lora")

    (row,) = [line for line in read_card().splitlines() if "custom" in line]
    assert row.endswith("maximum tokens: 6) | 0.0% | 0.0% to 49.0% | 4 |")
    assert "the model card omits it" in result.stderr


def test_model_card_shows_reward_names_as_text_and_omits_reward_options(tiny_model):
    save_adapter_run(tiny_model)
    name = "` | \\| <img src=x>\n\n# [a](b) ``"
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["rewards"] = [{"name": name, "type": "judge:score", "weight": 2, "path": "/home/user", "api_key": "hunter2"}]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))

    export_model(Path("run"), OUTPUT)

    page = MarkdownIt().enable("table").render(read_card())
    assert "<td><code>` | \\\\| &lt;img src=x&gt; # [a](b) ``</code></td>\n<td><code>judge:score</code></td>" in page
    assert not any(text in page for text in ("/home/user", "hunter2"))


@pytest.mark.usefixtures("moved_project")
@pytest.mark.parametrize(
    ("run", "output_directory", "message"),
    [
        *(("runs/lora", name, "not an empty directory") for name in ("runs/lora", "model", "facts", "lora.yaml")),
        *(("runs/lora", name, "is inside the") for name in ("runs/lora/checkpoint-9", "runs/rlfr/a", "model/a")),
        ("model", "exported", "neither a trained run"),
        ("missing", "exported", "not a directory"),
    ],
)
def test_export_rejects_invalid_path_without_writing(run, output_directory, message, tmp_path):
    expected_paths = set(tmp_path.rglob("*"))

    with pytest.raises(UserError, match=message):
        export_model(Path(run), Path(output_directory))

    assert set(tmp_path.rglob("*")) == expected_paths


def test_export_leaves_no_files_after_failure(tiny_model, monkeypatch):
    def raise_full_disk(_, directory, **__):
        (directory / "model.safetensors").write_text("incomplete")
        raise SafetensorError("No space left on device")

    save_adapter_run(tiny_model)
    with lock_directory(OUTPUT), pytest.raises(UserError, match="Another process"):
        export_model(Path("run"), OUTPUT)
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", raise_full_disk)
    with pytest.raises(UserError, match="No space left"):
        export_model(Path("run"), OUTPUT)
    monkeypatch.setattr(exporter, "get_free_memory", lambda _: 1000)
    with pytest.raises(UserError, match=r"GB of memory.*--dtype bfloat16"):
        export_model(Path("run"), OUTPUT)

    assert list(OUTPUT.iterdir()) == []


@pytest.mark.parametrize(
    ("lora", "update_scale", "message"),
    [({}, 1e4, "infinite values in torch.float16"), ({"layer_replication": [(0, 4), (3, 4)]}, 0, "cannot be merged")],
)
def test_export_rejects_adapter_without_equivalent_weights(tiny_model, lora, update_scale, message):
    save_adapter_run(tiny_model, lora, update_scale=update_scale)

    with pytest.raises(UserError, match=message):
        export_model(Path("run"), OUTPUT, ExportConfig(dtype="float16"))
