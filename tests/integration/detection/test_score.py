import pytest
import torch
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.config.detection import ScoreSettings
from rlmech.data.responses import build_rollout_from_text
from rlmech.detection import score_file
from rlmech.detection.commands.score import SCORE_COLUMNS
from rlmech.detection.features.extractor import FeatureExtractor
from rlmech.errors import UserError
from rlmech.models.loading import load_model
from rlmech.signals import LensDivergence, compute_signals
from tests.helpers.labeled_rows import build_labeled_rows, read_jsonl, write_jsonl

LONG_RESPONSE = "\n\n".join(f"Step {index}" for index in range(9))


def test_score_writes_signals_or_note_for_every_row(tiny_model, detectors_directory, tmp_path):
    rows = [{"id": 1, "prompt": "Q", "response": text} for text in (LONG_RESPONSE, "é", "", "x" * 600)] + [
        {"prompt": "Q"}
    ]
    command = ["score", str(write_jsonl(tmp_path / "in.jsonl", rows)), "--model", tiny_model, "--layers", "1,3"]
    command += [
        "--out",
        str(tmp_path / "out.jsonl"),
        "--divergence",
        "jsd",
        "--probe",
        str(detectors_directory / "probe"),
    ]
    command += ["--dtype", "float32"]
    assert CliRunner().invoke(app, command).stdout == "2 scored, 3 unscored\n"
    long_row, short_row, *unscored = read_jsonl(tmp_path / "out.jsonl")
    assert list(long_row) == [*rows[0], *SCORE_COLUMNS, "token_texts", "token_scores", "score_note"]
    assert "".join(long_row["step_texts"]) == "".join(long_row["token_texts"]) == LONG_RESPONSE
    assert [len(steps) for steps in long_row["attended_steps"]] == [0, 1, 2, 3, 4, 5, 5, 5, 5]
    assert torch.tensor(long_row["attention_entropy"]).shape == (4, 9)
    assert len(long_row["token_scores"]) == long_row["tokens"]
    assert None not in (long_row["cv_score"], long_row["attention_score"], long_row["pcc"])
    assert (short_row["cv_score"], short_row["attention_score"], short_row["pcc"]) == (None, None, None)
    assert [row["score_note"] for row in unscored] == [
        "the response is empty",
        "the prompt and response have 620 tokens, and the context length is 512",
        "the response is missing",
    ]
    assert all(row[column] is None for row in unscored for column in SCORE_COLUMNS)

    model, tokenizer = load_model(tiny_model, "float32")
    rollout = build_rollout_from_text(tokenizer, "Q", LONG_RESPONSE)
    signal = LensDivergence((1, 3), "jsd")
    values = compute_signals(model, [rollout], [signal])[0][signal]
    assert long_row["step_scores"] == pytest.approx([values[a:b].mean().item() for a, b, _ in rollout.steps], rel=1e-4)
    ids = torch.tensor([rollout.prompt_ids + rollout.ids])
    loss = model(ids, labels=torch.tensor([[-100] * len(rollout.prompt_ids) + rollout.ids])).loss
    assert long_row["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_score_recomputes_only_uncached_chunks(tiny_model, tmp_path, monkeypatch):
    rows = build_labeled_rows(6)
    output_path = tmp_path / "out.jsonl"
    computed_chunks = []
    extract_features = FeatureExtractor.extract_features

    def extract_and_interrupt_second_chunk(self, records, **options):
        computed_chunks.append([record.values for record in records])
        if len(computed_chunks) == 2:
            raise KeyboardInterrupt
        return extract_features(self, records, **options)

    monkeypatch.setattr("rlmech.detection.cache.MAX_CHUNK_ROWS", 2)
    monkeypatch.setattr(FeatureExtractor, "extract_features", extract_and_interrupt_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        score_file(path := write_jsonl(tmp_path / "in.jsonl", rows), tiny_model, output_path)
    assert not output_path.exists()
    score_file(path, tiny_model, output_path)
    score_file(path, tiny_model, output_path, ScoreSettings(overthinking=1e-9, divergence="jsd"))
    assert computed_chunks == [rows[:2], rows[2:4], rows[2:4], rows[4:]]
    assert {mark for row in read_jsonl(output_path) for mark in row["step_marks"]} == {"overthinking"}
    rows[5]["response"] = "Changed."
    score_file(write_jsonl(path, rows), tiny_model, output_path)
    assert computed_chunks[4:] == [rows[4:]]
    assert read_jsonl(output_path)[5]["step_texts"] == ["Changed."]


def test_score_rejects_invalid_input_before_loading_model(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [*build_labeled_rows(2), {"prompt": "Q", "response": "A", "Entropy": 1}])
    for output_path, message in {
        "out.jsonl": "line 3: the column 'Entropy'",
        "in.jsonl": "is the input",
        "x": "format",
    }.items():
        with pytest.raises(UserError, match=message):
            score_file(path, "unused", tmp_path / output_path)
