import random

import pyarrow.parquet as pq
import pytest

from rlmech.data.columns import Columns
from rlmech.data.sources import read_records
from rlmech.data.writers import write_rows
from rlmech.errors import UserError


def test_write_parquet_stores_untypable_values_as_text(tmp_path):
    write_rows(tmp_path / "a.parquet", [{"meta": {}, "nested": [{"a": {}}], "text": "\ud83d", "typed": {"a": 1}}])
    expected = {"meta": "{}", "nested": '[{"a": {}}]', "text": "\ufffd", "typed": {"a": 1}}
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == [expected]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_write_rows_round_trips_text(tmp_path, suffix):
    rng = random.Random(0)
    fragments = [*"ab1é,;\t|\"'=+-@\\ \r\n\u2028", "NA"]
    rows = [{"id": str(i), "response": "".join(rng.choices(fragments, k=rng.randrange(8)))} for i in range(500)]
    rows.append({"id": "long", "response": "x" * 200_000})
    write_rows(tmp_path / f"a.{suffix}", rows)
    assert [record.values for record in read_records(str(tmp_path / f"a.{suffix}"), Columns(["response"]))] == rows


def test_write_rows_escapes_spreadsheet_formulas(tmp_path):
    write_rows(tmp_path / "a.csv", [{"=name": text} for text in ("=1+1", "@SUM(A1)", "-x", "-5")])
    assert (tmp_path / "a.csv").read_text("utf-8-sig").split() == ["'=name", "'=1+1", "'@SUM(A1)", "'-x", "-5"]


def test_write_rows_keeps_previous_file_after_failure(tmp_path):
    def generate_failing_rows():
        yield {"a": 1}
        raise UserError("broken")

    (tmp_path / "a.jsonl").write_text("old")
    with pytest.raises(UserError):
        write_rows(tmp_path / "a.jsonl", generate_failing_rows())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
