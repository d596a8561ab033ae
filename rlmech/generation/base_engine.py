"""The interface of the generation engines of both backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor
from transformers import PreTrainedModel

from rlmech.generation.request import GenerationRequest, SamplingParams, SequenceGroup
from rlmech.generation.sampler import sample_next_tokens
from rlmech.models.runner import ModelRunner


class BaseEngine(ABC):
    """Samples responses from a model, and leaves the model and the global random state unchanged.

    Args:
        model: The model. Create a new engine after its weights change.
        sampling_params: The settings of all requests.
        batch_size: The maximum number of running requests.
        layers: The layers whose hidden states each request stores.
    """

    def __init__(
        self, model: PreTrainedModel, sampling_params: SamplingParams, batch_size: int = 64, layers: Sequence[int] = ()
    ) -> None:
        self.sampling_params = sampling_params
        self.batch_size = batch_size
        self._layers = layers
        self._runner = ModelRunner(model)
        # With `layers`, a request at its limit may still be preempted and resumed, which needs one more position.
        self._max_length = self._runner.context_length - (1 if layers else 0)

    @abstractmethod
    def generate(
        self, requests: Iterable[GenerationRequest], step_callback: Callable[[], object] = lambda: None
    ) -> Iterator[GenerationRequest]:
        """Yield each of `requests` once it has finished. `step_callback` runs before each step, and may raise."""

    @abstractmethod
    def run_steps(self, requests: Iterable[GenerationRequest], step_count: int) -> None:
        """Add the new `requests`, and run up to `step_count` steps. Unfinished requests remain for the next call."""

    @abstractmethod
    def preempt_request(self, request: GenerationRequest) -> None:
        """Remove `request` from the batch, so that its `tokens` can be edited between calls of `run_steps`."""

    def sample_tokens(self, logits: Tensor, groups: Sequence[SequenceGroup]) -> list[int]:
        """Sample a token for each request of `groups` from the model's float32 `logits`, (num_groups, vocab_size)."""
        return sample_next_tokens(logits, groups, self.sampling_params)

    def _update_status(self, request: GenerationRequest) -> None:
        """Set `finished` and `truncated` from the tokens of `request`."""
        is_stopped = self.sampling_params.is_stopped(request)
        max_length = request.get_max_length(self.sampling_params.max_tokens, self._max_length)
        request.truncated = not is_stopped and bool(request.tokens) and request.length >= max_length
        request.finished = is_stopped or request.truncated
