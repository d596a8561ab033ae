"""The stage cache: a stage is skipped when its record in `stages/` has the same inputs."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlmech.config.run import Config
from rlmech.errors import UserError
from rlmech.rlfr.stage_inputs import diff_inputs, export_inputs
from rlmech.storage.atomic import finish_replacement, replace_entries, write_json
from rlmech.storage.checkpoints import has_saved_model, validate_saved_model
from rlmech.storage.files import DamagedFileError, convert_read_errors, read_json, read_json_lines
from rlmech.storage.manifest import RLFR_RUN
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


def read_rows(path: Path) -> list[Any]:
    """Read a stage's JSON Lines output."""
    return list(read_json_lines(path))


@dataclass
class Transaction:
    """Outputs that are not yet committed, and their stages' records by path."""

    staging_directory: Path
    records: dict[Path, dict[str, Any]] = field(default_factory=dict)


class StageCache:
    """Runs stages whose outputs are in the run directory `directory`, and records their inputs."""

    def __init__(self, directory: Path, config: Config) -> None:
        self.directory = directory
        self._config = config
        self._transactions: dict[Path, Transaction] = {}

    def run_cached_stage(self, name: str, inputs: Mapping[str, Any], output: str, run: Callable[[Path], Any]) -> Any:
        """Call `run` unless the relative path `output` is up to date with `inputs`, and return its JSON result.

        `run` receives a staging path. The files in that path's directory replace the old ones only if `run` succeeds.
        """
        record_path = self.directory / "stages" / f"{name}.json"
        output_path = self.directory / output
        inputs = export_inputs(inputs, self._config)
        finish_replacement(output_path.parent)
        if record_path.exists():
            record = read_json(record_path)
            RLFR_RUN.validate_header(record, record_path)
            with convert_read_errors(record_path):
                changed = diff_inputs(export_inputs(record["inputs"], self._config), inputs)
                result = record["result"]
            if not changed and output_path.exists():
                _validate_output(output_path, record.get("row_count"))
                return result
            if changed and not output.startswith("eval/") and has_saved_model(self.directory / "train"):
                key, (old, new) = next(iter(changed.items()))
                raise UserError(
                    f"{self.directory} holds a policy trained with other settings: {key} was {old!r}, now {new!r}. "
                    "Revert that change, or choose another `trainer.output_dir`."
                )
        logger.info("Stage: %s", name)
        start = time.monotonic()
        with self.open_transaction(output_path.parent) as transaction:
            staged_path = transaction.staging_directory / output_path.name
            result = run(staged_path)
            transaction.records[record_path] = RLFR_RUN.header | {
                "inputs": inputs,
                "seconds": round(time.monotonic() - start, 1),
                "row_count": _count_rows(staged_path),
                "result": result,
            }
        return result

    @contextmanager
    def open_transaction(self, directory: Path, obsolete_names: Collection[str] = ()) -> Iterator[Transaction]:
        """Commit together the outputs that the block's stages write in `directory`. A nested call joins the outer one.

        The old records are deleted before the commit and the new ones written after it, so a record never describes
        an output that its stage did not write.
        """
        if directory in self._transactions:
            yield self._transactions[directory]
            return
        with replace_entries(directory, obsolete_names) as staging_directory:
            transaction = self._transactions[directory] = Transaction(staging_directory)
            try:
                yield transaction
            finally:
                del self._transactions[directory]
            for record_path in transaction.records:
                record_path.unlink(missing_ok=True)
        for record_path, record in transaction.records.items():
            write_json(record_path, record)


def _count_rows(path: Path) -> int | None:
    return sum(1 for _ in read_json_lines(path)) if path.suffix == ".jsonl" else None


def _validate_output(path: Path, expected_row_count: int | None) -> None:
    """Raise `DamagedFileError` for a truncated output. Older records have no row count."""
    if path.is_dir():
        validate_saved_model(path)
        return
    row_count = _count_rows(path)
    if expected_row_count is not None and row_count != expected_row_count:
        raise DamagedFileError(path, f"it has {row_count} of its {expected_row_count} rows")
