"""Generates one response with the monitor inline."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rlmech.config.fields import BackendName
from rlmech.config.validation import validate_config
from rlmech.errors import UserError
from rlmech.models.base_model import select_weight_kwargs
from rlmech.models.loading import read_model_config, resolve_absolute_name
from rlmech.rlfr.monitor import Monitor, TextCallback
from rlmech.rlfr.policy import InferencePolicy
from rlmech.rlfr.probes import MonitorMetadata, ProbeSet
from rlmech.rlfr.records import ResponseRecord
from rlmech.utils.process_settings import configure_process


def generate(
    model: str,
    prompt: str,
    probes: str | Path,
    *,
    best_of: int | None = None,
    reads: Literal["frozen", "policy"] = "frozen",
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    dtype: str = "auto",
    backend: BackendName = "auto",
    show: TextCallback | None = None,
) -> ResponseRecord:
    """Generate a response to `prompt`, with an intervention on each flagged claim.

    `best_of`, `max_tokens` and `temperature` default to the values of the run that fitted the probes.

    Args:
        model: A Hub id, or a model, adapter or run directory.
        prompt: The user's message.
        probes: An RLFR run directory, or its `probes/` subdirectory.
        best_of: The number of interventions to sample for each flagged claim.
        reads: The model whose hidden states the probes score.
        max_tokens: The maximum length of the response.
        temperature: The sampling temperature of the response.
        seed: The sampling seed.
        dtype: The dtype of the weights.
        backend: How the models run. "auto" is `packed` if that passes the parity check.
        show: Called with each piece of checked text, and whether it is an inserted intervention.

    Returns:
        A dictionary with the `response` without its insertions, its `flags`, and whether it was `truncated`.
    """
    configure_process()
    if not prompt.strip():
        raise UserError("`prompt` is empty.")
    probe_set = ProbeSet(Path(probes).expanduser())
    metadata = probe_set.metadata
    metadata.responses = _override_config(metadata.responses, max_tokens=max_tokens, temperature=temperature)
    monitor_config = _override_config(metadata.monitor, best_of=best_of)
    frozen_model = probe_set.classifier.model_path
    is_frozen_model = resolve_absolute_name(model) == frozen_model
    init_kwargs = _select_init_kwargs(model, metadata) if is_frozen_model else None
    policy = InferencePolicy(model, dtype, metadata, init_kwargs, backend)
    probe_set.classifier.validate_model(policy.model)
    if reads == "frozen" and not is_frozen_model:
        policy.load_scoring_model(frozen_model, _select_init_kwargs(frozen_model, metadata))
    monitor = Monitor(policy, probe_set, monitor_config)
    return monitor.generate_responses([prompt], [seed], show)[0]


def _select_init_kwargs(frozen_model: str, metadata: MonitorMetadata) -> dict[str, Any]:
    """Return the stored arguments that affect the weights. The probes are untrusted input, so no others are used."""
    if not (stored := metadata.model_init_kwargs):
        return {}
    revision = {"revision": stored.get("revision")}
    return select_weight_kwargs(stored, read_model_config(frozen_model, **revision).config) | revision


def _override_config[T: BaseModel](config: T, **overrides: Any) -> T:
    """Return a validated copy of `config` with the `overrides` that are not None."""
    values = config.model_dump() | {name: value for name, value in overrides.items() if value is not None}
    return validate_config(type(config), values)
