"""The options of `rlmech eval`, which are also the `eval:` section of a training config."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_serializer, field_validator, model_validator

from rlmech.config.benchmarks import BENCHMARKS
from rlmech.config.fields import BackendName, ColumnMapping, DatasetConfigName, DatasetSplit
from rlmech.config.server import API_KEY_VARIABLE, strip_url_credentials
from rlmech.config.validation import Dtype
from rlmech.errors import suggest_closest_name

PROTOCOL_MAX_TOKENS = 32_768


class FewShotExample(BaseModel):
    """A few-shot example, which the model receives as an earlier turn."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    prompt: str
    response: str


class EvalSettings(BaseModel):
    """The benchmarks to evaluate, and the sampling protocol. A field that is None takes the benchmark's default."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)

    benchmarks: list[str] = Field(
        min_length=1, description=f"One or more of: {', '.join(BENCHMARKS)}. `custom` requires `data`."
    )
    data: str | dict[str, str] | None = Field(
        default=None,
        description="A file, directory or Hub id with the problems. In YAML, a mapping gives each benchmark its own.",
    )
    config: DatasetConfigName = None
    split: DatasetSplit = None
    columns: ColumnMapping = None
    limit: int | None = Field(default=None, ge=1, description="Use only the first N problems.")

    samples: int | None = Field(
        default=None, ge=1, description="Samples per problem. By default, the benchmark's count, or 1 at temperature 0."
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description=f"A response's maximum length. By default, {PROTOCOL_MAX_TOKENS}, within the model's context.",
    )
    temperature: float = Field(default=0.6, ge=0, description="The sampling temperature; 0 is greedy.")
    top_p: float = Field(default=0.95, gt=0, le=1, description="The probability mass that nucleus sampling keeps.")
    seed: int = Field(default=0, description="Determines each sample, together with its problem and its index.")
    system_prompt: str | None = Field(default=None, description="The system message before each problem.")
    instruction: str | None = Field(
        default=None,
        description="The text after each problem; `''` for none. By default, it asks for a boxed final answer.",
    )
    examples: list[FewShotExample] = Field(
        default_factory=list, description="Few-shot examples, each with a `prompt` and a `response`."
    )
    chat_template_kwargs: dict[str, JsonValue] | None = Field(
        default=None,
        description="Chat template arguments, such as `{enable_thinking: false}`; `{}` for none. By default, those "
        "from training.",
    )
    stop_strings: list[str] | None = Field(
        default=None, description="Strings that end a response; `''` for none. By default, those from training."
    )

    checkpoints: Literal["last", "all"] = Field(
        default="last", description="`all` evaluates a run's base model and every checkpoint, and plots the curve."
    )
    dtype: Dtype = Field(default="auto", description="The model's dtype.")
    backend: BackendName = "auto"
    batch_size: int = Field(default=64, ge=1, description="The responses that each rank generates concurrently.")

    server: str | None = Field(
        default=None,
        repr=False,
        description=f"The URL of an OpenAI-compatible server. Its API key is read from `{API_KEY_VARIABLE}`.",
    )
    timeout: float = Field(default=3600, gt=0, description="The timeout of one server response, in seconds.")
    retries: int = Field(default=5, ge=0, description="The maximum number of retries of a failed request.")
    reuse_samples: bool = Field(
        default=False, description="Resume from a server's samples, although its weights cannot be verified."
    )

    @field_validator("benchmarks", "stop_strings", mode="before")
    @classmethod
    def _wrap_single_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("benchmarks")
    @classmethod
    def _validate_benchmark_names(cls, names: list[str]) -> list[str]:
        for name in names:
            if name.lower() not in BENCHMARKS:
                raise ValueError(f"Unknown benchmark {name!r}. {suggest_closest_name(name, BENCHMARKS)}")
        return list(dict.fromkeys(name.lower() for name in names))

    @field_validator("stop_strings")
    @classmethod
    def _remove_empty_strings(cls, strings: list[str] | None) -> list[str] | None:
        return None if strings is None else [string for string in strings if string]

    @field_validator("server")
    @classmethod
    def _validate_server_url(cls, url: str | None) -> str | None:
        if url is not None:
            strip_url_credentials(url)
        return url

    @field_serializer("server")
    def _serialize_server_url(self, url: str | None) -> str | None:
        return url and strip_url_credentials(url)

    @model_validator(mode="after")
    def _validate_field_combination(self) -> Self:
        if isinstance(self.data, str) and len(self.benchmarks) > 1 and "custom" not in self.benchmarks:
            raise ValueError(
                f"`data` is a single source, but `benchmarks` has {len(self.benchmarks)} entries. Evaluate each "
                "benchmark separately, with the same output directory."
            )
        if isinstance(self.data, dict):
            unknown_names = sorted(set(self.data) - set(self.benchmarks))
            if unknown_names:
                raise ValueError(f"`data` names {unknown_names[0]!r}, which is not among `benchmarks`.")
        if "custom" in self.benchmarks and not self.get_data_source("custom"):
            raise ValueError("The benchmark `custom` has no default data source. Set `data` (--data FILE).")
        if not self.data and (self.config or self.split or self.columns):
            raise ValueError("`config`, `split` and `columns` require `data`, which is not set.")
        if self.server and self.checkpoints == "all":
            raise ValueError("A server serves one model, so `server` cannot be combined with `checkpoints: all`.")
        return self

    def get_data_source(self, benchmark: str) -> str | None:
        """Return the user's data source for `benchmark`. Among several benchmarks, a single source is `custom`'s."""
        if isinstance(self.data, dict):
            return self.data.get(benchmark)
        return self.data if benchmark == "custom" or len(self.benchmarks) == 1 else None
