import pytest

from rlmech.cli import app
from rlmech.errors import UserError
from rlmech.evaluation import wording

RUN_CONFIG = "data: {source: a.csv, system_prompt: Be brief., examples: [{prompt: Say 7, response: 7}]}"


@pytest.fixture
def get_request_messages(server, number_problems_path, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(RUN_CONFIG)

    def run_eval_command(*options):
        common_options = ["--benchmark=custom", f"--data={number_problems_path}", "--limit=1", f"--server={server.url}"]
        app(["eval", "scripted", *common_options, f"--out={tmp_path / 'out'}", *options], standalone_mode=False)
        return [message["content"] for message in server.requests[-1]["messages"]]

    return run_eval_command


def test_ask_as_applies_run_prompt_settings(get_request_messages, tmp_path):
    assert get_request_messages(f"--ask-as={tmp_path / 'run'}") == ["Be brief.", "Say 7", "7", "Say 0"]
    with pytest.raises(UserError, match=r"a different evaluation.*examples"):
        get_request_messages("--system-prompt=Be brief.", "--instruction=")


def test_options_override_ask_as_prompt_settings(get_request_messages, tmp_path):
    options = ["--system-prompt=", "--instruction=Box it."]
    assert get_request_messages(f"--ask-as={tmp_path / 'run/config.yaml'}", *options) == [
        "Say 7",
        "7",
        "Say 0\n\nBox it.",
    ]


def test_wording_reads_recipe_and_rejects_directory_without_config(tmp_path):
    assert wording("quickstart")["examples"]
    with pytest.raises(UserError, match=r"has no config\.yaml"):
        wording(tmp_path)
