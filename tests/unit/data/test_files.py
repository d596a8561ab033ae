import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlmech.data.columns import Columns
from rlmech.data.sources import load_problems, read_records
from rlmech.data.writers import write_rows
from rlmech.errors import UserError

PROBLEMS = [
    {"prompt": "Café, or tea?\nSay “which”.", "answer": "025"},
    {"prompt": "Half; of one", "answer": "1/2"},
    {"prompt": "Sodium", "answer": "NA"},
]
CSV = 'prompt,answer\n"Café, or tea?\nSay “which”.",025\nHalf; of one,1/2\nSodium,NA\n'
SEMICOLON_CSV = 'prompt;answer\n"Café, or tea?\nSay “which”.";025\n"Half; of one";1/2\nSodium;NA\n'
JSONL = "".join(json.dumps(row) + "\n" for row in PROBLEMS)
VALID_LINE = '{"prompt": "a", "answer": "1"}\n'


def write_and_load(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_problems(str(tmp_path / name), **options)


VALID_FILES = {
    "clean.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n").replace("?\r\n", "?\n"),
    "cr.csv": CSV.replace("\n", "\r").replace("?\r", "?\n"),
    "semicolons.csv": SEMICOLON_CSV,
    "hint.csv": "sep=;\n" + SEMICOLON_CSV,
    "tabs.tsv": SEMICOLON_CSV.replace(";", "\t").replace("Half\t", "Half;"),
    "UPPER.CSV": CSV.replace("prompt,answer", "QUESTION ,Answer"),
    "blank.csv": "\n" + CSV.replace("Sodium", "\n,\nSodium") + ",\n\n",
    "title.csv": "Problem,\nExported 1 May, by me, at last\n\n" + CSV,
    "joined.csv": CSV.replace("Sodium", "prompt,answer\nSodium"),
    "spaced.csv": CSV.replace(",0", ", 0").replace("t,a", "t, a"),
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "list.json": json.dumps(PROBLEMS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": PROBLEMS}),
    "lines.json": "\ufeff" + JSONL,
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_load_problems_reads_file_variants(tmp_path, name):
    assert write_and_load(tmp_path, name, VALID_FILES[name]) == PROBLEMS


def test_load_problems_formats_parquet_floats(tmp_path):
    pq.write_table(pa.table({"Problem": ["a", "b", "c"], "answer": [1e-7, 2.5, float("nan")]}), tmp_path / "a.parquet")
    assert [row["answer"] for row in load_problems(str(tmp_path / "a.parquet"))] == ["0.0000001", "2.5", None]


@pytest.mark.parametrize("literal", ["1.50", "1e3", "-0.0", "12345678901234567890123", "0.10000000000000000001"])
def test_json_number_preserves_source_text(tmp_path, literal):
    line = f'{{"prompt": "a", "answer": {literal}}}\n'
    assert write_and_load(tmp_path, "a.jsonl", line)[0]["answer"] == literal
    write_rows(
        tmp_path / "b.jsonl", (record.values for record in read_records(str(tmp_path / "a.jsonl"), Columns(["answer"])))
    )
    assert (tmp_path / "b.jsonl").read_text() == line


INVALID_FILES = [
    ("a.jsonl", "", "has no rows"),
    ("a.json", " \n", "has no rows"),
    ("a.csv", "", "has no rows"),
    ("a.csv", "prompt,answer\n", "has no rows"),
    ("a.csv", "q;answer\na;1\n", "no column 'prompt' or 'problem' or 'question'; its columns are 'q', 'answer'"),
    ("a.csv", "prompt,gold\na,1\n", "no column 'answer'"),
    ("a.csv", "prompt,answer\na,\n", "Every answer"),
    ("a.csv", "prompt,question,answer\na,b,1\n", "both 'prompt' and 'question'"),
    ("a.csv", "problem,prompt,answer\na,b,1\n", "prompt=prompt"),
    ("a.csv", "prompt,Answer,answer\na,1,2\n", "both 'Answer' and 'answer'"),
    ("a.csv", "prompt,answer,answer\na,1,2\n", "line 1: two columns"),
    ("a.csv", 'Title\nprompt,answer\n"a\nb",1\nc,1,000\n', "line 5: the header has 2 cells and this row has 3"),
    ("a.csv", "prompt,answer\na,1\nb\n", "line 3: the header has 2 cells"),
    ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell"),
    ("a.csv", "prompt,answer\na,1\n,2\n", "line 3: the prompt is empty"),
    ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
    ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
    ("a.jsonl", VALID_LINE + "\n" + VALID_LINE[:-5], "line 3: not valid JSON"),
    ("a.jsonl", '[{"role": "user"}]\n' * 2, "line 1: a row must be an object"),
    ("a.jsonl", VALID_LINE + "[1]", "line 2: a row must be an object"),
    ("a.jsonl", VALID_LINE + '{"prompt": [{"text": "a"}], "answer": 1}', "line 2: every turn"),
    ("a.jsonl", VALID_LINE + '{"prompt": "a", "answer": {"b": 1}}', "line 2: the answer must be a string"),
    ("a.json", f"[\n{VALID_LINE}{VALID_LINE}]", "line 3: not valid JSON"),
    ("a.parquet", "text", "not a readable Parquet file"),
    ("a.xls", "PK", "Save it as one of"),
    ("a.xlsx", "PK", "not a readable .xlsx workbook"),
    ("a.tsv", 'id\tprompt\tanswer\n1\t"a\t2\n2\tb\t3\n3\t4"\t4\n', "line 2: a cell starts with a double quote"),
    ("a.json", '{"columns": ["prompt", "answer"], "data": [["a"]]}', "row 1: a row must be a list of 2 values"),
    ("a.jsonl", VALID_LINE + f'{{"answer": {"9" * 5000}}}', "line 2: an integer has more than 4,300 digits"),
    ("a.json", f'[\n{VALID_LINE},\n{{"answer": {"9" * 5000}}}]', "line 4: an integer has more than 4,300 digits"),
    ("a.jsonl", VALID_LINE + f'{{"meta": {"[" * 33}{"]" * 33}}}', "line 2: 'meta' is nested more than 32 levels"),
    (
        "a.jsonl",
        VALID_LINE + f'{{"meta": {"[" * 10**6}{"]" * 10**6}}}',
        "line 2: a value is nested more than 32 levels",
    ),
    ("a.csv", f"messages,answer\n{'[' * 500}{']' * 500},1", "line 2: a cell is nested more than 32 levels"),
]


@pytest.mark.parametrize(("name", "content", "message"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES])
def test_load_problems_reports_cause_of_invalid_file(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        write_and_load(tmp_path, name, content)


def test_read_lines_rejects_line_over_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.data.readers.lines.MAX_LINE_LENGTH", 40)
    with pytest.raises(UserError, match="line 2 has more than 40 characters"):
        write_and_load(tmp_path, "a.jsonl", VALID_LINE + VALID_LINE.replace('"a"', f'"{"a" * 40}"'))


def test_load_problems_treats_spreadsheet_error_as_missing_answer(tmp_path):
    assert [row["answer"] for row in write_and_load(tmp_path, "a.csv", "prompt,answer\na,#DIV/0!\nb,1\n")] == [
        None,
        "1",
    ]


def test_single_column_tsv_keeps_commas(tmp_path):
    rows = write_and_load(tmp_path, "a.tsv", "prompt\nAdd 1, 2 and 3\na; b\n", require_answer=False)
    assert [row["prompt"] for row in rows] == ["Add 1, 2 and 3", "a; b"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_csv_cell_keeps_its_line_endings(tmp_path, line_end):
    rows = write_and_load(tmp_path, "a.csv", f'prompt,answer{line_end}"a\r\nb\nc",1{line_end}')
    assert rows == [{"prompt": "a\r\nb\nc", "answer": "1"}]


def test_tsv_accepts_quoted_cell_with_indented_lines(tmp_path):
    assert (
        write_and_load(tmp_path, "a.tsv", 'answer\tprompt\n1\t"def f():\n\treturn 1"\n')[0]["prompt"]
        == "def f():\n\treturn 1"
    )


def test_load_problems_returns_values_that_arrow_accepts(tmp_path):
    line = json.dumps({"prompt": "half \ud83d", "answer": 10**30, "meta": {"note": ["\ud83d"], "seed": 2**64}})
    expected = {"prompt": "half \ufffd", "answer": str(10**30), "meta": {"note": ["\ufffd"], "seed": str(2**64)}}
    assert pa.Table.from_pylist(write_and_load(tmp_path, "a.jsonl", line)).to_pylist() == [expected]


def test_load_problems_rejects_ambiguous_decimal_comma(tmp_path):
    with pytest.raises(UserError, match="line 2: the comma in '2,5'"):
        write_and_load(tmp_path, "a.csv", "prompt;Answer\nHalf of 5?;2,5\n")
    assert write_and_load(tmp_path, "b.csv", "prompt;answer;weight\nRoots?;2, 5;0,5\n")[0]["answer"] == "2, 5"


def test_load_problems_rejects_missing_file_without_hub_lookup():
    with pytest.raises(UserError, match="does not exist"):
        load_problems("data/absent.jsonl")


def test_column_override_selects_column_and_keeps_original(tmp_path):
    rows = write_and_load(tmp_path, "a.csv", "prompt,My_Q,answer\nold,new,1\n", columns={"prompt": "my_q"})
    assert rows == [{"prompt": "new", "answer": "1", "original_prompt": "old"}]
    with pytest.raises(UserError, match="Did you mean 'prompt'"):
        write_and_load(tmp_path, "a.csv", CSV, columns={"promt": "x"})
    with pytest.raises(UserError, match="no column 'gold'"):
        write_and_load(tmp_path, "a.csv", CSV, columns={"answer": "gold"}, require_answer=False)


def test_load_problems_reads_conversations(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    openr1_row = {"problem": "p", "solution": "s", "answer": "Two and two.\n#### 4", "messages": messages}
    assert write_and_load(tmp_path, "a.json", json.dumps(openr1_row)) == [
        {"prompt": "p", "answer": "4", "solution": "s", "messages": messages}
    ]
    for name in ("b.jsonl", "b.csv", "b.parquet"):
        write_rows(tmp_path / name, [{"messages": messages}])
        assert load_problems(str(tmp_path / name), require_answer=False) == [{"prompt": messages[:1], "answer": None}]
        assert next(read_records(str(tmp_path / name), Columns(["messages"]))).get_response() == "Hello"


def test_load_problems_fills_missing_keys_with_none(tmp_path):
    rows = write_and_load(tmp_path, "a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "answer": 2, "level": 3}')
    assert rows == [{"prompt": "a", "answer": None, "level": None}, {"prompt": "b", "answer": "2", "level": 3}]


def test_load_problems_stops_reading_at_limit(tmp_path):
    assert len(write_and_load(tmp_path, "a.jsonl", VALID_LINE * 2 + "broken", limit=2)) == 2


def test_load_problems_reads_directory_with_hub_layout(tmp_path):
    (tmp_path / "train.csv").write_text(CSV, encoding="utf-8")
    (tmp_path / "test.csv").write_text("prompt,answer\na,007\n")
    assert load_problems(str(tmp_path)) == PROBLEMS
    assert load_problems(str(tmp_path), split="test") == [{"prompt": "a", "answer": "007"}]
    with pytest.raises(UserError, match=r"no split 'tests'. Did you mean 'test'"):
        load_problems(str(tmp_path), split="tests")
    with pytest.raises(UserError, match="'other' not found"):
        load_problems(str(tmp_path), config="other")


def test_load_problems_reads_directory_with_compressed_files(tmp_path):
    with pa.CompressedOutputStream(str(tmp_path / "train.jsonl.gz"), "gzip") as file:
        file.write(JSONL.encode())
    assert load_problems(str(tmp_path)) == PROBLEMS


def test_load_problems_selects_builtin_source_and_split():
    assert load_problems("builtin:word-problems", limit=5) != load_problems("builtin:word-problems", split="test")[:5]
    with pytest.raises(UserError, match="Did you mean 'builtin:word-problems'"):
        load_problems("builtin:word_problems")
