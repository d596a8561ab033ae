"""Generation with inline probes: after each sentence, flagged claims get an intervention, and generation continues.

Sampling runs ahead of the probes. An insertion discards the tokens that were sampled after its sentence.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rlmech.config.rlfr import MonitorConfig
from rlmech.generation.kv_cache import SequenceKVCache
from rlmech.generation.request import GenerationRequest
from rlmech.models.hardware import get_free_memory
from rlmech.models.loading import get_context_length
from rlmech.models.runner import ModelRunner
from rlmech.rlfr.claims import Intervention
from rlmech.rlfr.interventions.best_of_n import score_candidates, select_best_of_n
from rlmech.rlfr.interventions.formatting import FlaggedClaim, format_insertion
from rlmech.rlfr.policy import RESPONSE_BATCH_SIZE, InferencePolicy
from rlmech.rlfr.probes import ProbeSet
from rlmech.rlfr.records import FlagRecord, ResponseRecord
from rlmech.rollout import Rollout, Span
from rlmech.signals import Hidden, LogProb, SignalValues, validate_signals
from rlmech.signals.incremental import IncrementalSignalExtractor
from rlmech.text.prompts import Prompt, get_prompt_text
from rlmech.text.steps import find_sentence_starts

# The number of tokens that are sampled between two checks, which takes about one second.
CPU_LOOKAHEAD_TOKENS = 32
GPU_LOOKAHEAD_TOKENS = 256

TextCallback = Callable[[str, bool], None]  # receives checked text, and whether it is an insertion


class Sentence(NamedTuple):
    """Token indices of a sentence. Trailing whitespace belongs to the next sentence."""

    start: int
    end: int
    lookahead_end: int  # the tokens before this index were needed to detect the sentence's end


def iterate_sentences(rollout: Rollout, is_finished: bool) -> Iterator[Sentence]:
    """Yield the complete sentences of `rollout`, with the boundaries that token-by-token streaming would find."""
    # The last token of an unfinished rollout has no hidden state yet, and may be an incomplete character.
    token_count = len(rollout.ids) if is_finished else len(rollout.ids) - 1
    start = 0
    for lookahead_end in range(1, token_count + 1):
        while text := "".join(rollout.token_texts[start:lookahead_end]):
            next_starts = find_sentence_starts(text)
            if not (next_starts or (is_finished and lookahead_end == token_count)):
                break
            sentence = text[: next_starts[0]] if next_starts else text
            end = rollout.get_token_span(0, rollout.offsets[start] + (len(sentence.rstrip()) or len(sentence))).end
            yield Sentence(start, end, lookahead_end)
            start = end


@dataclass(kw_only=True)
class Flag:
    """A flagged claim. Token indices refer to the response without its insertions."""

    claim: FlaggedClaim
    span: Span
    risk: float
    insertion_index: int
    intervention: Intervention | None = None  # set once it is inserted


@dataclass(eq=False, kw_only=True)
class MonitoredSequence:
    """The state of one response. The request's tokens include insertions; `response_ids` and `hidden_states` do not."""

    question: str
    request: GenerationRequest
    kv_cache: SequenceKVCache
    checked_count: int = 0  # the number of the request's tokens that are final
    lookahead_count: int = 0  # the tokens after those that revealed the sentence's end, which an insertion keeps
    response_ids: list[int] = field(default_factory=list)
    hidden_states: Tensor = field(default_factory=lambda: torch.zeros(0))
    flags: list[Flag] = field(default_factory=list)


