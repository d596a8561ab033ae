import pytest

from rlmech.storage.files import DamagedFileError, read_json_lines


def test_read_json_lines_skips_incomplete_last_line_only_if_appended(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"a": 1}\n\n{"a": 2')

    assert list(read_json_lines(path, appended=True)) == [{"a": 1}]
    with pytest.raises(DamagedFileError, match="line 3 is not a JSON object"):
        list(read_json_lines(path))


@pytest.mark.parametrize("line", [b"[1]", b"null", b"{", b'{"a": "\xff"}'])
def test_read_json_lines_reports_number_of_invalid_line(tmp_path, line):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b'{"a": 1}\n' + line + b"\n")

    with pytest.raises(DamagedFileError, match="line 2 is not a JSON object"):
        list(read_json_lines(path, appended=True))
