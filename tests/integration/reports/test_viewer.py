import json

import pytest
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.reports.viewer import create_viewer_page
from tests.helpers.browser import HTML_INJECTION

STEPS = ["One 🙂.\n\n", "Two.\n\n", "Three.\n\n", "Four."]


def build_scored_row(prompt="Count.", steps=STEPS, **overrides):
    return {
        "prompt": prompt,
        "response": "".join(steps),
        "overthinking_threshold": 4.0,
        "step_texts": steps,
        "step_scores": [2.0, 1.0, 5.0, 3.0],
        "step_perplexity": [1.5, float("inf"), None, 2.0],
        "step_marks": [None, "shallow", "overthinking", None],
        "attended_steps": [[], [0], [1, 0], [1, 2]],
        "attended_weights": [[], [0.5], [0.2, 0.1], [0.3, 0.2]],
        "attention_entropy": [[1, 1, 1, 1], [1, 1, 3, 1]],
        **overrides,
    }


def build_rollout(advantage, **overrides):
    return {
        **{"group": 0, "prompt": [{"role": "user", "content": "Count."}], "answer": "4", "response": "".join(STEPS)},
        **{"tokens": 9, "truncated": False, "trained": True, "rewards": {"accuracy": 1.0, "tokens": None}},
        **{
            "steps": STEPS,
            "step_scores": {"depth": [2.0, 1.0, 5.0, 3.0]},
            "step_advantages": [advantage] * 4,
            **overrides,
        },
    }


@pytest.fixture
def open_viewer(open_page, tmp_path):
    def open_rows(rows, name="scored.jsonl", **options):
        write_rows(tmp_path / name, rows)
        create_viewer_page(tmp_path / name, tmp_path / "page.html", **options)
        return open_page(tmp_path / "page.html")

    return open_rows


@pytest.fixture
def run_directory(tmp_path):
    directory = tmp_path / "rlfr/train"
    for step in range(1, 6):
        write_rows(directory / f"rollouts/step-{step:06d}.jsonl", [build_rollout(0.1 * step), build_rollout(-0.5)])
    rewards = [{"name": "depth", "type": "reasoning_score", "threshold": None}]
    (directory / "config.yaml").write_text(json.dumps({"rewards": rewards, "provenance": {"format": 1}}))
    return directory


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def get_listed_prompts(page):
    return "".join(get_texts(page, "#list button > :first-child"))


@pytest.mark.parametrize("name", ["scored.jsonl", "scored.csv", "scored.parquet"])
def test_viewer_shows_step_scores_marks_and_attention(open_viewer, name):
    page = open_viewer([build_scored_row(risk=0.25)], name)
    assert [row.split("\t") for row in page.locator("#steps tr").all_inner_texts()] == [
        ["Step", "Text", "Reasoning Score", "Perplexity", "Attends to"],
        ["0", "One 🙂.", "2", "1.5", ""],
        ["1▼", "Two.", "1", "–", "0"],
        ["2▲", "Three.", "5", "–", "1▼0"],
        ["3", "Four.", "3", "2", "1▼2▲"],
    ]
    assert get_texts(page, "#fields > span") == ["row 1", "risk 0.25"]


