"""Every recipe runs two steps, on a tiny model of its own architecture and synthetic rows in its datasets' formats."""

import csv
import json

import pytest
from datasets import Dataset

from rlmech import load_config, train
from rlmech.config.composition import RECIPES_DIRECTORY, is_rlfr_config
from rlmech.runs.resolution import ResolvedConfig
from tests.helpers.run_factory import read_jsonl
from tests.helpers.tiny_models import TEMPLATE, build_model, build_tokenizer

GRPO_RECIPES = sorted(path.stem for path in RECIPES_DIRECTORY.glob("*.yaml") if not is_rlfr_config(path))
THINKING_TEMPLATE = TEMPLATE.replace("assistant: ", "assistant: <think>\n")
MODELS = {  # the architecture, the number of layers, whether the embeddings are is_tied, and the chat template
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 30, True, TEMPLATE),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": ("qwen2", 28, False, THINKING_TEMPLATE),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 28, True, TEMPLATE),
}


def save_tiny_model(name, path):
    architecture, num_layers, is_tied, template = MODELS[name]
    shape = {"num_hidden_layers": num_layers, "tie_word_embeddings": is_tied, "hidden_size": 8, "intermediate_size": 8}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    full_attention = {"layer_types": None, "use_sliding_window": False} if architecture == "qwen2" else {}
    build_model(architecture, **shape | full_attention).save_pretrained(path)
    build_tokenizer(template).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    rows = [{"problem": f"{n} + 1?", "solution": "Count.", "answer": str(n + 1)} for n in range(4)]
    chats = [[{"role": "user", "content": row["problem"]}, {"role": "assistant", "content": "Hm."}] for row in rows]
    extra = {"problem_type": "Algebra", "generations": ["<think>Hm.</think>"], "correctness_math_verify": [True]}
    open_r1 = Dataset.from_list([row | extra | {"messages": chat} for row, chat in zip(rows, chats, strict=True)])
    open_r1.to_parquet(directory / "openr1/data/train-00000-of-00001.parquet")
    (directory / "math500.jsonl").write_text(json.dumps(rows[0] | {"subject": "Algebra", "level": 1}))
    (directory / "aime2024.jsonl").write_text(json.dumps(rows[0] | {"answer": "001"}))
    with (directory / "gpqa.csv").open("w") as file:
        header = ["Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in "123")]
        csv.writer(file).writerows([header, ["Which?", *"wxyz"]])
    return directory


@pytest.mark.parametrize("recipe", GRPO_RECIPES)
def test_recipe_trains_two_steps_and_evaluates(recipe, dataset_directory, tmp_path):
    config = load_config(recipe)
    assert {"max_completion_length", "mask_truncated_completions"} <= set(config.trainer)
    assert ResolvedConfig(config).args.scale_rewards == "none"
    overrides = [f"model={save_tiny_model(config.model, tmp_path / 'model')}", f"trainer.output_dir={tmp_path / 'run'}"]
    overrides += [
        "trainer.max_steps=2",
        "trainer.max_completion_length=3",
        "trainer.num_generations=2",
        "data.holdout=0",
    ]
    overrides += ["trainer.per_device_train_batch_size=2", "trainer.gradient_accumulation_steps=1", "data.examples=[]"]
    benchmarks = config.eval.benchmarks if config.eval else []
    if recipe != "quickstart":
        assert (config.data.source, config.data.limit) == ("open-r1/OpenR1-Math-220k", 2000)
        assert {"math500", "aime2024", "gpqa_diamond"} <= set(benchmarks)
        overrides += [f"data.source={dataset_directory / 'openr1'}", "eval.samples=1", "eval.max_tokens=2"]
        overrides += [
            f"eval.data.{name}={dataset_directory}/{'gpqa.csv' if 'gpqa' in name else f'{name}.jsonl'}"
            for name in benchmarks
        ]
    summary = train(load_config(recipe, overrides))
    metrics = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2]
    assert all(metrics[1][f"rewards/{reward['name']}/mean"] is not None for reward in config.rewards)
    assert list(summary.get("eval", [])) == benchmarks
