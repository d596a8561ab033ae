import json
import shutil

import pytest
import yaml
from peft import LoraConfig, get_peft_model

from rlmech.data.writers import write_rows
from rlmech.evaluation import EvalSettings, evaluate
from rlmech.generation.engine import GenerationEngine
from tests.helpers.mock_server import read_jsonl, run_command
from tests.helpers.tiny_models import TEMPLATE, build_model, build_tokenizer, save_model

SWITCHABLE_TEMPLATE = TEMPLATE.replace(
    "assistant: {%", "assistant: {{ '' if enable_thinking is false else '<think>' }}{%"
)
ROWS = [{"prompt": f"Say {number}", "answer": number} for number in range(6)]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A project with a run that trained on 4 of the 6 rows of `rows.jsonl`, with thinking off and a stop string."""
    directory = tmp_path_factory.mktemp("project")
    build_tokenizer(SWITCHABLE_TEMPLATE).save_pretrained(save_model(directory / "model"))
    write_rows(directory / "rows.jsonl", ROWS)
    trainer = {"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 2}
    trainer |= {"chat_template_kwargs": {"enable_thinking": False}, "generation_kwargs": {"stop_strings": ["Q:"]}}
    config = {
        "model": str(directory / "model"),
        "dtype": "float32",
        "lora": {"r": 2},
        "data": {
            "source": str(directory / "rows.jsonl"),
            "holdout": 2,
            "system_prompt": "Count.",
            "instruction": "Go.",
        },
        "rewards": [{"type": "accuracy"}],
        "trainer": trainer | {"output_dir": str(directory / "run")},
    }
    (directory / "run.yaml").write_text(yaml.safe_dump(config))
    run_command("train", directory / "run.yaml")
    return directory


@pytest.fixture
def sampled_prompts(monkeypatch):
    """The token ids of every prompt that the generation engine receives."""
    prompts = []
    generate = GenerationEngine.generate

    def record_prompts(self, rows, *args, **kwargs):
        prompts.extend(row.prompt for row in rows)
        return generate(self, rows, *args, **kwargs)

    monkeypatch.setattr(GenerationEngine, "generate", record_prompts)
    return prompts


@pytest.fixture
def run_eval(tmp_path):
    write_rows(tmp_path / "test.jsonl", ROWS)

    def run_eval_command(model, *options, out="out"):
        common_options = [
            "--benchmark=custom",
            f"--data={tmp_path / 'test.jsonl'}",
            "--max-tokens=4",
            "--dtype=float32",
        ]
        output = run_command("eval", model, *common_options, "--instruction=", f"--out={tmp_path / out}", *options)
        return json.loads((tmp_path / out / "summary.json").read_text())["custom"] | {"output": output}

    return run_eval_command


def decode_prompts(prompts):
    return [build_tokenizer().decode(prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "options", "expected_ending", "expected_stop_strings"),
    [
        ("run", [], "assistant: ", ["Q:"]),
        ("run/final", [], "assistant: ", ["Q:"]),
        ("run", ["--chat-template-kwargs={}", "--stop-strings="], "assistant: <think>", []),
        ("model", [], "assistant: <think>", []),
        ("model", ['--chat-template-kwargs={"enable_thinking": false}'], "assistant: ", []),
    ],
)
def test_eval_applies_generation_settings(
    project_directory, run_eval, sampled_prompts, name, options, expected_ending, expected_stop_strings
):
    summary = run_eval(project_directory / name, "--limit=1", *options)
    assert decode_prompts(sampled_prompts) == [f"<s>user: Say 0<end>{expected_ending}"]
    assert summary["settings"]["stop_strings"] == expected_stop_strings


def test_eval_applies_run_settings_to_served_adapter(project_directory, run_eval, server):
    server.model_entries = [{"id": "tuned", "root": str(project_directory / "run/final")}]
    summary = run_eval("tuned", f"--server={server.url}")
    request = server.requests[0]
    assert (request["chat_template_kwargs"], request["stop"]) == ({"enable_thinking": False}, ["Q:"])
    assert summary["training_overlap"] == 4


def test_curve_applies_run_settings_to_base_model(project_directory, run_eval, sampled_prompts, tmp_path):
    summary = run_eval(project_directory / "run", "--limit=1", "--checkpoints=all")
    assert [point["step"] for point in summary["curve"]] == [0, 1]
    assert decode_prompts(sampled_prompts) == ["<s>user: Say 0<end>assistant: "] * 2
    comparison = json.loads(run_command("compare", tmp_path / "out/step-0", tmp_path / "out/step-1", "--json"))
    assert comparison["custom"]["settings_that_differ"] == {}


def test_eval_resumes_format_1_evaluation_without_run_settings(project_directory, run_eval, sampled_prompts, tmp_path):
    run_eval(project_directory / "run", "--limit=1", "--chat-template-kwargs={}", "--stop-strings=")
    manifest = json.loads((tmp_path / "out/evaluation.json").read_text())
    for key in ("chat_template_kwargs", "stop_strings", "grader_version"):
        del manifest["benchmarks"]["custom"][key]
    (tmp_path / "out/evaluation.json").write_text(json.dumps({"format": 1, "benchmarks": manifest["benchmarks"]}))

    for _ in range(2):
        assert "chat_template_kwargs" not in run_eval(project_directory / "run", "--limit=1")["settings"]
    assert len(sampled_prompts) == 1


def test_eval_ends_response_at_stop_string(tiny_model, run_eval, tmp_path):
    run_eval(tiny_model, "--max-tokens=12", out="full")
    full_sample = next(
        sample
        for sample in read_jsonl(tmp_path / "full/samples.jsonl")
        if any(map(str.isalnum, sample["response"][1:-1]))
    )
    stop_string = next(character for character in full_sample["response"][1:] if character.isalnum())

    run_eval(tiny_model, "--max-tokens=12", f"--stop-strings={stop_string}")

    sample = next(
        sample for sample in read_jsonl(tmp_path / "out/samples.jsonl") if sample["problem"] == full_sample["problem"]
    )
    assert (sample["response"], sample["truncated"]) == (full_sample["response"].partition(stop_string)[0], False)
    assert sample["tokens"] < full_sample["tokens"]


@pytest.mark.parametrize(
    "prompt",
    [
        [{"role": "user", "content": "Say 1"}, {"role": "assistant", "content": "<think>Well"}],
        "<s>user: Say 1<end>assistant: <think>Well",
    ],
    ids=["prefill", "rendered"],
)
def test_eval_continues_prompt(tiny_model, run_eval, sampled_prompts, tmp_path, prompt):
    write_rows(tmp_path / "test.jsonl", [{"prompt": prompt, "answer": 1}])
    run_eval(tiny_model, "--instruction=Box it.")
    assert decode_prompts(sampled_prompts) == ["<s>user: Say 1\n\nBox it.<end>assistant: <think>Well"]
    assert read_jsonl(tmp_path / "out/samples.jsonl")[0]["response"].startswith("<think>")


def test_eval_loads_adapter_with_added_tokens(tiny_model, run_eval, sampled_prompts, tmp_path):
    tokenizer = build_tokenizer()
    model = build_model()
    tokenizer.add_tokens(["<plan>", "</plan>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.name_or_path = tiny_model
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    write_rows(tmp_path / "test.jsonl", [{"prompt": "Write a </plan>", "answer": 1}])

    assert run_eval(tmp_path / "adapter")["problems"] == 1
    assert len(tokenizer) - 1 in sampled_prompts[0]


def test_eval_reports_training_overlap_without_holdout(project_directory, run_eval):
    assert "4 of the 6 problems are in the run's training data" in run_eval(project_directory / "run")["output"]
    assert run_eval(project_directory / "model", out="base")["training_overlap"] is None


@pytest.mark.parametrize(("has_source", "expected_count"), [(True, 4), (False, 2)])
def test_eval_counts_overlap_without_prompt_record(project_directory, run_eval, tmp_path, has_source, expected_count):
    run_directory = shutil.copytree(project_directory / "run", tmp_path / "run")
    (run_directory / "training_prompts.json").unlink(missing_ok=True)
    if not has_source:
        config_path = run_directory / "config.yaml"
        config_path.write_text(config_path.read_text().replace("rows.jsonl", "deleted.jsonl"))
    assert run_eval(run_directory)["training_overlap"] == expected_count


def test_evaluate_loads_the_model_with_model_init_kwargs(tmp_path):
    commit = "a" * 40
    snapshot = save_model(tmp_path / "cache/models--team--base/snapshots" / commit)
    write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    settings = EvalSettings(benchmarks="custom", data=str(tmp_path / "rows.jsonl"), samples=1, max_tokens=1)
    init_kwargs = {"revision": commit, "cache_dir": str(tmp_path / "cache"), "local_files_only": True}

    actual = evaluate("team/base", settings, tmp_path / "hub", model_init_kwargs=init_kwargs)["custom"]
    expected = evaluate(snapshot, settings, tmp_path / "local")["custom"]

    assert actual["settings"]["weights"] == expected["settings"]["weights"]
