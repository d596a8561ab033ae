import datasets
import huggingface_hub
import pytest

from rlmech.data.sources import SourceError, load_problems

COMMIT = "a" * 40
CARD = """---
configs:
- {config_name: main, data_files: main.csv}
- {config_name: diamond, data_files: diamond.csv}
---
"""


@pytest.fixture(autouse=True)
def offline_cache(tmp_path, monkeypatch):
    """Lay out the hub's cache after one download of the config `diamond`, and go offline."""
    repository = tmp_path / "hub/datasets--someone--quiz"
    for directory in ("refs", "blobs", f"snapshots/{COMMIT}"):
        (repository / directory).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for index, (name, text) in enumerate({"README.md": CARD, "diamond.csv": "Question,Answer\na,025\nb,NA\n"}.items()):
        (repository / f"blobs/{index}").write_text(text)
        (repository / "snapshots" / COMMIT / name).symlink_to(f"../../blobs/{index}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def test_hub_dataset_loads_from_cache_when_offline():
    assert [row["answer"] for row in load_problems("someone/quiz", config="diamond")] == ["025", "NA"]


def test_hub_dataset_prefers_downloaded_csv_to_arrow_cache(tmp_path):
    (directory := tmp_path / "quiz").mkdir()
    (directory / "README.md").write_text(CARD)
    for name in ("main.csv", "diamond.csv"):
        (directory / name).write_text("Question,Answer\na,025\nb,NA\n")
    for config in ("main", "diamond"):
        datasets.load_dataset(str(directory), config)
    (tmp_path / "datasets/quiz").rename(tmp_path / "datasets/someone___quiz")
    assert len(load_problems("someone/quiz", config="main")) == 2  # only the Arrow cache has this config
    assert [row["answer"] for row in load_problems("someone/quiz", config="diamond")] == ["025", "NA"]


@pytest.mark.parametrize(("source", "config"), [("someone/quiz", "main"), ("someone/other", None)])
def test_hub_dataset_is_rejected_when_offline_and_not_cached(source, config):
    with pytest.raises(SourceError, match="Offline"):
        load_problems(source, config=config)
