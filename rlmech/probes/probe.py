"""A fitted probe, stored in a directory as `probe.json` and `weights.safetensors`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rlmech.models.fingerprint import sample_parameters, validate_model_lineage
from rlmech.models.packing import batch_by_token_count
from rlmech.models.runner import ModelRunner
from rlmech.probes.networks import NETWORKS, CausalTagger
from rlmech.probes.serialization import hash_artifact, read_metadata
from rlmech.signals import Hidden, SignalValues
from rlmech.storage.atomic import replace_entries
from rlmech.storage.files import convert_read_errors
from rlmech.storage.manifest import PROBE
from rlmech.storage.paths import resolve_stored_path

PROBE_WEIGHTS_FILE = "weights.safetensors"
MAX_BATCH_TOKENS = 1024


class ProbeMetadata(BaseModel):
    """The contents of `probe.json`. The field names are stored and hashed, and must not change."""

    format: int = PROBE.format
    network: Literal["linear", "attention", "contrast", "tagger"]
    unit: Literal["token", "claim", "intervention", "step", "response"]  # what it was fitted to classify
    classes: list[str]  # the first is the positive class
    layers: list[int]
    width: int  # the model's hidden size
    size: int = 128  # the probe's hidden size
    margin: int = 0  # the number of context tokens on each side of a span
    threshold: float = 0.5  # on the positive class's probability
    model: str
    fingerprint: list[float]

    @classmethod
    def from_model(cls, model: PreTrainedModel, name: str, **fields: object) -> Self:
        """Create the metadata of a probe on `model`, whose path or Hub id is `name`. `fields` are the other fields."""
        hidden_size = ModelRunner(model).config.hidden_size
        model_fields = {"model": name, "fingerprint": sample_parameters(model), "width": hidden_size}
        return cls.model_validate(model_fields | fields)


class Probe:
    """A classifier of spans or tokens, on hidden states of shape (num_tokens, num_layers, hidden_size)."""

    def __init__(self, metadata: ProbeMetadata) -> None:
        self.metadata = metadata
        self.model_path = metadata.model  # `load` updates it if the project has moved
        network_class = NETWORKS[metadata.network]
        self.network = network_class(len(metadata.layers), metadata.width, metadata.size, len(metadata.classes)).eval()

    def get_signals(self) -> list[Hidden]:
        """Return the hidden-state signals that the probe takes as input."""
        return [Hidden(layer) for layer in self.metadata.layers]

    def stack_hidden_states(self, signal_values: SignalValues) -> Tensor:
        """Stack the probe's layers of `signal_values` into shape (num_tokens, num_layers, hidden_size)."""
        return torch.stack([signal_values[signal] for signal in self.get_signals()], dim=1)

    def get_window(self, hidden_states: Tensor, start: int, end: int) -> Tensor:
        """Return the tokens `start` to `end` with the probe's margin, repeating the first or last token as padding."""
        margin = self.metadata.margin
        if not margin:
            return hidden_states[start:end]
        return hidden_states[torch.arange(start - margin, end + margin).clamp(0, len(hidden_states) - 1)]

    def compute_logits(self, windows: Sequence[Tensor]) -> Tensor:
        """Compute logits of shape (num_windows, num_classes), or for a tagger (total_tokens, num_classes).

        Args:
            windows: Hidden states, each of shape (num_tokens, num_layers, hidden_size).
        """
        device = self.network.mean.device
        hidden_states = pad_sequence(list(windows), batch_first=True).to(device, torch.float32)
        lengths = torch.tensor([[len(window)] for window in windows])
        mask = (torch.arange(hidden_states.size(1)) < lengths).to(device)
        with torch.autocast(device.type, enabled=False):
            logits = self.network(hidden_states, mask)
        return logits[mask] if self.metadata.network == "tagger" else logits

    @torch.no_grad()
    def classify_spans(self, hidden_states: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
        """Return the class probabilities of each (start, end) token span, shape (num_spans, num_classes)."""
        windows = [self.get_window(hidden_states, start, end) for start, end in spans]
        batches = batch_by_token_count([len(window) for window in windows], MAX_BATCH_TOKENS)
        logits = [self.compute_logits(windows[batch]) for batch in batches]
        return torch.cat(logits).softmax(-1).cpu() if logits else torch.zeros(0, len(self.metadata.classes))

    @torch.no_grad()
    def tag_tokens(self, hidden_states: Tensor, start: int = 0) -> Tensor:
        """Return a tagger's class probabilities for the tokens from `start` on, shape (num_tokens, num_classes).

        The tokens are processed in overlapping chunks, so memory is linear in their number.
        """
        chunk_size = CausalTagger.receptive_field
        probabilities = [torch.zeros(0, len(self.metadata.classes))]
        for chunk_start in range(start, len(hidden_states), chunk_size):
            context_start = max(0, chunk_start - CausalTagger.receptive_field)
            logits = self.compute_logits([hidden_states[context_start : chunk_start + chunk_size]])
            probabilities.append(logits[chunk_start - context_start :].softmax(-1).cpu())
        return torch.cat(probabilities)

    def validate_model(self, model: PreTrainedModel) -> None:
        """Reject `model` unless it is the model that the probe was fitted on, or was trained from it."""
        validate_model_lineage(model, self.metadata.fingerprint, "probe", self.metadata.model)

    def compute_hash(self) -> str:
        """Return a hash of the metadata and the weights."""
        return hash_artifact(self.metadata, self._serialize_weights())

    def save(self, directory: Path) -> None:
        """Write the probe into `directory`, replacing an earlier one atomically."""
        with replace_entries(directory) as staging_directory:
            (staging_directory / PROBE_WEIGHTS_FILE).write_bytes(self._serialize_weights())
            PROBE.write_manifest(staging_directory, self.metadata.model_dump())

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the probe that `save` wrote into `directory`."""
        metadata = read_metadata(directory, PROBE, ProbeMetadata, "rlmech detect fit --method probe")
        with convert_read_errors(directory / PROBE.manifest_name):  # a size in the metadata may be invalid
            probe = cls(metadata)
        with convert_read_errors(directory / PROBE_WEIGHTS_FILE):
            probe.network.load_state_dict(load((directory / PROBE_WEIGHTS_FILE).read_bytes()))
        probe.model_path = resolve_stored_path(metadata.model, directory)
        return probe

    def _serialize_weights(self) -> bytes:
        return save({name: weight.cpu().contiguous() for name, weight in self.network.state_dict().items()})