def test_viewer_displays_all_signals_of_score_file_output(open_page, tiny_model, tmp_path):
    from rlmech.detection import score_file

    write_rows(tmp_path / "rows.jsonl", [{"question": "Count.", "steps": ["One 🙂.", "Two.", "Three.", "Four."]}])
    score_file(tmp_path / "rows.jsonl", tiny_model, tmp_path / "scored.jsonl")
    create_viewer_page(tmp_path / "scored.jsonl", tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert get_texts(page, "#steps .text") == [step.strip() for step in STEPS]
    assert (page.text_content("#notes"), get_texts(page, "#layers span")) == ("", ["layer 4", "layer 1"])
    assert [page.locator(f"#curve {selector}").count() for selector in (".point", ".point.shallow", ".arc")] == [
        4,
        1,
        3,
    ]


def test_viewer_synchronizes_curve_heatmap_and_step_table(open_viewer):
    page = open_viewer([build_scored_row()])
    heights = [float(point.split(",")[1]) for point in page.get_attribute("#curve polyline", "points").split()]
    assert sorted(range(4), key=heights.__getitem__) == [2, 3, 0, 1]
    assert page.locator("#curve .arc.shallow, #curve .arc.overthinking").count() == 2

    page.locator("#curve .point.overthinking").hover(force=True)
    assert (get_texts(page, ".current .text"), get_texts(page, ".attended .text")) == (["Three."], ["One 🙂.", "Two."])
    page.get_by_text("Two.").hover()
    band, point = (page.locator(f"#curve {selector}").bounding_box() for selector in (".band", ".point.shallow"))
    assert band["x"] < point["x"] < band["x"] + band["width"]

    opacity = page.evaluate("[...document.querySelector('canvas').getContext('2d').getImageData(0, 0, 4, 2).data]")[
        3::4
    ]
    assert opacity == [85, 85, 255, 85, 0, 0, 0, 0], "the last layer is the top row, relative to its mean"
    page.hover("canvas", position={"x": page.locator("canvas").bounding_box()["width"] * 0.6, "y": 5})
    assert page.get_attribute("canvas", "title") == "layer 2, step 2: 3 nats"


def test_viewer_aligns_token_and_span_offsets_after_emoji(open_viewer):
    tokens = ["One ", "", "🙂", ".\n\nTwo", ".\n\nThree.\n\nFour."]
    row = build_scored_row(
        token_texts=tokens, token_scores=[0, 0, 0.2, 1, 0], risk_spans=[{"start": 9, "end": 11, "label": "x"}]
    )
    page = open_viewer([row])
    assert get_texts(page, "[title^='Probe score 1']") == [".", "T", "wo"]
    assert get_texts(page, ".span") == ["wo"]
    assert page.locator(".span").evaluate("span => getComputedStyle(span).backgroundColor") == "rgba(217, 115, 13, 0.5)"


def test_viewer_sorts_filters_and_searches_traces(open_viewer):
    unmarked = {"step_marks": [None] * 4}
    rows = [
        build_scored_row("a", risk=9, flagged=True),
        build_scored_row("b", risk=None),
        build_scored_row("c", risk=10, flagged=True, **unmarked),
    ]
    page = open_viewer([*rows, build_scored_row("d", [*STEPS[:3], "Keyword"], risk=0.5, flagged=False)])
    assert get_listed_prompts(page) == "abcd"
    page.select_option("#sort", "risk")
    assert get_listed_prompts(page) == "dacb"
    page.click("#direction")
    assert (get_listed_prompts(page), page.text_content("#prompt")) == ("cadb", "c")
    page.press("#list button", "ArrowDown")
    assert page.text_content("#prompt") == "a"
    page.fill("#maximum", "9")
    assert get_listed_prompts(page) == "ad"
    page.fill("#maximum", "")
    for choice, expected in {"flagged: true": "ca", "With shallow steps": "adb"}.items():
        page.select_option("#filter", label=choice)
        assert get_listed_prompts(page) == expected
    for query, expected in {"keyword": "d", "absent": ""}.items():
        page.fill("#search", query)
        assert get_listed_prompts(page) == expected
    assert page.is_hidden("article")


def test_viewer_escapes_html(open_viewer):
    spans = [{"start": 0, "end": 4, "label": HTML_INJECTION}]
    row = build_scored_row(
        HTML_INJECTION, [HTML_INJECTION, "<!--<script>", "\ud83d", "x"], risk_spans=spans, score_note=HTML_INJECTION
    )
    page = open_viewer(
        [row | {HTML_INJECTION: HTML_INJECTION, "__proto__": 1}, build_scored_row()], "<img src=x>.jsonl"
    )
    assert page.locator("img").count() == 0
    assert page.title() == "<img src=x>.jsonl · rlmech"
    assert [get_texts(page, selector)[0] for selector in ("#prompt", "#notes", "#steps .text")] == [HTML_INJECTION] * 3
    assert f"{HTML_INJECTION} {HTML_INJECTION}" in page.text_content("#fields")


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (dict.fromkeys(list(build_scored_row())[2:]) | {"score_note": "too long"}, "too long"),
        ({"step_scores": [1.0]}, "there are 1 step_scores for 4 text segments"),
        ({"step_scores": [1, "x", 2, 3]}, "a column of scores has a non-numeric value"),
        ({"step_texts": ["other"]}, "the step_texts do not concatenate to the response"),
    ],
)
def test_viewer_shows_text_and_error_for_invalid_row(open_viewer, change, note):
    page = open_viewer([build_scored_row(**change)])
    assert page.text_content("#notes") == note
    assert "Four." in page.text_content("#steps")


