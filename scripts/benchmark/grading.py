"""The agreement of rlmech's grader and of math-verify with public labels. See docs/results/grading.md."""

import json
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import math_verify

from rlmech.grading import Grader

from .options import Options
from .report import Result

Row = dict[str, Any]  # problem, response, answer, expected


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def convert_to_prose(problem: Row) -> Row:
    """Convert a GSM8K solution to a correct, unboxed response: without its calculator annotations and its last line."""
    solution, _, answer = problem["answer"].rpartition("####")
    response = re.sub("<<.*?>>", "", solution).strip()
    return {"problem": problem["question"], "response": response, "answer": answer.strip(), "expected": True}


def iterate_labeled_sets(data: Path) -> Iterator[tuple[str, list[Row]]]:
    yield "ProcessBench", read_rows(data / "grading/processbench.jsonl")
    hard = read_rows(data / "grading/hard_equivalents.jsonl")
    yield "HardVerify-Math", hard
    for name, remainder in [("first half", 0), ("second half", 2)]:
        yield f"HardVerify-Math, {name}", [row for row in hard if int(row["id"].split("-")[1]) % 4 == remainder]
    yield "GSM8K test solutions, unboxed", [convert_to_prose(row) for row in read_rows(data / "benchmarks/gsm8k.jsonl")]


def grade_with_rlmech(rows: list[Row]) -> list[bool]:
    with Grader() as grader:
        responses, golds, questions = ([row[key] for row in rows] for key in ("response", "answer", "problem"))
        grades = grader.grade(responses, golds, questions=questions)
    return [bool(grade.correct) for grade in grades]


def grade_with_math_verify(rows: list[Row]) -> list[bool]:
    """Grade with math-verify's defaults, and the gold between dollar signs so that it is read as LaTeX."""
    golds = [row["answer"] if "$" in row["answer"].replace(r"\$", "") else f"${row['answer']}$" for row in rows]
    return [
        math_verify.verify(math_verify.parse(gold), math_verify.parse(row["response"]))
        for gold, row in zip(golds, rows, strict=True)
    ]


def measure_grading(implementation: str, options: Options) -> Result:
    """Grade every labeled set once, and count the accepted answers."""
    try:
        sets = list(iterate_labeled_sets(Path(options.data)))
    except FileNotFoundError as error:
        raise SystemExit(f"{error.filename} is missing.") from None
    logging.disable()
    seconds, notes = [], []
    for name, rows in sets:
        start = time.perf_counter()
        accepted = grade_with_rlmech(rows) if implementation == "rlmech" else grade_with_math_verify(rows)
        seconds.append(time.perf_counter() - start)
        right = [verdict for verdict, row in zip(accepted, rows, strict=True) if row["expected"]]
        wrong = [verdict for verdict, row in zip(accepted, rows, strict=True) if not row["expected"]]
        counts = f"{sum(right)} of {len(right)} right answers and {sum(wrong)} of {len(wrong)} wrong ones"
        notes.append(f"{name}: accepts {counts}, in {seconds[-1]:.1f} s")
    logging.disable(logging.NOTSET)
    return {"seconds": [sum(seconds)], "notes": notes}
