"""The computations that the parity check compares: each on the `packed` backend, and by transformers' own forward.

Every result is a list of tensors, one for each response token or for each parameter.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlmech.generation.engine import GenerationEngine
from rlmech.generation.kv_cache import MIN_SHARED_PREFIX_SAVINGS
from rlmech.generation.request import GenerationRequest, SamplingParams, SequenceGroup
from rlmech.models.attention import QUERY_CHUNK_SIZE
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.random_models import ROPE_THRESHOLD, WINDOW_SIZE
from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout
from rlmech.signals import Entropy, LogProb, compute_signals

TEMPERATURE = 0.7
STOP_ID = 4  # lower ids may be special tokens
RESPONSE_LENGTH = 8  # of the generated responses
LONG_LENGTH = QUERY_CHUNK_SIZE + 24  # attention uses other kernels for more than `QUERY_CHUNK_SIZE` queries
EDIT_LENGTH = 3  # the number of tokens that are replaced in a preempted request


class Example(NamedTuple):
    """A prompt, and the response that both backends are given."""

    prompt: list[int]
    response: list[int]


class ExampleFactory:
    """Creates random examples that fit in the context of `model`, and that pass its windows and RoPE thresholds."""

    def __init__(self, model: PreTrainedModel, seed: int) -> None:
        self._random = Random(seed)
        self._vocab_size = model.config.get_text_config().vocab_size
        self._max_length = min(LONG_LENGTH, ModelRunner(model).context_length)

    def create_training_examples(self) -> list[Example]:
        """Return a short and a long response to one prompt, and a response to another prompt."""
        prompt = self._sample_ids(6)
        short_response = self._sample_ids(WINDOW_SIZE + 4)
        long_response = short_response[:2] + self._sample_ids(self._max_length - len(prompt) - 2)
        other_example = Example(self._sample_ids(WINDOW_SIZE + 2), self._sample_ids(WINDOW_SIZE))
        return [Example(prompt, short_response), Example(prompt, long_response), other_example]

    def create_decoding_examples(self) -> list[Example]:
        """Return two responses that fork after two tokens and end at different steps, and one to a longer prompt."""
        prompt = self._sample_ids(WINDOW_SIZE - 3)
        response = self._sample_response(RESPONSE_LENGTH)
        long_prompt_length = min(ROPE_THRESHOLD - 3, self._max_length - RESPONSE_LENGTH)
        return [
            Example(prompt, response[:2] + self._sample_response(3)),
            Example(prompt, response),
            Example(prompt[:3] + self._sample_ids(long_prompt_length - 3), self._sample_response(RESPONSE_LENGTH)),
        ]

    def create_group_examples(self) -> list[Example]:
        """Return two responses to a prompt of at most 48 tokens."""
        prompt = self._sample_ids(min(48, self._max_length - RESPONSE_LENGTH))
        return [Example(prompt, self._sample_response(RESPONSE_LENGTH - 2)) for _ in range(2)]

    def _sample_ids(self, count: int) -> list[int]:
        return self._random.choices(range(STOP_ID + 1, self._vocab_size), k=count)

    def _sample_response(self, length: int) -> list[int]:
        return [*self._sample_ids(length - 1), STOP_ID]


# The reference: one unpadded sequence at a time, without a cache and without any of rlmech's model code.


def compute_reference_logits(model: PreTrainedModel, examples: Sequence[Example]) -> list[Tensor]:
    """Return the float32 logits that predict each response token."""
    logits: list[Tensor] = []
    for prompt, response in examples:
        ids = torch.tensor([prompt + response], device=model.device)
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        logits += output.logits[0, len(prompt) - 1 : -1].float()
    return logits


def compute_reference_statistics(model: PreTrainedModel, examples: Sequence[Example]) -> list[Tensor]:
    """Return the reference for `compute_packed_statistics`."""
    logits = torch.stack(compute_reference_logits(model, examples))
    log_probs = _compute_target_logprobs(logits, examples)
    entropies = [torch.special.entr((logits / temperature).softmax(-1)).sum(-1) for temperature in (TEMPERATURE, 1)]
    return list(torch.stack([log_probs, entropies[0], log_probs, entropies[1]], dim=1))


def compute_reference_gradients(model: PreTrainedModel, examples: Sequence[Example]) -> list[Tensor]:
    """Return the reference for `compute_packed_gradients`."""
    with torch.enable_grad():
        logits = torch.stack(compute_reference_logits(model, examples))
        return _compute_gradients(model, _compute_target_logprobs(logits, examples))


def _compute_target_logprobs(logits: Tensor, examples: Sequence[Example]) -> Tensor:
    targets = torch.tensor([[token] for example in examples for token in example.response], device=logits.device)
    return (logits / TEMPERATURE).log_softmax(-1).gather(1, targets)[:, 0]


def _compute_gradients(model: PreTrainedModel, log_probs: Tensor) -> list[Tensor]:
    """Return each trainable weight's gradient of a policy-gradient loss, with a different advantage for each token."""
    advantages = torch.arange(len(log_probs), device=log_probs.device).cos()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.autocast(log_probs.device.type, enabled=False):
        return list(torch.autograd.grad((advantages * log_probs).sum(), weights, materialize_grads=True))


