"""The inputs of generation: the sampling parameters, and the state of each request."""

from collections.abc import Collection
from dataclasses import dataclass, field
from random import Random

from torch import Tensor

from rlmech.text.stop_strings import StopStrings, ends_at_stop


@dataclass(frozen=True)
class SamplingParams:
    """Every setting that affects sampling. The model's `generation_config` is ignored."""

    max_tokens: int
    stop_ids: Collection[int]
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_strings: StopStrings | None = None

    def is_stopped(self, request: GenerationRequest) -> bool:
        """Return whether the last token of `request` is an EOS token or completes a stop string."""
        return ends_at_stop(request.prompt, request.tokens, self.stop_ids, self.stop_strings)


@dataclass(eq=False)
class GenerationRequest:
    """One prompt and its generated tokens. It has its own random generator, so the batch does not affect its tokens.

    Attributes:
        prompt: The prompt's token ids.
        seed: The seed of its random generator.
        tokens: The response's token ids, including the EOS token if one was sampled.
        finished: Whether generation has ended.
        truncated: Whether it ended at a length limit.
        inserted_token_count: The number of `tokens` that were not sampled, and so do not count toward `max_tokens`.
        hidden_states: Each response token's hidden states at the engine's `layers`, shape (num_layers, hidden_size).
    """

    prompt: list[int]
    seed: int
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    truncated: bool = False
    inserted_token_count: int = 0
    hidden_states: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rng = Random(self.seed)

    @property
    def all_ids(self) -> list[int]:
        """The prompt followed by the response."""
        return self.prompt + self.tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def get_max_length(self, max_new_tokens: int, max_length: int) -> int:
        """Return the length, including the prompt, at which the request is truncated."""
        return min(len(self.prompt) + self.inserted_token_count + max_new_tokens, max_length)


SequenceGroup = list[GenerationRequest]  # requests with identical tokens so far, which share one KV cache slot
