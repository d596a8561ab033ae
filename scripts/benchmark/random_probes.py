"""A synthetic RLFR run: an adapter and four probes of the default sizes and depths, with random weights."""

from pathlib import Path

import torch

from rlmech.config.rlfr import ProbeConfig
from rlmech.models.runner import ModelRunner
from rlmech.probes import Probe, ProbeMetadata
from rlmech.probes.claims import OUTSIDE, TAGS
from rlmech.rlfr.probes import CORRECTION_CLASSES, METADATA_NAME, RETRACTION_CLASSES, MonitorMetadata
from rlmech.rollout import Rollout
from rlmech.signals import compute_signals
from rlmech.storage.atomic import write_json

from . import workload
from .models import add_random_adapter, load_benchmark_model, resolve_model_name
from .options import Options

CLAIM_TOKEN_FRACTION = 0.15  # the fraction of tokens that the tagger marks, since each claim costs a classification


def create_random_run(options: Options) -> Path:
    """Create a directory with an adapter and `probes/`, whose threshold flags nothing, and return it."""
    directory = options.directory / "random-run"
    if directory.exists():
        return directory
    (model, tokenizer), settings = load_benchmark_model(options), ProbeConfig()
    torch.manual_seed(0)
    layers = sorted({round(depth * len(ModelRunner(model).layers)) for depth in settings.depths})
    claims = {"network": settings.network, "size": settings.size, "margin": 1, "threshold": 1.0}
    kinds = {
        "localization": {"network": "tagger", "unit": "token", "classes": TAGS},
        "classification": claims | {"unit": "claim", "classes": ["Not Supported", "Supported"]},
        "correction": claims | {"unit": "intervention", "classes": CORRECTION_CLASSES},
        "retraction": claims | {"unit": "intervention", "classes": RETRACTION_CLASSES},
    }
    probes = {
        name: Probe(ProbeMetadata.from_model(model, resolve_model_name(options), layers=layers, **kinds[name]))
        for name in kinds
    }
    first, *ids = tokenizer.encode(workload.generate_text(tokenizer, 128), add_special_tokens=False)
    tagger = probes["localization"]
    _calibrate_tagger(
        tagger,
        tagger.stack_hidden_states(compute_signals(model, [Rollout([first], ids, tokenizer)], tagger.get_signals())[0]),
    )
    for name, probe in probes.items():
        probe.save(directory / "probes" / name)
    write_json(directory / "probes" / METADATA_NAME, MonitorMetadata().model_dump())
    add_random_adapter(model).save_pretrained(directory, save_embedding_layers=False)
    return directory


@torch.no_grad()
def _calibrate_tagger(tagger: Probe, states: torch.Tensor) -> None:
    tagger.network.mean.copy_(states.mean(0))
    tagger.network.deviation.copy_(states.std(0) + 1e-6)
    logits = tagger.compute_logits([states])
    tagger.network.output.bias[OUTSIDE] += (logits[:, :OUTSIDE].amax(1) - logits[:, OUTSIDE]).quantile(
        1 - CLAIM_TOKEN_FRACTION
    )
