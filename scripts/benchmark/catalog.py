"""The benchmark registry. Functions are referenced by name and not imported, so that the parent process stays small:
a child's peak memory is never reported as less than its parent's was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

TUNED_SUFFIX = "-tuned"  # a baseline with rlmech's settings of the allocator
STOCK_BASELINES = {"trl", "generate", "batching", "eager"}  # the baselines without them
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Benchmark:
    title: str
    measure: str  # takes an implementation and the options, and returns a `Result`
    baselines: Sequence[str] = ()
    implementations: Sequence[str] = ("rlmech",)  # always run; ratios are to the first
    optional_baselines: Sequence[str] = ()  # baselines that run only when named
    prepare: str = ""  # takes the options, and creates shared inputs outside the timings
    check: str = ""  # takes the options, and raises if rlmech is wrong
    relevant_options: Sequence[str] = ("model", "dtype", "tokens")  # the options that it depends on
    presets: Settings = field(default_factory=dict)
    cases: Mapping[str, Settings] = field(default_factory=lambda: {"": {}})
    starts_processes: bool = False  # by itself, so it needs none of its own
    required_option: str = ""  # an option


BATCH = ("model", "dtype", "prompts", "samples", "tokens", "prompt_tokens", "spread")
STEP = {"baselines": ["trl", "trl" + TUNED_SUFFIX], "relevant_options": (*BATCH, "full", "micro_batch")}
SAMPLING = {
    "measure": "sampling.measure_sampling",
    "baselines": ["generate", "generate" + TUNED_SUFFIX, "batching", "batching" + TUNED_SUFFIX],
    "relevant_options": (*BATCH, "temperature", "top_p", "adapter"),
}
TRACE = ("model", "dtype", "tokens", "traces")
EAGER = ["eager", "eager" + TUNED_SUFFIX]
SHAPES: dict[str, Settings] = {
    "360m": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "long-prompts": {"prompt_tokens": 256, "samples": 4},
    "tenfold": {"spread": 10.0, "tokens": 40},
    "2-samples": {"prompts": 8, "samples": 2},
    "32-samples": {"prompts": 1, "samples": 32},
}
CHEAP = {"tokens": 16, "repeats": 1}
COMMANDS = ["eval", "grade", "score", "detect-fit", "detect-run", "prune", "generate", "view"]

BENCHMARKS = {
    "step": Benchmark(
        "A training step with KL. rlmech adds the Reasoning Score. `plain` is rlmech without it, and `transformers` is "
        "`plain` on that backend",
        "training.measure_step",
        optional_baselines=["plain", "transformers"],
        check="training.check_log_probs",
        **STEP,
    ),
    "sampling": Benchmark(
        "Sampling for a step. `batching` is transformers' continuous batching",
        check="sampling.check_sampling",
        cases={"lora": {"adapter": True}, "bare": {}},
        **SAMPLING,
    ),
    "sampling-eval": Benchmark(
        "Sampling as in `eval`, with more rows than fit in a batch",
        presets={"prompts": 48, "samples": 2, "spread": 10.0, "temperature": 0.6, "top_p": 0.95, "repeats": 1},
        **SAMPLING,
    ),
    "lens": Benchmark(
        "The lens divergence of five layers, beside eager PyTorch in chunks and the bare matrix products",
        "lens.measure_lens",
        [*EAGER, "products"],
        check="lens.check_lens",
        presets={"tokens": 1024},
    ),
    "attention": Benchmark(
        "One layer's attention entropy and step attention, beside eager attention maps",
        "signals.measure_attention",
        EAGER,
        check="signals.check_attention",
        relevant_options=TRACE,
        presets={"tokens": 4096},
    ),
    "score": Benchmark(
        "Every signal of `score`, beside transformers' hidden states and attention maps",
        "signals.measure_score",
        EAGER,
        check="signals.check_score",
        relevant_options=TRACE,
        presets={"tokens": 2048, "repeats": 1},
    ),
    "memory": Benchmark(
        "Every signal of `score`, as the trace grows",
        "signals.measure_score",
        relevant_options=TRACE,
        presets={"repeats": 0},
        cases={str(tokens): {"tokens": tokens} for tokens in (2048, 4096, 8190)},
    ),
    "monitor": Benchmark(
        "The sampler alone, and under a monitor that reads the frozen model or the policy and flags nothing",
        "rlfr.measure_monitor",
        implementations=["sampler", "frozen", "policy"],
        prepare="rlfr.prepare_run",
        check="rlfr.check_monitor",
        relevant_options=("model", "dtype", "prompts", "tokens", "run"),
        presets={"prompts": 16},
        cases={"one": {"prompts": 1}, "batch": {}},
    ),
    "help": Benchmark("rlmech --help", "commands.measure_help", relevant_options=(), starts_processes=True),
    "shapes-step": Benchmark(
        "A training step of another shape",
        "training.measure_step",
        presets=CHEAP,
        cases=SHAPES | {"full": {"full": True}},
        **STEP,
    ),
    "shapes-sampling": Benchmark("Sampling of another shape", presets=CHEAP, cases=SHAPES, **SAMPLING),
    "run": Benchmark(
        "An end-to-end training run in a subprocess, with an empty compiler cache",
        "commands.measure_run",
        STEP["baselines"],
        relevant_options=(*STEP["relevant_options"], "steps"),
        presets={"repeats": 0},
        starts_processes=True,
    ),
    **{
        f"{size}-commands": Benchmark(
            f"Whole commands on a {size} input",
            f"commands.measure_{size}",
            relevant_options=("model", "dtype"),
            presets={"repeats": 0},
            implementations=COMMANDS,
            starts_processes=True,
        )
        for size in ("small", "large")
    },
    "stages": Benchmark(
        "The stages of an RLFR run, as it recorded them. One that starts another includes it, and so does the sum",
        "commands.measure_stages",
        relevant_options=("run",),
        starts_processes=True,
        required_option="run",
    ),
    "reward": Benchmark(
        "Grading 16 interventions by the probes, beside the same model as a judge that writes 32 tokens",
        "rlfr.measure_reward",
        ["judge"],
        prepare="rlfr.prepare_run",
        relevant_options=("model", "dtype", "run"),
    ),
    "grading": Benchmark(
        "Agreement with public labels",
        "grading.measure_grading",
        ["math-verify"],
        relevant_options=("data",),
        required_option="data",
    ),
    "viewer": Benchmark(
        "Opening the viewer in headless Chromium",
        "viewer.measure_viewer",
        relevant_options=("rows", "steps"),
        presets={"steps": 60},
    ),
}
GROUPS = {
    "targets": ["step", "sampling", "sampling-eval", "lens", "attention", "score", "memory", "monitor", "help"],
    "shapes": ["shapes-step", "shapes-sampling"],
    "commands": ["help", "small-commands", "large-commands", "stages"],
}
