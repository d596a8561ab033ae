"""A labeler that queries a language model at an OpenAI-compatible endpoint, for prompts without a fact table."""

import hashlib
import json
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from pydantic import ValidationError

from rlmech.config.judge import JudgeConfig
from rlmech.errors import UserError
from rlmech.generation.openai_client import (
    IncompleteCompletionError,
    OpenAIClient,
    RefusalError,
    ServerError,
    map_concurrently,
)
from rlmech.rlfr.claims import Claim, InterventionExample, Outcome, Response
from rlmech.rlfr.labelers.judge_questions import Answer, Question, Quote, build_claims_question, build_outcome_question
from rlmech.storage.atomic import write_json
from rlmech.text.reasoning import CLOSING_REGEX, find_answer_start
from rlmech.utils.hashing import hash_json
from rlmech.utils.logging import create_progress_bar, get_logger
from rlmech.utils.secrets import find_secrets

logger = get_logger(__name__)

MAX_FAILURE_RATE = 0.02  # of one call's questions, excluding refusals: a higher rate suggests a misconfiguration


class Judge:
    """A `Labeler` that caches each answer on arrival, under a hash of the model name, the options and the question.

    A refusal is cached too, so that the same server does not get that question again.

    Attributes:
        usage: The requests and tokens of this instance. Cache hits add nothing.
        dropped_span_count: Quoted spans that were not in their response.
        unanswered_count: Questions without a valid answer.
        refused_count: Unanswered questions that the server filtered or the model refused.
    """

    def __init__(self, config: JudgeConfig, cache_directory: Path) -> None:
        self.config = config
        self.cache_directory = cache_directory
        self.client = OpenAIClient(config.url, config.timeout, config.retries, config.key_variable, "concurrency")
        self.client.secrets += filter(None, find_secrets(config.options))
        self.usage = {"requests": 0, "prompt_tokens": 0, "completion_tokens": 0}
        self.dropped_span_count = 0
        self.unanswered_count = 0
        self.refused_count = 0
        self._usage_lock = threading.Lock()

    def label_claims(self, responses: Sequence[Response]) -> list[list[Claim] | None]:
        questions = [build_claims_question(response) if response.text.strip() else None for response in responses]
        results: list[list[Claim] | None] = []
        for response, answer in zip(responses, self._collect_answers(questions, "Judging claims"), strict=True):
            quotes = answer.claims if answer else []
            claims = _locate_quotes(quotes, response.text, str(response.row.get("domain") or ""))
            self.dropped_span_count += len(quotes) - len(claims)
            results.append(None if answer is None and response.text.strip() else claims)
        return results

    def label_outcomes(self, examples: Sequence[InterventionExample]) -> list[Outcome | None]:
        answers = self._collect_answers(list(map(build_outcome_question, examples)), "Judging interventions")
        return [answer.outcome if answer and answer.outcome != "Cannot Tell" else None for answer in answers]

    def _collect_answers(self, questions: Sequence[Question | None], description: str) -> list[Any]:
        """Return each question's answer, or None. Duplicate questions are sent once."""
        distinct_questions = list(dict.fromkeys(filter(None, questions)))
        failures: list[IncompleteCompletionError] = []
        refusals: list[RefusalError] = []

        def try_get_answer(question: Question) -> Answer | None:
            try:
                return self._get_answer(question)
            except RefusalError as refusal:
                refusals.append(refusal)
            except IncompleteCompletionError as failure:
                failures.append(failure)
                if len(failures) > MAX_FAILURE_RATE * len(distinct_questions):
                    raise
            return None

        answers: dict[Question | None, Answer | None] = {}
        try:
            with create_progress_bar() as bar:
                task = bar.add_task(description, total=len(distinct_questions))
                for question, answer in map_concurrently(try_get_answer, distinct_questions, self.config.concurrency):
                    answers[question] = answer
                    bar.advance(task)
        except ServerError as error:
            raise UserError(
                f"The judge request failed. {error}\n"
                f"Completed answers are cached in {self.cache_directory}. Run the same command to resume."
            ) from None
        self.refused_count += len(refusals)
        if errors := [*failures, *refusals]:
            self.unanswered_count += len(errors)
            message = "The judge did not answer %d of %d questions. %s"
            logger.warning(message, len(errors), len(distinct_questions), errors[0])
        return [answers.get(question) for question in questions]

    def _get_answer(self, question: Question) -> Answer:
        """Return the cached answer to `question`, or else request and cache it."""
        request = {"model": self.config.model, **question.build_request()}
        key = json.dumps([request, self.config.cache_key_options], sort_keys=True)
        key_hash = hashlib.sha256(key.encode()).hexdigest()
        path = self.cache_directory / key_hash[:2] / f"{key_hash}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # another rank with the same question waits for this answer
            answer = _parse_answer(question, path.read_text("utf-8", "replace")) if path.exists() else None
            if answer is None:
                answer = self._request_unless_refused(question, request, path)
                write_json(path, answer.model_dump())
        return answer

    def _request_unless_refused(self, question: Question, request: dict[str, Any], answer_path: Path) -> Answer:
        """Send `request`, unless a refusal of it is cached for this server's URL."""
        refusal_path = answer_path.with_suffix(f".{hash_json(self.client.url)}.refused")
        if refusal_path.exists():
            raise RefusalError(f"The server's refusal of this request is cached. To retry it, delete {refusal_path}.")
        try:
            return self._request_answer(question, request)
        except RefusalError:
            refusal_path.touch()
            raise

    def _request_answer(self, question: Question, request: dict[str, Any]) -> Answer:
        for _ in range(1 + self.config.retries):
            completion = self.client.create_chat_completion(**request, extra_body=self.config.options)
            with self._usage_lock:
                self.usage["requests"] += 1
                self.usage["prompt_tokens"] += completion.prompt_tokens or 0
                self.usage["completion_tokens"] += completion.tokens or 0
            if answer := _parse_answer(question, completion.text):
                return answer
            if completion.truncated:
                raise IncompleteCompletionError(
                    "The completion was truncated. Raise `max_tokens` or `max_completion_tokens` in `options`."
                )
        raise IncompleteCompletionError(
            "The completion does not match the JSON schema. Choose a model and a server that support structured "
            f"output. The completion was: {self.client.redact_secrets(completion.text)[:200]!r}"
        )


