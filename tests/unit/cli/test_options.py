"""Parsing of options, and reporting of errors."""

import inspect
import logging
import pkgutil
import sys

import pytest
from typer import Typer
from typer.testing import CliRunner

from rlmech.cli import app, main
from rlmech.cli.registration import register_command
from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.commands import AuditConfig, GenerateConfig, GradeConfig, ViewConfig
from rlmech.config.detection import FitSettings, PredictConfig
from rlmech.config.evaluation import EvalSettings
from rlmech.errors import UserError
from rlmech.utils.logging import create_progress_bar, set_log_level
from scripts.train import select_command


@pytest.fixture(autouse=True)
def process_state(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["rlmech"])
    monkeypatch.setattr("rlmech.cli.configure_process", lambda: None)
    yield
    set_log_level(logging.INFO)


def parse_arguments(schema, arguments, **fallback_values):
    results = []

    def store_settings(options: SchemaOptions[schema]):
        results.append(options.validate_values(**fallback_values))

    test_app = Typer()
    register_command(test_app, "command", store_settings)
    CliRunner().invoke(test_app, arguments, catch_exceptions=False)
    return results[0]


def get_exit_message(command_line):
    sys.argv[1:] = command_line.split()
    with pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code


def test_schema_options_default_to_the_schema():
    assert parse_arguments(FitSettings, []) == FitSettings()
    assert parse_arguments(EvalSettings, [], benchmarks=["gsm8k"]) == EvalSettings(benchmarks=["gsm8k"])


def test_schema_options_parse_scalars_lists_and_mappings():
    arguments = "--invert --fpr 0.1 --layers 2,4 --columns prompt=q --columns response=r --chat-template-kwargs"
    settings = parse_arguments(FitSettings, [*arguments.split(), "{think: false}"])
    assert settings == FitSettings(
        invert=True,
        fpr=0.1,
        layers=[2, 4],
        columns={"prompt": "q", "response": "r"},
        chat_template_kwargs={"think": False},
    )


def test_schema_options_override_fallback_values_with_empty_values():
    arguments = ["--instruction", "", "--stop-strings", "", "--temperature", "0"]
    settings = parse_arguments(EvalSettings, arguments, benchmarks=["gsm8k"], instruction="Box it.", system_prompt="Hi")
    assert (settings.instruction, settings.stop_strings, settings.temperature) == ("", [], 0)
    assert settings.system_prompt == "Hi"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--top-p 2", "^--top-p: Input should be less than or equal to 1"),
        ("--dtype int8", "^--dtype: Input should be 'auto'"),
        ("--split test", "^`config`, `split` and `columns` require `data`"),
        ("--chat-template-kwargs {a=1}", "^--chat-template-kwargs must be a mapping"),
    ],
)
def test_schema_options_error_includes_the_invalid_flag(arguments, message):
    with pytest.raises(UserError, match=message):
        parse_arguments(EvalSettings, arguments.split(), benchmarks=["gsm8k"])


@pytest.mark.parametrize(
    ("schema", "function_name"),
    [
        (AuditConfig, "rlmech.runs.audit:audit_rewards"),
        (GenerateConfig, "rlmech.rlfr.generate:generate"),
        (GradeConfig, "rlmech.evaluation:grade_file"),
        (PredictConfig, "rlmech.detection:run_detector"),
        (ViewConfig, "rlmech.reports.viewer:create_viewer_page"),
    ],
)
def test_python_function_has_the_defaults_of_its_command(schema, function_name):
    parameters = inspect.signature(pkgutil.resolve_name(function_name)).parameters
    parameter_names = {"prompts": "prompt_count", "truth": "truth_reward"}
    defaults = {name: parameters[parameter_names.get(name, name)].default for name in schema.model_fields}
    assert defaults == dict(schema())


def test_main_prints_a_user_error_as_one_line():
    assert get_exit_message("train quickstart modle=x") == "Error: Unknown key 'modle'. Did you mean 'model'?"


@pytest.mark.parametrize("command", ["--verbose train", "train --verbose", "rlfr --verbose run", "rlfr run --verbose"])
def test_verbose_flag_prints_the_traceback(command):
    message = get_exit_message(f"{command} quickstart modle=x")
    assert message.startswith("Traceback")
    assert message.endswith("Did you mean 'model'?")


def test_verbose_traceback_omits_the_invalid_value():
    message = get_exit_message("train quickstart --verbose --dry-run rewards.reasoning_score.divergence=DUMMY")
    assert "rewards.reasoning_score.divergence" in message
    assert "DUMMY" not in message


@pytest.mark.parametrize("command", ["--quiet train", "train --quiet"])
def test_quiet_flag_hides_progress_bars_but_not_errors(command):
    assert get_exit_message(f"{command} quickstart modle=x").startswith("Error:")
    assert create_progress_bar().disable


@pytest.mark.parametrize(
    ("flag", "expected_hint"),
    [("--max_steps", "trainer.max_steps=VALUE"), ("--model", "as model=VALUE"), ("--dryrun", "options: --dry-run")],
)
def test_train_suggests_a_replacement_for_an_unknown_flag(flag, expected_hint):
    result = CliRunner().invoke(app, ["train", "quickstart", flag, "2"])
    assert result.exit_code == 2
    assert expected_hint in result.stderr


@pytest.mark.parametrize("command", [["train"], ["rlfr", "run"]])
def test_devices_option_requires_dry_run(command):
    result = CliRunner().invoke(app, [*command, "unread.yaml", "--devices", "8"])
    assert "requires --dry-run" in str(result.exception)


@pytest.mark.parametrize(
    ("config", "expected_command"),
    [("quickstart", ["train"]), ("rlfr-quickstart", ["rlfr", "run"]), ("missing.yaml", ["train"])],
)
def test_train_script_selects_the_command_from_the_config(config, expected_command):
    assert select_command(["--verbose", config, "trainer.max_steps=1"]) == expected_command
