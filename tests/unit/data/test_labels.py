import pytest

from rlmech.config.rlfr import AnnotationsConfig
from rlmech.data.responses import read_responses
from rlmech.data.writers import write_rows
from rlmech.detection.labels import get_unit_labels, read_labels
from rlmech.errors import UserError
from rlmech.rlfr.labelers.annotations import read_annotations


def write_spans(tmp_path, labels, column="spans"):
    spans = [{"start": index, "end": index + 1, "label": label} for index, label in enumerate(labels)]
    write_rows(tmp_path / "in.jsonl", [{"prompt": "Q", "response": "x" * len(labels), column: spans}])
    return str(tmp_path / "in.jsonl")


def read_detector_targets(source, column=None):
    ((_, spans),) = read_labels(read_responses(source, extra_columns=[column] if column else []), column).rows
    return get_unit_labels(spans, [span.end for span in spans]).tolist()


def read_claim_labels(source):
    return [claim["label"] for claim in read_annotations(AnnotationsConfig(source=source))[0]["claims"]]


def test_span_labels_agree_between_detectors_and_rlfr(tmp_path):
    source = write_spans(tmp_path, ["correct", "SUPPORTED", "not-supported", "Evident Conflict", "N/A", None])
    assert read_detector_targets(source) == [0, 0, 1, 1, -1, -1]
    assert read_claim_labels(source) == ["Supported"] * 2 + ["Not Supported"] * 2 + ["Insufficient Information"] * 2


@pytest.mark.parametrize("read_span_labels", [read_detector_targets, read_claim_labels])
def test_span_label_is_rejected_if_unknown(tmp_path, read_span_labels):
    with pytest.raises(UserError, match="line 1: the span label 'Suported' is unknown"):
        read_span_labels(write_spans(tmp_path, ["Suported"]))


def test_boolean_span_label_marks_detector_target_and_is_rejected_as_claim_truth(tmp_path):
    source = write_spans(tmp_path, [True, "no", 0])
    assert read_detector_targets(source) == [1, 0, 0]
    with pytest.raises(UserError, match="'True' is unknown"):
        read_claim_labels(source)


def test_custom_span_column_accepts_one_concept_label(tmp_path):
    assert read_detector_targets(write_spans(tmp_path, ["loud", "no", "Loud"], "tone"), "tone") == [1, 0, 1]
    for labels in (["loud", "quiet"], ["quiet", "yes"]):
        with pytest.raises(UserError, match="'quiet' is unknown"):
            read_detector_targets(write_spans(tmp_path, labels, "tone"), "tone")
