"""Self-consistency checks of flagged rows: a hallucinated answer is unlikely to recur when the prompt is resampled."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rlmech.data.columns import Record
from rlmech.data.responses import get_response_prompt
from rlmech.detection.cache import ChunkCache
from rlmech.detection.features.extractor import FeatureExtractor
from rlmech.detection.results import Arrays, UnscoredRow
from rlmech.detection.source import hash_row
from rlmech.distributed.context import DistributedContext
from rlmech.generation import create_engine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.grading import Grader, extract_final_answer
from rlmech.models.loading import get_context_length, get_eos_token_ids
from rlmech.rollout import Rollout
from rlmech.text.prompts import get_prompt_text

MIN_WORD_OVERLAP = 0.8
TEMPERATURE = 0.7


def is_consistent(prompt: str, response: str, sample: str, are_equivalent: Callable[[str, str], bool]) -> bool:
    """Return whether `sample` has the same final answer as `response`.

    If `response` has no final answer, `sample` must contain most of the words that `response` adds to `prompt`.

    >>> is_consistent("The capital of Peru?", "It is Lima.", "Lima it is", str.__eq__)
    True
    >>> is_consistent("The capital of Peru?", "It is Lima.", "It is Quito.", str.__eq__)
    False
    """
    answer = extract_final_answer(response)
    if answer is not None:
        sample_answer = extract_final_answer(sample)
        return sample_answer is not None and are_equivalent(answer, sample_answer)
    response_words = _extract_words(response)
    new_words = response_words - _extract_words(prompt) or response_words
    return len(new_words & _extract_words(sample)) > MIN_WORD_OVERLAP * len(new_words)


def count_consistent_samples(
    iter_records: Callable[[], Iterable[Record]],
    extractor: FeatureExtractor,
    num_samples: int,
    cache_directory: Path,
    context: DistributedContext,
) -> Iterator[int]:
    """Sample `num_samples` responses from the model of `extractor` for each record that `iter_records` yields.

    Sampling is complete on this rank when the function returns.

    Returns:
        A lazy iterator over each record's number of samples that are consistent with its response.
    """
    cache = ChunkCache(cache_directory, {"model": extractor.identity, "samples": num_samples})
    with Grader() as grader:
        compute_results = partial(_resample_chunk, extractor, grader, num_samples)
        cache.compute_missing_chunks(iter_records(), compute_results, context, "Resampling")
    results = cache.read_results(iter_records())
    return (0 if isinstance(result, UnscoredRow) else result["consistent_count"].item() for _, result in results)


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _resample_chunk(
    extractor: FeatureExtractor, grader: Grader, num_samples: int, records: Sequence[Record]
) -> Iterator[Arrays]:
    tokenizer = extractor.tokenizer
    eos_token_ids = get_eos_token_ids(extractor.model, tokenizer)
    rollouts = [extractor.build_rollout(record) for record in records]
    request_groups = [
        [GenerationRequest(rollout.prompt_ids, hash_row(record) + sample_index) for sample_index in range(num_samples)]
        for record, rollout in zip(records, rollouts, strict=True)
    ]
    max_tokens = 2 * max(len(rollout.ids) for rollout in rollouts) + 16
    engine = create_engine(extractor.model, SamplingParams(max_tokens, eos_token_ids, temperature=TEMPERATURE))
    context_length = get_context_length(extractor.model)
    list(engine.generate(request for group in request_groups for request in group if request.length < context_length))
    for record, requests in zip(records, request_groups, strict=True):
        prompt = get_prompt_text(get_response_prompt(record))
        samples = [
            Rollout.from_ids(request.prompt, request.tokens, tokenizer, eos_token_ids).text for request in requests
        ]
        count = sum(is_consistent(prompt, record.get_response(), sample, grader.are_equivalent) for sample in samples)
        yield {"consistent_count": np.array(count)}
