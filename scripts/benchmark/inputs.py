"""Generated input files for the end-to-end command benchmarks."""

from random import Random
from typing import Any

from transformers import AutoTokenizer

from rlmech.data.writers import write_rows
from rlmech.storage.atomic import write_json

from . import workload
from .commands import SIZES
from .models import resolve_model_name
from .options import Options
from .random_probes import create_random_run
from .viewer import build_scored_row

FORMS = ["\\boxed{{{0}}}", "The answer is {0}.", "\\boxed{{\\frac{{{0}0}}{{10}}}}", "\\boxed{{\\sqrt{{{0}^2}}}}"]


def _build_response_row(number: int, working: str) -> dict[str, Any]:
    """Build a response row, which is wrong for an odd `number`. Some answers need algebra to compare."""
    problem, wrong = workload.get_problems()[number % len(workload.get_problems())], number % 2
    answer = FORMS[number // 2 % len(FORMS)].format(int(problem["answer"]) + wrong)
    return {
        "prompt": problem["prompt"],
        "response": f"{working}\n\n{answer}",
        "answer": problem["answer"],
        "hallucinated": bool(wrong),
    }


def write_inputs(name: str, options: Options) -> None:
    size, directory, random = SIZES[name], options.directory / name, Random(0)
    tokenizer = AutoTokenizer.from_pretrained(resolve_model_name(options))
    lengths = [round(size.tokens / 10 ** random.random()) for _ in range(size.responses)]
    files = {
        "problems": (
            {key: row[key] for key in ("prompt", "answer")} for row in workload.get_problems()[: size.problems]
        ),
        "graded": (_build_response_row(i, f"This is attempt {i}, and I add them up.") for i in range(size.graded)),
        "responses": (
            _build_response_row(i, workload.generate_text(tokenizer, length, i)) for i, length in enumerate(lengths)
        ),
        "scored": (build_scored_row(i, steps=60) for i in range(size.traces)),
    }
    for stem, rows in files.items():
        write_rows(directory / f"{stem}.jsonl", rows)
    write_json(directory / "models.json", [resolve_model_name(options), str(create_random_run(options))])
