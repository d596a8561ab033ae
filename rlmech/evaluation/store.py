"""Storage of an evaluation directory: its settings, its graded and ungraded samples, and its summary.

evaluation.json          the manifest, with each benchmark's settings
progress/                samples not yet graded, appended as they finish, a file for each process
samples.jsonl            graded samples
summary.json             scores
excluded_samples.jsonl   samples that regrading removed from an older evaluation, if any
"""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any

from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.storage.atomic import replace_entries, write_json
from rlmech.storage.files import DamagedFileError, convert_read_errors, read_json, read_json_lines
from rlmech.storage.manifest import EVALUATION
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

SAMPLE_KEYS = ("benchmark", "problem", "sample", "response", "truncated", "tokens")
GRADED_SAMPLE_KEYS = (*SAMPLE_KEYS, "prompt", "answer", "extracted_answer", "correct", "timed_out")
SETTINGS_KEYS = ("model", "weights", "problems", "samples")
SUMMARY_KEYS = ("accuracy", "interval", "unreadable", "settings")

Sample = dict[str, Any]  # a line of samples.jsonl
Settings = dict[str, Any]


def get_sample_key(sample: Sample) -> tuple[str, int]:
    """Return the problem id and the sample index of `sample`."""
    return sample["problem"], sample["sample"]


class EvaluationStore:
    """Reads and writes the files of the evaluation directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / EVALUATION.manifest_name
        self.samples_file = path / "samples.jsonl"
        self.excluded_samples_file = path / "excluded_samples.jsonl"
        self.summary_file = path / "summary.json"
        self.progress_directory = path / "progress"

    def read_settings(self) -> dict[str, Settings]:
        """Read the settings of each benchmark in the manifest."""
        if not EVALUATION.exists_in(self.path):
            if any(path.exists() for path in (self.samples_file, self.summary_file, self.progress_directory)):
                raise UserError(f"{self.path} contains results other than a single evaluation. Choose another --out.")
            return {}
        with convert_read_errors(self.manifest_file):
            settings = dict(EVALUATION.read_manifest(self.path)["benchmarks"])
        list(_validate_keys(settings.values(), SETTINGS_KEYS, self.manifest_file))
        return settings

    def read_started_settings(self) -> dict[str, Settings]:
        """Read the settings of each benchmark that has a sample. The settings of any other may still change."""
        settings = self.read_settings()
        started_names = {
            sample["benchmark"] for sample in chain(self.read_graded_samples(), self._read_ungraded_samples())
        }
        if unknown_names := started_names - settings.keys():
            raise DamagedFileError(self.manifest_file, f"it lacks the settings of {min(unknown_names)}")
        return {name: entry for name, entry in settings.items() if name in started_names}

    def write_settings(self, settings: Mapping[str, Settings]) -> None:
        """Write the manifest, with the `settings` of each benchmark."""
        EVALUATION.write_manifest(self.path, {"benchmarks": dict(settings)})

    def read_summary(self) -> dict[str, Any]:
        """Read summary.json. The result is empty if the file does not exist."""
        summary = read_json(self.summary_file) if self.summary_file.exists() else {}
        list(_validate_keys(summary.values(), SUMMARY_KEYS, self.summary_file))
        return summary

    def read_graded_samples(self) -> Iterator[Sample]:
        """Yield the rows of samples.jsonl, if it exists."""
        if self.samples_file.exists():
            yield from _validate_keys(read_json_lines(self.samples_file), GRADED_SAMPLE_KEYS, self.samples_file)

    def read_samples(self, benchmark: str) -> dict[tuple[str, int], Sample]:
        """Read the graded and ungraded samples of `benchmark`, by problem id and sample index."""
        samples = chain(self.read_graded_samples(), self._read_ungraded_samples())
        return {get_sample_key(sample): sample for sample in samples if sample["benchmark"] == benchmark}

    def append_samples(self, benchmark: str, samples: Iterable[Sample]) -> None:
        """Write and flush each of `samples` to a new progress file, since an old one may end in an incomplete line."""
        self.progress_directory.mkdir(exist_ok=True)
        with (self.progress_directory / f"{benchmark}.{uuid.uuid4().hex}.jsonl").open("w", encoding="utf-8") as file:
            for sample in samples:
                print(json.dumps(sample), file=file, flush=True)

    def save_results(self, benchmark: str, samples: list[Sample], summary: dict[str, Any]) -> None:
        """Replace the benchmark's samples, summary and settings in one transaction.

        A stored sample that is not among `samples` moves to excluded_samples.jsonl.
        """
        kept_keys = set(map(get_sample_key, samples))
        excluded_samples = [sample for key, sample in self.read_samples(benchmark).items() if key not in kept_keys]
        other_samples = (sample for sample in self.read_graded_samples() if sample["benchmark"] != benchmark)
        settings = self.read_settings() | {benchmark: summary["settings"]}
        with replace_entries(self.path) as staging_directory:
            staged = EvaluationStore(staging_directory)
            write_rows(staged.samples_file, chain(other_samples, samples))
            write_json(staged.summary_file, self.read_summary() | {benchmark: summary})
            staged.write_settings(settings)
            if excluded_samples:
                path = self.excluded_samples_file
                previous_samples = read_json_lines(path) if path.exists() else ()
                write_rows(staged.excluded_samples_file, chain(previous_samples, excluded_samples))
        for path in self.progress_directory.glob(f"{benchmark}.*.jsonl"):
            path.unlink()
        if self.progress_directory.exists() and not any(self.progress_directory.iterdir()):
            self.progress_directory.rmdir()

    def archive_results(self, reason: str) -> None:
        """Move all files of the evaluation to the first unused `earlier-N` subdirectory, and log `reason`."""
        candidates = (self.path / f"earlier-{number}" for number in count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir()
        files = (
            self.summary_file,
            self.samples_file,
            self.excluded_samples_file,
            self.progress_directory,
            self.manifest_file,
        )
        for path in files:
            if path.exists():
                path.rename(archive / path.name)
        logger.warning(f"{self.path} held {reason}; it is now in {archive}.")

    def _read_ungraded_samples(self) -> Iterator[Sample]:
        for path in sorted(self.progress_directory.glob("*.jsonl")):
            yield from _validate_keys(read_json_lines(path, appended=True), SAMPLE_KEYS, path)


def _validate_keys(entries: Iterable[Any], keys: Iterable[str], path: Path) -> Iterator[dict[str, Any]]:
    """Yield the `entries` that were read from `path`, and raise `DamagedFileError` at one that lacks one of `keys`."""
    for entry in entries:
        if missing_keys := [key for key in keys if not isinstance(entry, dict) or key not in entry]:
            raise DamagedFileError(path, f"an entry lacks {missing_keys[0]!r}")
        yield entry
