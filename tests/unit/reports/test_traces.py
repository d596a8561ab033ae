import pytest

from rlmech.data.responses import read_responses
from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.reports.traces import build_scored_trace
from rlmech.reports.viewer import create_viewer_page


def test_viewer_accepts_evaluation_directory_or_samples_file(tmp_path):
    directory = tmp_path / "eval"
    output_path = tmp_path / "page.html"
    directory.mkdir()
    (directory / "evaluation.json").write_text("{}")
    with pytest.raises(UserError, match="no graded samples yet"):
        create_viewer_page(directory, output_path)
    with_prompt = {"benchmark": "math500", "problem": "d6c0", "prompt": "Count.", "response": "Four.", "tokens": 2}
    without_prompt = {"benchmark": "gpqa_main", "problem": "a1b2", "response": "B", "tokens": 1}
    write_rows(directory / "samples.jsonl", [with_prompt, without_prompt])
    for path in (directory, directory / "samples.jsonl"):
        assert create_viewer_page(path, output_path) == "2 traces"
        assert all(text in output_path.read_text() for text in ("Count.", "Four.", "a1b2"))
    assert "highest in tokens" in create_viewer_page(directory, output_path, top="tokens")


def test_scored_trace_prompt_ignores_turns_after_last_response(tmp_path):
    turns = [("user", "Count."), ("assistant", "One."), ("user", "Thanks.")]
    write_rows(tmp_path / "a.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    (trace,) = map(build_scored_trace, read_responses(tmp_path / "a.jsonl"))
    assert (trace.prompt, trace.steps) == ("Count.", ["One."])