class _SpanMatch(NamedTuple):
    """An occurrence of a quoted span. The smallest tuple is the best match."""

    is_outside_sentence: bool
    is_partial_word: bool
    precedes_last_claim: bool
    start: int
    end: int


def _locate_quotes(quotes: Sequence[Quote], text: str, domain: str) -> list[Claim]:
    """Return a claim for each quoted span, except those that are not in `text` or overlap an earlier claim."""
    claims: list[Claim] = []
    for quote in quotes:
        sentence_spans = _find_spans(quote.sentence, text)
        last_claim_end = claims[-1].end if claims else 0
        matches = [
            _SpanMatch(
                is_outside_sentence=not any(lower <= start and end <= upper for lower, upper in sentence_spans),
                is_partial_word=text[start - 1 : start].isalnum() or text[end : end + 1].isalnum(),
                precedes_last_claim=start < last_claim_end,
                start=start,
                end=end,
            )
            for start, end in _find_spans(quote.span, text)
            if not any(start < claim.end and claim.start < end for claim in claims)
        ]
        if not matches:
            continue
        best = min(matches)
        # A span that is listed twice must not match the same words in another sentence.
        is_duplicate = best.is_outside_sentence and sentence_spans and _find_spans(quote.span, quote.sentence)
        if not is_duplicate:
            claims.append(Claim(best.start, best.end, quote.label, domain))
    return sorted(claims, key=lambda claim: claim.start)


def _find_spans(quote: str, text: str) -> list[tuple[int, int]]:
    """Return the character spans of `quote` in `text`, ignoring differences in whitespace.

    >>> _find_spans("in 1990", "Born in  1990.")
    [(5, 13)]
    """
    words = quote.split()
    return [match.span() for match in re.finditer(r"\s+".join(map(re.escape, words)), text)] if words else []


def _parse_answer(question: Question, completion: str) -> Answer | None:
    """Return the first JSON object that matches the schema, skipping a reasoning block, code fence or other text."""
    if not completion.lstrip().startswith(("{", "```")):  # inside the JSON, a reasoning delimiter is quoted text
        if closing_delimiter := re.search(CLOSING_REGEX, completion):
            completion = completion[closing_delimiter.end() :]
        elif find_answer_start(completion) is None:
            return None
    for brace in re.finditer("{", completion):
        try:
            value, _ = json.JSONDecoder().raw_decode(completion, brace.start())
            return question.answer_type.model_validate(value)
        except json.JSONDecodeError, ValidationError:
            continue
    return None
