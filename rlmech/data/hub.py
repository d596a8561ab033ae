"""Datasets on the Hugging Face Hub, in its cache, or in a directory with the same layout."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rlmech.data.files import FORMATS, read_file
from rlmech.data.values import LocatedRow
from rlmech.errors import UserError, suggest_closest_name

# `datasets` infers the types of these, which turns 025 into 25 and NA into null, so rlmech's reader is used.
DELIMITED_FORMATS = (".csv", ".tsv")


class SourceError(UserError):
    """A dataset could not be fetched: it is missing, gated or unreachable."""


def read_hub_dataset(
    source: str, config: str | None, split: str, expected_keys: Collection[str]
) -> Iterator[LocatedRow]:
    """Stream the rows of a hub id or a directory."""
    import datasets
    from datasets.exceptions import DatasetsError

    directory = Path(source).expanduser()
    try:
        if directory.is_dir():
            builder = datasets.load_dataset_builder(str(directory), config)
            formats = FORMATS
        else:
            builder = _load_hub_builder(source, config)
            formats = DELIMITED_FORMATS
        splits = builder.config.data_files or builder.info.splits or {}
        if splits and split not in splits:
            raise UserError(f"{source} has no split {split!r}. {suggest_closest_name(split, map(str, splits))}")
        if _has_only_formats(builder, formats):
            # Every split is downloaded, since `datasets` resolves a cached config only if all of its files exist.
            paths = datasets.DownloadManager().download({str(name): list(files) for name, files in splits.items()})
            for path in paths[split]:
                yield from read_file(Path(path), expected_keys)
        else:
            builder.download_and_prepare()
            for row_number, row in enumerate(builder.as_dataset(split), 1):
                yield f"{source}, row {row_number}", row
    except UserError:
        raise
    except (DatasetsError, OSError, ValueError) as error:
        error_class = UserError if directory.is_dir() else SourceError
        raise error_class(f"Cannot load {source} as a file, a directory or a Hub dataset: {error}") from None


def _has_only_formats(builder: Any, formats: Collection[str]) -> bool:
    suffixes = {Path(file).suffix for files in (builder.config.data_files or {}).values() for file in files}
    return bool(suffixes) and suffixes <= set(formats)


def _load_hub_builder(repo_id: str, config: str | None) -> Any:
    """Load the builder of `repo_id`. Offline, `datasets` finds only its own Arrow files, not the downloaded ones."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(repo_id, config)
    except ConnectionError, ValueError:  # the Arrow cache lacks the dataset, or the config
        if (snapshot_builder := _load_snapshot_builder(repo_id, config)) is None:
            raise
        return snapshot_builder
    if not builder.config.data_files:  # from the Arrow cache
        snapshot_builder = _load_snapshot_builder(repo_id, config)
        if snapshot_builder is not None and _has_only_formats(snapshot_builder, DELIMITED_FORMATS):
            return snapshot_builder
    return builder


def _load_snapshot_builder(repo_id: str, config: str | None) -> Any:
    """Load a builder from the files of `repo_id` in the hub's cache. Returns None if they are not there."""
    import datasets
    from datasets.data_files import sanitize_patterns
    from huggingface_hub import DatasetCard, snapshot_download

    try:
        # The cache has only the configs that were used, so no other file than the card is required.
        snapshot = snapshot_download(repo_id, repo_type="dataset", local_files_only=True, allow_patterns="README.md")
        card_path = Path(snapshot, "README.md")
        configs = DatasetCard.load(card_path).data.get("configs") or [] if card_path.exists() else []
        patterns = {entry["config_name"]: entry.get("data_files") for entry in configs}.get(config)
        # Without `data_files`, `datasets` would also require the files of the card's first config.
        return datasets.load_dataset_builder(snapshot, config, data_files=patterns and sanitize_patterns(patterns))
    except OSError, ValueError:
        return None
