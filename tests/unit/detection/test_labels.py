import numpy as np

from rlmech.data.responses import read_responses
from rlmech.detection.dataset import FeatureDataset, FeatureRow
from rlmech.detection.labels import get_unit_labels, read_labels
from tests.helpers.labeled_rows import write_jsonl


def test_feature_dataset_excludes_unknown_response_from_negatives(tmp_path):
    def build_row(*labels):
        spans = [{"start": 2 * index, "end": 2 * index + 1, "label": label} for index, label in enumerate(labels)]
        return {"prompt": "Q", "response": "a b c ", "spans": spans}

    rows = [build_row("Supported"), build_row("Supported", "N/A"), build_row("Not Supported", "N/A")]
    labeled = read_labels(read_responses(write_jsonl(tmp_path / "in.jsonl", rows)))
    arrays = {"ends": np.array([2, 4, 6]), "confidence": np.zeros((3, 1))}
    dataset = FeatureDataset.from_rows(
        [FeatureRow(record, label, arrays) for record, label in labeled.rows], ["confidence"]
    )
    assert (dataset.response_indices.tolist(), dataset.labels.tolist()) == ([0, 0, 0, 2, 2], [0, 0, 0, 1, 0])
    assert dataset.aggregate_by_response(np.arange(5.0)).negative_risks.tolist() == [2]


def test_read_labels_parses_longfact_annotations(tmp_path):
    annotations = [
        {"span": "1990", "label": "Not Supported", "index": 15},
        {"span": "Rome", "label": "Insufficient Information", "index": None},
        {"span": "Paris", "label": "Supported", "index": 0},
    ]
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "In 1990. Then 1990. Rome. End."}]
    row = {"conversation": messages, "annotations": annotations}
    labeled = read_labels(read_responses(write_jsonl(tmp_path / "in.jsonl", [row])))
    ((_, spans),) = labeled.rows
    assert spans == [(14, 18, "Not Supported"), (20, 24, "Insufficient Information")]
    assert (labeled.unit, labeled.dropped_span_count) == ("step", 1)
    assert get_unit_labels(spans, [9, 20, 26, 30]).tolist() == [0, 1, -1, 0]


def test_read_labels_uses_column_or_grading(tmp_path):
    rows = [{"prompt": "Q", "response": r"\boxed{4}", "answer": answer, "OK": "yes"} for answer in (4, 5, None)]
    path = write_jsonl(tmp_path / "in.jsonl", rows)
    graded = read_labels(read_responses(path))
    assert ([label for _, label in graded.rows], graded.concept, graded.unlabeled_count) == ([False, True], "wrong", 1)
    inverted = read_labels(read_responses(path, extra_columns=["ok"]), "OK", invert=True)
    assert ([label for _, label in inverted.rows], inverted.concept) == ([False] * 3, "not ok")
    rows[2]["hallucinated"] = True
    assert read_labels(read_responses(write_jsonl(path, rows))).unlabeled_count == 2
