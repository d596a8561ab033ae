"""The manual's configs, commands and Python examples run as written, on a tiny model at a tiny size."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlmech import load_config, train
from rlmech.cli import app
from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.data.writers import write_rows
from rlmech.evaluation import benchmarks
from rlmech.runs.resolution import ResolvedConfig
from tests.helpers.docs import read_code_blocks
from tests.helpers.labeled_rows import build_labeled_rows
from tests.helpers.mock_server import build_boxed_completion
from tests.helpers.toy_fact_model import build_rlfr_overrides

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_RUN = ["trainer.max_steps=1", "trainer.max_completion_length=6", "data.holdout=2", "data.limit=16"]
SHORT_RUN += ["trainer.per_device_train_batch_size=8", "rewards.reasoning_score.layers=[1]"]
EXTRA_ARGUMENTS = {
    "train": SHORT_RUN,
    "audit": [*SHORT_RUN, "--prompts", "2"],
    "eval": ["--max-tokens", "4", "--samples", "1"],
    "detect fit": ["--force"],
}
# In the order in which a reader creates the files that later pages use. The other pages show only launchers.
COMMAND_PAGES = ["README.md", "docs/getting-started.md"]
COMMAND_PAGES += [f"docs/guides/{name}.md" for name in ("evaluation", "detection", "inspecting", "rlfr")]
PYTHON_PAGES = ["docs/guides/evaluation.md", "docs/reference/data.md", "docs/reference/grading.md"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_rewards.py").write_text(read_code_blocks("docs/guides/rewards.md", "python")[0])
    Path("my_tools.py").write_text(read_code_blocks("docs/guides/training.md", "python")[0])


@pytest.fixture
def user_files(tiny_model, few_resamples, monkeypatch):
    """The examples' input files, a finished quickstart run, and `problems.csv` in place of every benchmark."""
    Path("mine.yaml").write_text(read_code_blocks("README.md", "yaml")[0].replace(REAL_MODEL, tiny_model))
    Path("problems.csv").write_text("prompt,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(16)))
    Path("responses.csv").write_text("response,answer\nIt is 4.,4\n")
    for name in ("traces.jsonl", "labeled.jsonl"):
        write_rows(Path(name), build_labeled_rows(60))
    read_records = benchmarks.read_records
    monkeypatch.setattr(benchmarks, "read_records", lambda _, *args, **__: read_records("problems.csv", *args, limit=2))
    run_command(["train", "quickstart", f"model={tiny_model}", "data.examples=[]", "trainer.save_steps=1", *SHORT_RUN])


def list_commands(page):
    """Return the arguments of each line that calls rlmech, without its launcher."""
    script = "".join(read_code_blocks(page, "bash"))
    lines = re.findall(r"^(?:accelerate launch .* -m )?rlmech ([a-z].*)", script, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def run_command(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)


@pytest.mark.parametrize("page", ["README.md", "docs/guides/training.md", "docs/guides/rewards.md"])
def test_documented_configs_are_valid(page):
    for block in read_code_blocks(page, "yaml"):
        Path("example.yaml").write_text(block)
        assert ResolvedConfig(load_config("example.yaml")).rewards


def test_documented_rlfr_config_is_valid():
    Path("example.yaml").write_text(read_code_blocks("docs/guides/rlfr.md", "yaml")[0])

    assert load_rlfr_config("example.yaml").rlfr.judge.model == "my-judge"


def test_documented_custom_reward_trains(tiny_model):
    Path("example.yaml").write_text(read_code_blocks("docs/guides/rewards.md", "yaml")[1])
    overrides = [f"model={tiny_model}", "data.limit=8", "data.holdout=0", "rewards.reasoning_score=null"]

    train(load_config("example.yaml", [*overrides, "trainer.max_steps=1", "trainer.max_completion_length=8"]))

    assert '"rewards/Confidence/mean": -' in Path("runs/example/metrics.jsonl").read_text()


def test_documented_python_script_trains(tiny_model):
    namespace = {}

    exec(read_code_blocks("docs/guides/training.md", "python")[1].replace(REAL_MODEL, tiny_model), namespace)

    assert namespace["trainer"].state.global_step == 2


@pytest.mark.usefixtures("user_files")
def test_documented_commands_and_python_examples_run(tiny_model, toy_fact_model, server):
    server.reply = lambda request: build_boxed_completion(1)
    replacements = {REAL_MODEL: tiny_model, "MODEL": tiny_model, "http://localhost:8000/v1": server.url}
    for page in COMMAND_PAGES:
        assert list_commands(page)
        for words in list_commands(page):
            extra_arguments = EXTRA_ARGUMENTS.get(words[0], EXTRA_ARGUMENTS.get(" ".join(words[:2]), []))
            if "quickstart" in words:
                extra_arguments = [*extra_arguments, f"model={tiny_model}", "data.examples=[]"]
            if words[0] == "rlfr":
                extra_arguments = build_rlfr_overrides(toy_fact_model, "runs/rlfr-quickstart")
            run_command([*(replacements.get(word, word) for word in words), *extra_arguments])
        if page == "docs/getting-started.md":
            Path("evals").rename("earlier-evals")
    for page in PYTHON_PAGES:
        for example in read_code_blocks(page, "python"):
            exec(example.replace("samples=1", "samples=1, max_tokens=4"), {})
