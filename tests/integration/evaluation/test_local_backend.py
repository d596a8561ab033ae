import shutil

import pytest

from rlmech.data.writers import format_yaml
from rlmech.errors import UserError
from rlmech.evaluation import EvalSettings, compare, evaluate
from rlmech.evaluation.backends import LocalBackend
from rlmech.storage.checkpoints import write_completion_marker
from tests.helpers.mock_server import read_jsonl
from tests.helpers.tiny_models import save_model


@pytest.fixture
def make_settings(number_problems_path):
    def build_settings(**changes):
        defaults = {"benchmarks": "custom", "data": number_problems_path, "limit": 3, "samples": 2, "max_tokens": 6}
        return EvalSettings(**defaults | {"instruction": "", "dtype": "float32"} | changes)

    return build_settings


def test_evaluate_ignores_checkpoint_sampling_defaults(greedy_default_model, make_settings, tmp_path):
    evaluate(greedy_default_model, make_settings(limit=1, samples=4), tmp_path / "out")
    assert len({sample["response"] for sample in read_jsonl(tmp_path / "out/samples.jsonl")}) > 1


def test_max_tokens_defaults_to_context_length(tiny_model, make_settings, tmp_path):
    summary = evaluate(tiny_model, make_settings(limit=1, samples=None, max_tokens=None, temperature=0), tmp_path / "a")
    assert summary["custom"]["settings"]["max_tokens"] == 512
    with pytest.raises(UserError, match="custom: Prompt 1 is too long"):
        evaluate(tiny_model, make_settings(instruction="long " * 200), tmp_path / "b")


def test_resumed_evaluation_matches_uninterrupted_evaluation(tiny_model, make_settings, tmp_path, monkeypatch):
    evaluate(tiny_model, make_settings(), tmp_path / "uninterrupted")
    generate = LocalBackend.generate
    request_counts = []

    def interrupt_after_four(self, task, requests):
        request_counts.append(len(requests))
        yield from generate(self, task, requests[:4])
        if len(requests) > 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(LocalBackend, "generate", interrupt_after_four)
    with pytest.raises(KeyboardInterrupt):
        evaluate(tiny_model, make_settings(), tmp_path / "out")
    with pytest.raises(UserError, match="has not finished"):
        compare(tmp_path / "uninterrupted", tmp_path / "out")
    (progress,) = (tmp_path / "out/progress").iterdir()
    progress.write_bytes(progress.read_bytes()[:-10])

    for _ in range(2):
        evaluate(tiny_model, make_settings(batch_size=2), tmp_path / "out")
    assert request_counts == [6, 3]
    assert read_jsonl(tmp_path / "out/samples.jsonl") == read_jsonl(tmp_path / "uninterrupted/samples.jsonl")


def test_evaluate_does_not_reuse_samples_after_weights_change(make_settings, tmp_path):
    model = save_model(tmp_path / "model")
    output_directory = tmp_path / "out"
    evaluate(model, make_settings(), output_directory)
    old_samples = read_jsonl(output_directory / "samples.jsonl")
    save_model(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="weights"):
        evaluate(model, make_settings(), output_directory)
    evaluate(model, make_settings(), output_directory, set_aside=True)
    assert (
        read_jsonl(output_directory / "earlier-1/samples.jsonl")
        == old_samples
        != read_jsonl(output_directory / "samples.jsonl")
    )


def test_curve_includes_base_model_complete_checkpoints_and_final_model(tiny_model, make_settings, tmp_path):
    from peft import LoraConfig, get_peft_model

    from rlmech.models.loading import hash_parameters, load_model

    run_directory = tmp_path / "run"
    output_directory = tmp_path / "out"
    peft_model = get_peft_model(
        load_model(tiny_model)[0], LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    peft_model.save_pretrained(run_directory / "checkpoint-2")
    shutil.copytree(run_directory / "checkpoint-2", run_directory / "checkpoint-12")
    save_model(run_directory / "final", seed=1)
    base_hash = hash_parameters(load_model(tiny_model, "float32")[0])
    provenance = {"base_model": tiny_model, "dtype": "float32", "model_fingerprint": base_hash}
    (run_directory / "config.yaml").write_text(format_yaml({"provenance": provenance}))
    write_completion_marker(run_directory / "checkpoint-2", 2)
    write_completion_marker(run_directory / "final", 10)

    summary = evaluate(str(run_directory), make_settings(checkpoints="all"), output_directory)["custom"]
    assert [point["step"] for point in summary["curve"]] == [0, 2, 10]
    assert (output_directory / "curve.png").exists()
    assert not compare(output_directory / "step-0", output_directory / "step-2")["custom"]["same_weights"]
    assert evaluate(str(run_directory), make_settings(), tmp_path / "last")["custom"]["settings"] == summary["settings"]
    with pytest.raises(UserError, match="requires a run directory"):
        evaluate(tiny_model, make_settings(checkpoints="all"), output_directory)
    with pytest.raises(UserError, match="other than a checkpoint curve"):
        evaluate(str(run_directory), make_settings(checkpoints="all"), tmp_path / "last")
