import pytest

from rlmech.errors import UserError
from rlmech.storage.atomic import write_text
from rlmech.storage.manifest import CHECKPOINT, MODEL, PROBE, PRUNING, RUN, identify_directory


def test_manifest_rejects_a_later_format_and_another_kind(tmp_path):
    with pytest.raises(UserError, match="Upgrade rlmech"):
        PROBE.validate_header({"format": PROBE.format + 1}, tmp_path)
    with pytest.raises(UserError, match="'probe' is expected"):
        PROBE.validate_header(CHECKPOINT.header, tmp_path)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["config.yaml", "rollouts/step-000001.jsonl"], RUN),
        (["config.yaml", "checkpoint-1/rlmech.json"], RUN),
        (["config.yaml", "summary.json", "removed.jsonl"], PRUNING),
        (["config.json", "pytorch_model.bin"], MODEL),
        (["config.yaml", "config.json", "summary.json"], None),
    ],
)
def test_identify_directory_distinguishes_artifacts_from_project_files(tmp_path, names, expected):
    for name in names:
        write_text(tmp_path / name, "")

    assert identify_directory(tmp_path) == expected
