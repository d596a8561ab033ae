"""`builtin:word-problems`: arithmetic problems of one to three operations, generated from a fixed seed."""

from random import Random
from typing import Any
from zlib import crc32

from rlmech.errors import UserError, suggest_closest_name

SPLIT_SIZES = {"train": 4096, "validation": 512, "test": 1024}
NAMES_BY_PRONOUN = {
    "she": ["Anna", "Emma", "Eva", "Gina", "Lily", "Mary", "Mia", "Sara"],
    "he": ["Ben", "Dan", "Jack", "Leo", "Mark", "Noah", "Omar", "Tom"],
}
ITEM_NOUNS = [
    "apples",
    "books",
    "cards",
    "coins",
    "cookies",
    "eggs",
    "marbles",
    "pencils",
    "shells",
    "stamps",
    "stickers",
]
ADDITION_TEMPLATES = ["buys {n} more", "finds {n} more", "gets {n} more from a friend"]
SUBTRACTION_TEMPLATES = ["gives {n} to a friend", "loses {n} of them", "sells {n} of them"]


def generate_word_problems(split: str = "train") -> list[dict[str, Any]]:
    """Return the rows of `split`, with `prompt`, `answer`, `solution` and `operations`.

    A problem's arithmetic decides its split, so no held-out calculation is trained on under another name or wording.
    """
    if split not in SPLIT_SIZES:
        raise UserError(f"builtin:word-problems has no split {split!r}. {suggest_closest_name(split, SPLIT_SIZES)}")
    rng = Random(split)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < SPLIT_SIZES[split]:
        row = _generate_problem(rng, operation_count=(1, 2, 1, 3, 1, 2)[len(rows) % 6])
        bucket = crc32(row["solution"].encode()) % 6
        if {0: "test", 1: "validation"}.get(bucket, "train") == split:
            rows[row["prompt"]] = row
    return list(rows.values())


def _generate_problem(rng: Random, operation_count: int) -> dict[str, Any]:
    pronoun = rng.choice(list(NAMES_BY_PRONOUN))
    name = rng.choice(NAMES_BY_PRONOUN[pronoun])
    item_noun = rng.choice(ITEM_NOUNS)
    if operation_count == 1 and rng.random() < 0.2:
        box_count = rng.randint(2, 5)
        box_size = rng.randint(2, 9)
        count = box_count * box_size
        sentences = [f"{name} has {box_count} boxes with {box_size} {item_noun} in each box."]
        equations = [f"{box_count} * {box_size} = {count}"]
    else:
        count = rng.randint(3, 12)
        sentences = [f"{name} has {count} {item_noun}."]
        equations = []
    while len(equations) < operation_count:
        operand = rng.randint(1, 6)
        is_subtraction = operand < count and rng.random() < 0.5
        event = rng.choice(SUBTRACTION_TEMPLATES if is_subtraction else ADDITION_TEMPLATES).format(n=operand)
        sentences.append(f"Then {pronoun} {event}." if len(sentences) > 1 else f"{pronoun.title()} {event}.")
        result = count - operand if is_subtraction else count + operand
        equations.append(f"{count} {'-' if is_subtraction else '+'} {operand} = {result}")
        count = result
    return {
        "prompt": " ".join([*sentences, f"How many {item_noun} does {pronoun} have now?"]),
        "answer": str(count),
        "solution": "\n".join(equations),
        "operations": operation_count,
    }
