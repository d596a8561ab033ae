"""A disk cache of row results, with one file per chunk of rows. It makes commands resumable, and shards them by rank.

A file's path is a hash of the cache key and of its rows' text, so a stale result is never returned.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from rlmech.data.columns import Record
from rlmech.detection.results import Arrays, RowResult, UnscoredRow
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.storage.atomic import write_atomically
from rlmech.utils.hashing import hash_json
from rlmech.utils.logging import create_progress_bar

CACHE_FORMAT = 3  # part of every path, so results in another format are recomputed
MAX_CHUNK_ROWS = 256
MAX_CHUNK_CHARACTERS = 100_000
HASHED_COLUMNS = ("prompt", "messages", "response", "steps")


class ChunkCache:
    """The results under `directory` for one `key`, which holds every input of the computation except the rows."""

    def __init__(self, directory: Path, key: Mapping[str, Any]) -> None:
        self._directory = directory / _hash_key([CACHE_FORMAT, key])

    def compute_missing_chunks(
        self,
        records: Iterable[Record],
        compute_results: Callable[[Sequence[Record]], Iterable[RowResult]],
        context: DistributedContext,
        description: str,
        row_count: int | None = None,
    ) -> None:
        """Compute and store this rank's shard of the chunks that are not cached.

        Args:
            records: All rows, in the same order on every rank.
            compute_results: Returns one result for each record of a chunk.
            context: Selects the shard.
            description: The label of the progress bar.
            row_count: The number of `records`, if known.
        """
        with create_progress_bar() as progress:
            task_id = progress.add_task(description, total=row_count)
            for chunk_index, (path, chunk) in enumerate(self._iter_chunks(records)):
                if chunk_index % context.world_size != context.rank or path.exists():
                    progress.advance(task_id, len(chunk))
                    continue
                results = []
                for result in compute_results(chunk):
                    results.append(result)
                    progress.advance(task_id)
                _write_chunk(path, results)

    def read_results(self, records: Iterable[Record]) -> Iterator[tuple[Record, RowResult]]:
        """Yield each of `records` with its cached result. Every rank must have computed its shard."""
        for path, chunk in self._iter_chunks(records):
            yield from zip(chunk, _read_chunk(path), strict=True)

    def _iter_chunks(self, records: Iterable[Record]) -> Iterator[tuple[Path, list[Record]]]:
        chunk = []
        texts = []
        character_count = 0
        for record in records:
            chunk.append(record)
            texts.append(repr([record.get_raw_value(name) if name in record.columns else 0 for name in HASHED_COLUMNS]))
            character_count += len(texts[-1])
            if len(chunk) == MAX_CHUNK_ROWS or character_count >= MAX_CHUNK_CHARACTERS:
                yield self._get_chunk_path(texts), chunk
                chunk = []
                texts = []
                character_count = 0
        if chunk:
            yield self._get_chunk_path(texts), chunk

    def _get_chunk_path(self, texts: list[str]) -> Path:
        return self._directory / f"{_hash_key(texts)}.safetensors"


def _hash_key(key: object) -> str:
    return hash_json(key, length=24, sort_keys=False)


def _write_chunk(path: Path, results: Sequence[RowResult]) -> None:
    reasons = [result.reason if isinstance(result, UnscoredRow) else None for result in results]
    tensors = {
        f"{row_index}/{name}": np.array(values, order="C")
        for row_index, result in enumerate(results)
        if not isinstance(result, UnscoredRow)
        for name, values in result.items()
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"unscored_reasons": json.dumps(reasons)}))


def _read_chunk(path: Path) -> list[RowResult]:
    try:
        with safe_open(path, "numpy") as file:
            reasons = json.loads(file.metadata()["unscored_reasons"])
            arrays_by_row: list[Arrays] = [{} for _ in reasons]
            for key in file.keys():  # noqa: SIM118
                row_index, name = key.split("/")
                arrays_by_row[int(row_index)][name] = file.get_tensor(key)
    except FileNotFoundError:
        raise UserError(
            f"{path} is missing. Either the input changed while it was read, or the ranks do not share that directory."
        ) from None
    except SafetensorError:
        path.unlink()
        raise UserError(f"{path} was damaged and has been removed. Run the command again to recompute it.") from None
    return [
        arrays if reason is None else UnscoredRow(reason) for arrays, reason in zip(arrays_by_row, reasons, strict=True)
    ]