class Monitor:
    """Generates responses with `policy`, and inserts an intervention after each claim that `probes` flag.

    With `nll_threshold`, a claim is flagged if its negative log-likelihood exceeds it, and not by the classifier.
    """

    def __init__(
        self, policy: InferencePolicy, probes: ProbeSet, config: MonitorConfig, nll_threshold: float | None = None
    ) -> None:
        self._policy = policy
        self._probes = probes
        self._config = config
        self._nll_threshold = nll_threshold
        probes.classifier.validate_model(policy.scoring_model)
        extra_signals = [] if nll_threshold is None else [LogProb()]
        signals: list[Hidden | LogProb] = [*probes.get_signals(), *extra_signals]
        validate_signals(policy.scoring_model, signals)
        for probe in probes.claims:
            probe.network.to(policy.model.device)
        self._extractor: IncrementalSignalExtractor | None = None
        if policy.is_scoring_model and nll_threshold is None:  # generation already computes every hidden state
            self._engine = policy.create_response_engine(probes.classifier.metadata.layers)
        else:
            self._engine = policy.response_engine
            self._extractor = IncrementalSignalExtractor(ModelRunner(policy.scoring_model), signals)

    def compute_batch_size(self, prompts: Sequence[Prompt]) -> int:
        """Return how many of `prompts` fit in half of the free memory. The other half is for interventions."""
        runner = ModelRunner(self._policy.model)
        max_prompt_length = max(len(self._policy.encode_prompt(prompt)) for prompt in prompts)
        max_length = max_prompt_length + self._policy.metadata.responses.max_tokens
        # A sequence's KV cache has copies in the engine's slot, in its preempted request and in the signal extractor.
        bytes_per_sequence = max(1, 4 * runner.cache_bytes_per_token * max_length)
        return max(1, min(RESPONSE_BATCH_SIZE, get_free_memory(runner.device) // 2 // bytes_per_sequence))

    def generate_responses(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], on_text: TextCallback | None = None
    ) -> list[ResponseRecord]:
        """Return each prompt's `response` without insertions, its `flags` and `truncated`. `on_text` streams text."""
        requests = [
            GenerationRequest(self._policy.encode_prompt(prompt), seed)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        prefix_cache = SequenceKVCache()
        if self._extractor and len(requests) > 1:
            prefix_cache = self._extractor.compute_prefix_cache([request.prompt for request in requests])
        sequences = [
            MonitoredSequence(question=get_prompt_text(prompt), request=request, kv_cache=prefix_cache)
            for request, prompt in zip(requests, prompts, strict=True)
        ]
        step_count = CPU_LOOKAHEAD_TOKENS if self._policy.model.device.type == "cpu" else GPU_LOOKAHEAD_TOKENS
        while running := [sequence for sequence in sequences if self._is_running(sequence)]:
            self._engine.run_steps(requests, step_count)
            self._check_sequences(running, on_text or (lambda text, is_insertion: None))
        return [self._build_record(sequence) for sequence in sequences]

    def _is_running(self, sequence: MonitoredSequence) -> bool:
        return not sequence.request.finished or self._has_unchecked_text(sequence)

    def _has_unchecked_text(self, sequence: MonitoredSequence) -> bool:
        return any(self._decode_unchecked(sequence).token_texts)

    def _decode_unchecked(self, sequence: MonitoredSequence) -> Rollout:
        request = sequence.request
        overlap = min(1, sequence.checked_count)  # some tokenizers decode a leading space only after another token
        start = sequence.checked_count - overlap
        # The checked tokens are passed as the prompt, because a stop string may begin in them.
        extended = self._policy.build_rollout(request.prompt + request.tokens[:start], request.tokens[start:])
        unchecked = self._policy.build_rollout([], extended.ids[overlap:])
        unchecked.token_texts = extended.token_texts[overlap:]
        return unchecked

    def _check_sequences(self, sequences: list[MonitoredSequence], on_text: TextCallback) -> None:
        """Probe each sequence's new sentences, up to the first that gets an insertion."""
        rollouts = {sequence: self._decode_unchecked(sequence) for sequence in sequences}
        new_sentences = {}
        for sequence, rollout in rollouts.items():
            if sentences := list(iterate_sentences(rollout, sequence.request.finished)):
                new_sentences[sequence] = sentences
        token_counts = {sequence: sentences[-1].lookahead_end for sequence, sentences in new_sentences.items()}
        flag_iterators = {
            sequence: self._iterate_flags(sequence, rollouts[sequence], sentences, values, on_text)
            for (sequence, sentences), values in zip(
                new_sentences.items(), self._compute_signals(token_counts), strict=True
            )
        }
        while pending := [(sequence, flag) for sequence, flags in flag_iterators.items() for flag in next(flags, [])]:
            seeds = [sequence.request.seed * 1013 + flag.span.start for sequence, flag in pending]
            claims = [flag.claim for _, flag in pending]
            groups = self._policy.generate_interventions(claims, seeds, [None] * self._config.best_of)
            candidate_groups = score_candidates(self._policy, self._probes, claims, groups)
            for (sequence, flag), candidates in zip(pending, candidate_groups, strict=True):
                intervention = select_best_of_n(candidates)
                if intervention and self._insert_text(sequence, format_insertion(intervention)):
                    flag.intervention = intervention
                    on_text(format_insertion(intervention), True)
                    flag_iterators.pop(sequence, None)

    def _compute_signals(self, token_counts: dict[MonitoredSequence, int]) -> list[SignalValues]:
        """Return the signals on the first `token_counts[sequence]` unchecked tokens of each sequence."""
        ends = {sequence: sequence.checked_count + count for sequence, count in token_counts.items()}
        if self._extractor is None:
            results: list[SignalValues] = []
            for sequence, end in ends.items():
                layer_states = torch.stack(sequence.request.hidden_states[sequence.checked_count : end]).unbind(1)
                results.append(dict(zip(self._probes.get_signals(), layer_states, strict=True)))
            return results
        starts = [len(sequence.request.prompt) + sequence.checked_count for sequence in ends]
        input_ids = [sequence.request.prompt + sequence.request.tokens[:end] for sequence, end in ends.items()]
        results, kv_caches = self._extractor.compute_signals(
            input_ids, starts, [sequence.kv_cache for sequence in ends]
        )
        for sequence, kv_cache in zip(ends, kv_caches, strict=True):
            sequence.kv_cache = kv_cache
        return results

    def _iterate_flags(
        self,
        sequence: MonitoredSequence,
        rollout: Rollout,
        sentences: list[Sentence],
        signal_values: SignalValues,
        on_text: TextCallback,
    ) -> Iterator[list[Flag]]:
        """Mark each sentence as checked in turn, and yield the flags of each sentence that has any."""
        offset = len(sequence.response_ids)
        new_states = self._probes.classifier.stack_hidden_states(signal_values)
        sequence.hidden_states = torch.cat([sequence.hidden_states[:offset], new_states])
        boundaries = [offset, *(offset + sentence.end for sentence in sentences)]
        claims = self._probes.claims.find_claims(sequence.hidden_states, boundaries)
        threshold = self._probes.classifier.metadata.threshold if self._nll_threshold is None else self._nll_threshold
        for sentence in sentences:
            text = "".join(rollout.token_texts[sentence.start : sentence.end])
            sequence.response_ids += rollout.ids[sentence.start : sentence.end]
            previous_flag_count = len(sequence.flags)
            while claims and claims[0][0].start < len(sequence.response_ids):
                span, risk = claims.pop(0)
                local_span = Span(span.start - offset, span.end - offset)
                if self._nll_threshold is not None:
                    risk = -signal_values[LogProb()][local_span.start : local_span.end].sum().item()
                start, end = (rollout.offsets[index] - rollout.offsets[sentence.start] for index in local_span)
                is_below_limit = len(sequence.flags) < self._config.max_interventions
                if risk > threshold and text[start:end].strip() and is_below_limit:
                    preceding_text = self._policy.build_rollout(
                        [], sequence.request.tokens[: sequence.checked_count]
                    ).text
                    claim = FlaggedClaim(sequence.question, preceding_text, text.rstrip(), start, end)
                    flag = Flag(claim=claim, span=span, risk=risk, insertion_index=len(sequence.response_ids))
                    sequence.flags.append(flag)
            sequence.checked_count += sentence.end - sentence.start
            sequence.lookahead_count = sentence.lookahead_end - sentence.end
            on_text(text, False)
            if new_flags := sequence.flags[previous_flag_count:]:
                yield new_flags

    def _insert_text(self, sequence: MonitoredSequence, text: str) -> bool:
        """Insert `text` after the checked tokens. Return False if it does not fit in the model's context."""
        ids = self._policy.encode_text(text)
        request = sequence.request
        end = sequence.checked_count + sequence.lookahead_count
        if len(request.prompt) + end + len(ids) >= get_context_length(self._policy.model):
            return False
        self._engine.preempt_request(request)
        discards_tokens = end < len(request.tokens)
        request.tokens[sequence.checked_count :] = ids + request.tokens[sequence.checked_count : end]
        sequence.checked_count += len(ids)
        request.inserted_token_count += len(ids)
        # Reseed, so that later samples do not depend on how far sampling had run ahead.
        request.rng.seed(f"{request.seed} {sequence.checked_count}")
        # Without an extractor, the engine must also recompute the hidden states of the kept lookahead tokens.
        if discards_tokens or (self._extractor is None and self._has_unchecked_text(sequence)):
            request.finished = False
        return True

    def _build_record(self, sequence: MonitoredSequence) -> ResponseRecord:
        rollout = self._policy.build_rollout(sequence.request.prompt, sequence.response_ids)
        text = "".join(rollout.token_texts)
        flags = []
        for flag in sequence.flags:
            start, end = (rollout.offsets[index] for index in flag.span)
            record = FlagRecord(
                start=end - len(text[start:end].lstrip()),
                end=end,
                risk=flag.risk,
                at=rollout.offsets[flag.insertion_index],
                action=flag.intervention.action if flag.intervention else None,
                text=flag.intervention.text if flag.intervention else None,
            )
            flags.append(record)
        return ResponseRecord(response=text, flags=flags, truncated=sequence.request.truncated)
