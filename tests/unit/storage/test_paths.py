from rlmech.storage.atomic import write_text
from rlmech.storage.paths import resolve_stored_path


def test_resolve_stored_path_returns_longest_existing_suffix(tmp_path):
    for name in ("models/base", "runs/base", "runs/renamed/warmup"):
        write_text(tmp_path / name / "config.json", "{}")
    artifact_directory = tmp_path / "runs/renamed/train/final"

    assert resolve_stored_path("/moved/models/base", artifact_directory) == str(tmp_path / "models/base")
    assert resolve_stored_path("/moved/runs/old/warmup", artifact_directory) == str(tmp_path / "runs/renamed/warmup")
    assert resolve_stored_path("models/base", artifact_directory) == "models/base"
