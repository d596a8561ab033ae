"""Reads Parquet files."""

from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from rlmech.data.values import LocatedRow
from rlmech.errors import UserError


def read_parquet(path: Path, expected_keys: Collection[str]) -> Iterator[LocatedRow]:
    """Stream the rows of a Parquet file. Its schema names the columns, so `expected_keys` is unused."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=256)
            rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="lossy") for batch in batches)
            for row_number, row in enumerate(rows, 1):
                yield f"{path}, row {row_number}", row
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None
