from datetime import date, datetime, time

import pytest
from openpyxl import Workbook

from rlmech.data.sources import load_problems
from rlmech.errors import UserError

HEADER = ["Problem", "Answer"]


def write_workbook(tmp_path, sheets, number_format=None, hidden_names=()):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden_names else "visible"
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    return str(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        ("025", "@", "025"),
        (25, "000", "025"),
        (12.0, "0.00", "12"),
        (1200, "#,##0", "1200"),
        (0.1 + 0.2, "General", "0.3"),
        (2.345, "0.0", "2.345"),
        (1e-7, "0.00E+00", "0.0000001"),
        (0.07, "0%", "7%"),
        (7, '0"%"', "7"),
        (4 / 3, "# ?/?", "4/3"),
        (True, "General", "True"),
        (date(2024, 1, 2), "mm-dd-yy", "2024-01-02"),
        (datetime(2024, 1, 2, 3, 4), "m/d/yy h:mm", "2024-01-02 03:04:00"),
        (time(3, 45), "h:mm", "3:45"),
        ("a_x000D_\nb", "General", "a\r\nb"),
    ],
)
def test_workbook_cell_is_read_as_entered(tmp_path, value, number_format, expected):
    source = write_workbook(tmp_path, {"Sheet": [HEADER, ["Q", value]]}, number_format)
    assert load_problems(source) == [{"prompt": "Q", "answer": expected}]


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [(date(2024, 1, 2), "d-mmm", "typed as a fraction"), ("#DIV/0!", None, "the error"), ("=1+1", None, "no stored")],
)
def test_workbook_cell_is_rejected_without_its_original_value(tmp_path, value, number_format, message):
    with pytest.raises(UserError, match=f"a.xlsx#Sheet, cell B2: .*{message}"):
        load_problems(write_workbook(tmp_path, {"Sheet": [HEADER, ["Q", value]]}, number_format))


def test_workbook_skips_titles_blank_rows_and_other_sheets(tmp_path):
    rows = [["Problem"], ["Exported", date(2024, 1, 2)], [], [None, *HEADER], [None, "a", 1], [], [None, *HEADER]]
    sheets = {"Notes": [["answer", "the gold"]], "Data": [*rows, [None, "b"]], "Old": [HEADER, ["c", 3]], "Empty": []}
    problems = load_problems(write_workbook(tmp_path, sheets, hidden_names=["Old"]))
    assert problems == [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": None}]


def test_workbook_with_several_data_sheets_requires_sheet_name(tmp_path):
    source = write_workbook(tmp_path, {"train": [HEADER, ["a", 1]], "test set": [HEADER, ["b", 2]]})
    with pytest.raises(UserError, match=r"several sheets: 'train', 'test set'. Name one, as in '.*a.xlsx#train'"):
        load_problems(source)
    assert load_problems(f"{source}#test set") == [{"prompt": "b", "answer": "2"}]
    with pytest.raises(UserError, match="Did you mean 'train'"):
        load_problems(f"{source}#trian")


def test_workbook_over_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.data.readers.workbook.MAX_UNCOMPRESSED_BYTES", 1000)
    with pytest.raises(UserError, match="exceeds 1,000 bytes uncompressed"):
        load_problems(write_workbook(tmp_path, {"Sheet": [HEADER, ["a", 1]]}))
