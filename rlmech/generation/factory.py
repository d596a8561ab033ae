"""Creates the generation engine of a model's backend."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from rlmech.generation.base_engine import BaseEngine
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import SamplingParams
from rlmech.generation.transformers_engine import TransformersEngine
from rlmech.models.backends import get_backend


def create_engine(
    model: PreTrainedModel, sampling_params: SamplingParams, batch_size: int = 64, layers: Sequence[int] = ()
) -> BaseEngine:
    """Return an engine on the backend that was selected for `model`. `BaseEngine` describes the arguments."""
    engine_class = GenerationEngine if get_backend(model) == "packed" else TransformersEngine
    return engine_class(model, sampling_params, batch_size, layers)
