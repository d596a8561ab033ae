"""The built-in benchmarks: each one's dataset and standard protocol."""

from dataclasses import dataclass

BOXED_ANSWER_INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."
BOXED_LETTER_INSTRUCTION = "Please reason step by step, and put the letter of your final answer within \\boxed{}."


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's Hub dataset and default sample count."""

    hub_id: str | None
    config: str | None
    split: str
    sample_count: int  # per problem, in the standard protocol
    is_gpqa: bool = False  # multiple choice, with questions that must not be published

    @property
    def instruction(self) -> str:
        """The default text that follows each problem."""
        return BOXED_LETTER_INSTRUCTION if self.is_gpqa else BOXED_ANSWER_INSTRUCTION


BENCHMARKS = {
    "math500": Benchmark("HuggingFaceH4/MATH-500", None, "test", sample_count=4),
    "aime2024": Benchmark("HuggingFaceH4/aime_2024", None, "train", sample_count=64),
    "aime2025": Benchmark("yentinglin/aime_2025", None, "train", sample_count=64),
    "gpqa_diamond": Benchmark("Idavidrein/gpqa", "gpqa_diamond", "train", sample_count=8, is_gpqa=True),
    "gpqa_main": Benchmark("Idavidrein/gpqa", "gpqa_main", "train", sample_count=8, is_gpqa=True),
    "gpqa_extended": Benchmark("Idavidrein/gpqa", "gpqa_extended", "train", sample_count=8, is_gpqa=True),
    "gsm8k": Benchmark("openai/gsm8k", "main", "test", sample_count=1),
    "custom": Benchmark(None, None, "test", sample_count=1),
}
