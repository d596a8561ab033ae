"""Quoting, limits, ranges and references in configs."""

import random
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.config.run import Config, load_config, read_config
from rlmech.config.yaml_syntax import format_config
from rlmech.errors import UserError
from rlmech.runs.resolution import ResolvedConfig

LATEX_COMMANDS = [
    "boxed{}",
    "frac12",
    "times",
    "right)",
    "text{a}",
    "neq",
    "nabla",
    "alpha",
    "vec",
    "epsilon",
    "Lambda",
]
LATEX_COMMANDS += ["sqrt2", "cdot", "underline", "xi", "(", "_", "theta_1", "to "]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_config_text(text, *overrides):
    Path("child.yaml").write_text(text)
    return load_config("child.yaml", overrides)


@pytest.mark.parametrize("command", LATEX_COMMANDS)
def test_config_rejects_latex_in_double_quotes(command):
    with pytest.raises(UserError, match=r"`data\.examples\.0\.response` has .* single quotes"):
        load_config_text(f'extends: quickstart\ndata:\n  examples: [{{prompt: a, response: "So \\{command}"}}]')
    with pytest.raises(UserError, match=r"`data\.instruction` has .* single quotes"):
        load_config("quickstart", [f'data.instruction="So \\{command}"'])


def test_config_preserves_valid_escapes():
    config = load_config_text(r'{extends: quickstart, data: {instruction: "Q:\nthe\tanswer\r\n\\boxed \"\u00e9\""}}')
    assert config.data.instruction == 'Q:\nthe\tanswer\r\n\\boxed "é"'


def test_config_error_includes_key_of_invalid_interpolation():
    with pytest.raises(UserError, match=r"`data\.instruction`.*literal"):
        load_config_text("extends: quickstart\ndata: {instruction: '${n \\choose k}$'}")


def test_saved_config_loads_with_the_same_values():
    fragments = [
        "${",
        "}",
        "\\",
        "$",
        "???",
        "\n",
        "\t",
        "eq",
        "imes",
        " ",
        "1e3",
        "\x08",
        "\x85",
        "'",
        '"',
        "é",
        "#",
        "no",
    ]
    rng = random.Random(0)
    config = load_config("quickstart")
    texts = ["".join(rng.choices(fragments, k=rng.randint(1, 5))) for _ in range(400)]
    values = config.model_dump(mode="json")
    values["data"]["examples"] = [{"prompt": text, "response": "a"} for text in texts]

    loaded = load_config_text(format_config(config.export_values(values)))

    assert [example.prompt for example in loaded.data.examples] == texts


def test_format_1_saved_config_is_read_literally():
    text = "model: m\ndata:\n  instruction: ${n \\choose k}$\nprovenance:\n  format: 1\n"
    Path("config.yaml").write_text(text)
    assert read_config("config.yaml")["data"]["instruction"] == "${n \\choose k}$"


def build_nested_yaml(first_line, format_line):
    return "\n".join([first_line, *(format_line(level) for level in range(1, 12))])


@pytest.mark.parametrize(
    "text",
    [
        build_nested_yaml("a0: xxxxxxxxxx", lambda n: f"a{n}: " + f"${{a{n - 1}}}" * 10),
        build_nested_yaml("a0: xxxxxxxxxx", lambda n: f"a{n}: " + f"${{oc.select:a{n - 1},x}}" * 10),
        build_nested_yaml("a0: [x]", lambda n: f"a{n}: [" + f"'${{a{n - 1}}}'," * 10 + "]"),
        build_nested_yaml("a0: &a0 [x]", lambda n: f"a{n}: &a{n} [" + f"*a{n - 1}," * 10 + "]"),
        build_nested_yaml("a0: &a0 " + "x" * 10_000, lambda n: f"a{n}: &a{n} [" + f"*a{n - 1}," * 10 + "]"),
        "a1: " + "[" * 100_000 + "]" * 100_000,
        "a1: " + "${" * 5000 + "b" + "}" * 5000,
        "a1: ${a2}\na2: ${a1}",
    ],
    ids=["strings", "select", "lists", "aliases", "long_aliases", "depth", "interpolation_depth", "cycle"],
)
def test_config_rejects_expansion_beyond_the_limits_by_key(text):
    with pytest.raises(UserError, match=r"`a\d.*(limit|over \d+|cycle)"):
        load_config_text(text)


@pytest.mark.parametrize(
    "override",
    [
        *("trainer.max_steps=0", "trainer.max_steps=-2", "trainer.max_steps=true", "trainer.num_train_epochs=0"),
        *("trainer.learning_rate=-1", "trainer.learning_rate=.nan", "trainer.learning_rate=nan", "trainer.beta=-0.1"),
        *("trainer.temperature=.inf", "trainer.top_p=1.5", "trainer.adam_beta2=1", "trainer.seed=-1", "lora.r=0"),
        *("trainer.warmup_steps=-1", "trainer.epsilon=.nan", "lora.lora_dropout=1", "rewards.accuracy.weight=.nan"),
    ],
)
def test_dry_run_rejects_an_out_of_range_value_by_name(override):
    error = CliRunner().invoke(app, ["train", "quickstart", override, "--dry-run"]).exception
    assert isinstance(error, UserError) and override.partition("=")[0] in str(error)


def test_extends_does_not_inherit_the_output_directory():
    assert load_config_text("extends: quickstart").trainer["output_dir"] == "runs/child"
    assert load_config_text("extends: quickstart\ntrainer: {output_dir: other}").trainer["output_dir"] == "other"


def test_environment_values_are_exported_as_references(monkeypatch):
    monkeypatch.setenv("JUDGE_LOGIN", "DUMMY_LOGIN")
    options = {
        "direct": "${oc.env:JUDGE_LOGIN}",
        "indirect": "x-${.direct}",
        "password": "${oc.env:UNSET_PASSWORD,DUMMY_DEFAULT}",
        "api_key": "DUMMY_KEY",
        "copy": "${.api_key}",
        "url": "http://me:${oc.env:JUDGE_LOGIN}@127.0.0.1/v1",
        "literal_url": "http://me:DUMMY_PASSWORD@127.0.0.1/${oc.env:JUDGE_LOGIN}",
    }
    config = load_config_text("extends: quickstart\n" + format_config({"rewards": [{"type": "m:judge", **options}]}))
    derived = Config(**config.model_dump()).inherit_references(config)

    exported = derived.export_values(derived.model_dump(mode="json"))["rewards"][-1]

    assert (config.rewards[-1]["indirect"], config.rewards[-1]["copy"]) == ("x-DUMMY_LOGIN", "DUMMY_KEY")
    assert "DUMMY" not in str(exported)
    assert all(exported[key] == options[key] for key in ("direct", "indirect", "copy", "url"))


def test_read_config_resolves_only_the_requested_keys():
    Path("config.yaml").write_text("extends: quickstart\ntrainer: {hub_token: '${oc.env:UNSET_TOKEN}'}")
    assert read_config("config.yaml", keys=["data"])["data"]["holdout"] == 128
    with pytest.raises(UserError, match=r"`trainer\.hub_token`.*UNSET_TOKEN"):
        load_config("config.yaml")


def test_readme_config_samples_several_prompts_per_step():
    readme = (Path(__file__).parents[3] / "README.md").read_text()
    config_text = re.search(r"```yaml\n(.*?)```", readme, re.DOTALL)[1]
    resolved = ResolvedConfig(load_config_text(config_text))
    assert resolved.args.generation_batch_size // resolved.args.num_generations >= 8
    assert resolved.config.steps == "sentence"
