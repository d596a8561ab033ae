"""Deterministic prompts, text and response lengths for the benchmarks."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import cycle, islice
from random import Random
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlmech.data.builtin.word_problems import generate_word_problems
from rlmech.generation.request import GenerationRequest
from rlmech.text.prompts import Messages, convert_to_messages

from .options import Options


@cache
def get_problems() -> list[dict[str, Any]]:
    return generate_word_problems()


def generate_text(tokenizer: PreTrainedTokenizerBase, tokens: int, seed: int = 0) -> str:
    """Return about `tokens` tokens of worked problems, one paragraph each."""
    random, ids = Random(seed), []
    while len(ids) < tokens:
        row = random.choice(get_problems())
        ids += tokenizer.encode(f"{row['prompt']} {row['solution']}.\n\n", add_special_tokens=False)
    return tokenizer.decode(ids[:tokens])


def build_prompts(tokenizer: PreTrainedTokenizerBase, count: int, tokens: int = 0) -> list[Messages]:
    """Return `count` prompts. With `tokens`, each starts with different text, so that they share no prefix."""
    questions = [row["prompt"] for row in islice(cycle(get_problems()), count)]
    missing_counts = [tokens - len(tokenizer.encode(question)) for question in questions]
    return [
        convert_to_messages(f"{generate_text(tokenizer, extra, seed)}\n\n{question}" if extra > 0 else question)
        for seed, (question, extra) in enumerate(zip(questions, missing_counts, strict=True))
    ]


def get_response_lengths(options: Options) -> list[int]:
    """Return shuffled response lengths, evenly spaced on a log scale from `tokens` down to `tokens / spread`."""
    count = options.prompts * options.samples
    spaced = [max(1, round(options.tokens / options.spread ** (i / max(1, count - 1)))) for i in range(count)]
    return Random(0).sample(spaced, count)


def limit_request_lengths(rows: Iterable[GenerationRequest], limits: Sequence[int]) -> Iterator[GenerationRequest]:
    """End each request at its own limit, in an engine whose `max_tokens` is the largest of `limits`."""
    for row, limit in zip(rows, limits, strict=True):
        row.inserted_token_count = limit - max(limits)  # the engine adds it to `max_tokens`
        yield row
