"""The private parts of transformers are as rlmech/compat/transformers_trainer.py expects."""

from pathlib import Path

from transformers import TrainingArguments

from rlmech.compat.transformers_trainer import find_optional_file, use_single_gpu


def test_use_single_gpu_sets_n_gpu(tmp_path):
    args = TrainingArguments(output_dir=str(tmp_path), use_cpu=True)
    assert args.n_gpu == 0
    use_single_gpu(args)
    assert args.n_gpu == 1


def test_find_optional_file_returns_none_for_a_missing_file(tiny_model):
    assert Path(find_optional_file(tiny_model, "config.json")) == Path(tiny_model, "config.json")
    assert find_optional_file(tiny_model, "processor_config.json") is None