def test_viewer_limit_selects_first_or_top_rows(open_page, tmp_path):
    rows = [
        {"q": str(n), "response": "Hi", "Risk": n % 5, "new_step_texts": ["Hi"], "new_step_scores": [n]}
        for n in range(7)
    ]
    source = tmp_path / "rows.jsonl"
    write_rows(source, rows)
    assert create_viewer_page(source, tmp_path / "page.html", limit=2, columns={"prompt": "q"}) == "the first 2 traces"
    options = ["--limit=2", "--top=risk", "--columns=prompt=q", "--prefix=new_", f"--out={tmp_path / 'page.html'}"]
    CliRunner().invoke(app, ["view", str(source), *options], catch_exceptions=False)
    page = open_page(tmp_path / "page.html")
    assert (get_listed_prompts(page), get_texts(page, "#steps td")) == ("43", ["0", "Hi", "4"])


def test_viewer_selects_evenly_spaced_steps_and_uses_checkpoint_threshold(open_page, run_directory, tmp_path):
    (run_directory / "checkpoint-5").mkdir()
    manifest = {"format": 1, "step": 5, "rewards": {"depth": {"threshold": 2.5}}}
    (run_directory / "checkpoint-5/rlmech.json").write_text(json.dumps(manifest))
    assert (
        create_viewer_page(run_directory.parent, tmp_path / "page.html", limit=7)
        == "6 traces from 3 of 5 training steps"
    )
    page = open_page(tmp_path / "page.html")
    assert get_texts(page, "#list button > :nth-child(2)")[::2] == [
        f"training step {n} · advantage 0.{n}" for n in (1, 3, 5)
    ]
    assert get_texts(page, "#steps td:first-child") == ["0", "1▼", "2▲", "3▲"]
    get_background_script = "span => getComputedStyle(span).backgroundColor"
    assert page.get_by_text("Two.").evaluate(get_background_script) == "rgba(43, 123, 186, 0.1)"
    page.locator("#list button").nth(1).click()
    assert page.get_by_text("Two.").evaluate(get_background_script) == "rgba(217, 115, 13, 0.5)"


def test_viewer_prefers_token_advantages_to_step_advantages(open_page, run_directory, tmp_path):
    row = build_rollout(0.5, token_texts=["One", "".join(STEPS)[3:]], token_advantages=[-1, 0.5])
    write_rows(run_directory / "rollouts/step-000001.jsonl", [row])
    create_viewer_page(run_directory, tmp_path / "page.html")
    assert get_texts(open_page(tmp_path / "page.html"), "[title='Advantage -1']") == ["One"]


def test_viewer_keeps_existing_page_on_invalid_input(run_directory, tmp_path):
    output_path = tmp_path / "page.html"
    output_path.write_text("old")
    source = tmp_path / "rows.jsonl"
    write_rows(source, [build_scored_row(risk=1)])
    (run_directory / "rollouts/step-000002.jsonl").write_text('{"steps": []}\n')
    for arguments, options, message in [
        ((tmp_path / "missing", output_path), {}, "does not exist"),
        ((run_directory / "rollouts", output_path), {}, "has no rollouts/"),
        ((run_directory / "rollouts/step-000001.jsonl", output_path), {}, "Pass the run directory"),
        ((run_directory, output_path), {}, r"step-000002.jsonl is damaged"),
        ((source, source), {}, r"must have the suffix \.html"),
        ((source, output_path), {"limit": 0}, "at least 1"),
        ((source, output_path), {"top": "rsk"}, "Did you mean 'risk'"),
    ]:
        with pytest.raises(UserError, match=message):
            create_viewer_page(*arguments, **options)
    assert output_path.read_text() == "old"
