"""Measure peak training memory on a tiny CPU model: python -m scripts.check_memory [steps] [vocabulary]

`steps`: resident memory over 200 steps of an end-to-end run. `vocabulary`: what a larger vocabulary adds to the peak of
one step with an 8,192-token response. Each exits with an error if memory is over its limit.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from random import Random

import psutil
from transformers import TrainerCallback

from rlmech import MechGRPOTrainer, load_config, train
from rlmech.rewards import ReasoningScore
from tests.helpers.fixed_rollouts import build_lora_config, make_trainer
from tests.helpers.run_factory import build_overrides
from tests.helpers.tiny_models import build_model, save_model

MB = 10**6


def check_steps() -> bool:
    # oneDNN's kernel caches are bounded, but take 100 steps to fill, which would hide a leak.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "8")
    resident = []

    class MemoryCallback(TrainerCallback):
        def on_step_end(self, *_, **__):
            resident.append(psutil.Process().memory_info().rss / MB)

    class MeasuredTrainer(MechGRPOTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, callbacks=[MemoryCallback()], **kwargs)

    with tempfile.TemporaryDirectory() as directory:
        settings = ("trainer.max_steps=200", "trainer.beta=0.1", "trainer.save_steps=20", "data.limit=1000")
        arguments = build_overrides(save_model(f"{directory}/model"), f"{directory}/run", *settings)
        train(load_config("quickstart", arguments), MeasuredTrainer)
    print("Resident MB at step " + ", ".join(f"{step}: {resident[step - 1]:.0f}" for step in (25, 50, 100, 150, 200)))
    return resident[-1] - resident[49] < 10


def measure_peak_memory(vocabulary: int, adapter: bool) -> float:
    """Return one step's peak memory in MB, without the weights, their gradients and the frozen copy."""
    model, rng = build_model(vocab_size=vocabulary, max_position_embeddings=8300, num_hidden_layers=2), Random(0)
    responses = [[rng.randrange(4, 260) for _ in range(length)] for length in (8192, 8)]
    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 8192, "beta": 0.1}
    rewards = [lambda **_: [0, 1], ReasoningScore(layers=[1])]
    trainer = make_trainer(
        model, rewards, responses=responses, lora=build_lora_config() if adapter else None, **settings
    )
    trainer.train()
    weights = sum(weight.nbytes for weight in model.parameters()) * (1 if adapter else 3)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - weights) / MB


def check_vocabulary() -> bool:
    added = []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        peaks = {
            adapter: [executor.submit(measure_peak_memory, size, adapter) for size in (32_000, 152_000)]
            for adapter in (True, False)
        }
        for adapter, name in {True: "LoRA", False: "All weights"}.items():
            small, large = (future.result() for future in peaks[adapter])
            added.append(large - small)
            print(f"{name}: a peak of {small:.0f} MB at 32,000 tokens and {large:.0f} MB at 152,000", flush=True)
    return max(map(abs, added)) < 1000  # a bloated small run must not hide the difference


if __name__ == "__main__":
    checks = {"steps": check_steps, "vocabulary": check_vocabulary}
    failed = [name for name in sys.argv[1:] or checks if not checks[name]()]
    sys.exit(f"Over the limit: {', '.join(failed)}" if failed else 0)
