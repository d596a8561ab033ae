"""The benchmarks' options. The command line overrides a benchmark's presets, which override these defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def _define_option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Options:
    workspace: str  # a temporary directory that a benchmark's processes share
    model: str = _define_option(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "a hub id, a directory, random:qwen2.5-1.5b, random:tiny"
    )
    dtype: str = _define_option("auto", "float32, bfloat16 or float16")
    repeats: int = _define_option(3, "calls after the first")
    tokens: int = _define_option(
        128, "tokens of the longest response, or of an entire trace; several make a table each"
    )
    prompts: int = _define_option(2, "prompts in a step or a batch")
    samples: int = _define_option(8, "samples for each prompt")
    prompt_tokens: int = _define_option(0, "lengthen each prompt to about this many tokens")
    spread: float = _define_option(1.0, "the longest response over the shortest")
    temperature: float = _define_option(1.0, "applies to sampling and sampling-eval")
    top_p: float = _define_option(1.0, "applies to sampling and sampling-eval")
    adapter: bool = _define_option(False, "sample through LoRA 16, as training does")
    full: bool = _define_option(False, "tune every weight, in place of LoRA 16")
    micro_batch: int = _define_option(0, "rows in each backward pass, if not all")
    steps: int = _define_option(20, "steps of a run, or of each trace in the viewer")
    rows: int = _define_option(1000, "traces in the viewer")
    traces: str = _define_option(
        "", "attention, score and memory: a file of responses to use in place of generated text"
    )
    run: str = _define_option("", "monitor, reward and stages: a finished RLFR run, in place of random probes")
    data: str = _define_option("", "grading: the directory that holds grading/ and benchmarks/")

    @property
    def directory(self) -> Path:
        return Path(self.workspace)