# The `packed` backend.

_disable_cpu_autocast = partial(torch.autocast, "cpu", enabled=False)  # as the trainer does for inference


def compute_packed_statistics(model: PreTrainedModel, examples: Sequence[Example]) -> list[Tensor]:
    """Return each response token's log-probability and entropy from the training pass, and from the signals' pass."""
    columns = list(_compute_packed_logprobs(ModelRunner(model), examples))
    signals = (LogProb(TEMPERATURE), Entropy())
    with _disable_cpu_autocast():
        values = compute_signals(model, [Rollout(prompt, response, None) for prompt, response in examples], signals)
    columns += [torch.cat([value[signal] for value in values]).to(model.device) for signal in signals]
    return list(torch.stack(columns, dim=1))


def compute_packed_gradients(model: PreTrainedModel, examples: Sequence[Example]) -> list[Tensor]:
    """Return each trainable weight's gradient, with activation checkpointing if the model supports it."""
    runner = ModelRunner(model)
    with torch.enable_grad(), _recompute_layers(runner), runner.use_packed_attention():
        return _compute_gradients(model, _compute_packed_logprobs(runner, examples)[0])


def _compute_packed_logprobs(runner: ModelRunner, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    sequences = [prompt + response for prompt, response in examples]
    return compute_response_logprobs(runner, sequences, [len(prompt) for prompt, _ in examples], TEMPERATURE)


@contextmanager
def _recompute_layers(runner: ModelRunner) -> Iterator[None]:
    if not runner.model.supports_gradient_checkpointing:
        yield
        return
    runner.model.activation_checkpointing_enable({"use_reentrant": False})
    for layer in runner.layers:
        layer.training = True  # not its children, so that they stay deterministic
    try:
        yield
    finally:
        runner.model.activation_checkpointing_disable()
        runner.model.eval()


class _TeacherForcingEngine(GenerationEngine):
    """Generates given responses, and records the logits that it would have sampled them from."""

    def __init__(self, model: PreTrainedModel, enforce_eager: bool) -> None:
        super().__init__(model, SamplingParams(2 * RESPONSE_LENGTH, [STOP_ID]), enforce_eager=enforce_eager)
        self.responses: dict[GenerationRequest, list[int]] = {}
        self._logits_by_prefix: dict[tuple[int, ...], Tensor] = {}

    def create_requests(self, examples: Sequence[Example]) -> list[GenerationRequest]:
        responses = {GenerationRequest(prompt, 0): response for prompt, response in examples}
        self.responses |= responses
        return list(responses)

    def sample_tokens(self, logits: Tensor, groups: Sequence[SequenceGroup]) -> list[int]:
        self._logits_by_prefix |= {tuple(group[0].all_ids): row for group, row in zip(groups, logits, strict=True)}
        return [self.responses[request][len(request.tokens)] for group in groups for request in group]

    def get_logits(self, examples: Sequence[Example]) -> list[Tensor]:
        prefixes = [(*prompt, *response[:index]) for prompt, response in examples for index in range(len(response))]
        return [self._logits_by_prefix[prefix] for prefix in prefixes]


@_disable_cpu_autocast()
def decode_examples(model: PreTrainedModel, examples: Sequence[Example], enforce_eager: bool = True) -> list[Tensor]:
    """Return the logits of cached decoding. The last example joins the batch late, which resizes the cache."""
    engine = _TeacherForcingEngine(model, enforce_eager)
    requests = engine.create_requests(examples)
    engine.run_steps(requests[:-1], 2)
    engine.run_steps(requests, RESPONSE_LENGTH)
    return engine.get_logits(examples)


@_disable_cpu_autocast()
def decode_in_large_group(
    model: PreTrainedModel, examples: Sequence[Example], enforce_eager: bool = True
) -> list[Tensor]:
    """Return the logits of `examples`, which share a prompt with many shorter responses.

    The group is large enough for shared-prefix attention on a CPU, and for graphs of two batch sizes on a GPU.
    """
    prompt = examples[0].prompt
    first_tokens = range(STOP_ID + 1, STOP_ID + 3 + min(MIN_SHARED_PREFIX_SAVINGS // len(prompt), 32))
    other_examples = [Example(prompt, [token, token, token, STOP_ID]) for token in first_tokens]
    engine = _TeacherForcingEngine(model, enforce_eager)
    engine.run_steps(engine.create_requests([*other_examples, *examples]), RESPONSE_LENGTH)
    return engine.get_logits(examples)


@_disable_cpu_autocast()
def decode_after_preemption(
    model: PreTrainedModel, examples: Sequence[Example], enforce_eager: bool = True
) -> list[Tensor]:
    """Return the logits of requests that were preempted, and whose last tokens were replaced by the prompt's."""
    engine = _TeacherForcingEngine(model, enforce_eager)
    split = -EDIT_LENGTH - 2
    requests = engine.create_requests(
        [Example(prompt[:split], prompt[split:-EDIT_LENGTH] + [STOP_ID + 1] * 2) for prompt, _ in examples]
    )
    engine.run_steps(requests, 4)
    for request, (prompt, response) in zip(requests, examples, strict=True):
        engine.preempt_request(request)
        request.tokens = prompt[split:]
        engine.responses[request] = prompt[split:] + response
    engine.run_steps(requests, RESPONSE_LENGTH)
    return engine.get_logits(examples)


@dataclass(frozen=True)
class Check:
    """One comparison between the backends."""

    name: str
    create_examples: Callable[[ExampleFactory], list[Example]]
    compute_reference: Callable[[PreTrainedModel, Sequence[Example]], list[Tensor]]
    compute_packed: Callable[[PreTrainedModel, Sequence[Example]], list[Tensor]]
    updates_weights: bool = False  # before it computes anything


def list_checks(use_graphs: bool) -> list[Check]:
    """Return the checks in the order to run them. With `use_graphs`, they include CUDA graph replay."""
    training = ExampleFactory.create_training_examples
    decoding = ExampleFactory.create_decoding_examples
    group = ExampleFactory.create_group_examples
    decode = partial(decode_examples, enforce_eager=not use_graphs)
    resume = partial(decode_after_preemption, enforce_eager=not use_graphs)
    checks = [
        Check("forward pass", training, compute_reference_statistics, compute_packed_statistics),
        Check("backward pass", training, compute_reference_gradients, compute_packed_gradients),
        Check("cached decoding", decoding, compute_reference_logits, decode_examples),
        Check("decoding of a large group", group, compute_reference_logits, decode_in_large_group),
    ]
    if use_graphs:
        replay = partial(decode_in_large_group, enforce_eager=False)
        checks.append(Check("CUDA graph replay", group, compute_reference_logits, replay))
    return [
        *checks,
        Check("decoding after preemption", decoding, compute_reference_logits, resume),
        Check("decoding after a weight update", decoding, compute_reference_logits, decode, updates_weights=True),
    ]
