"""The schema of a run's config, and the functions that load and export it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from rlmech.config.composition import compose_config
from rlmech.config.evaluation import EvalSettings, FewShotExample
from rlmech.config.fields import BackendName, ColumnMapping, DatasetConfigName, DatasetSplit, RowLimit
from rlmech.config.interpolation import Reference, escape_values, iterate_values, join_key
from rlmech.config.validation import Dtype, validate_config
from rlmech.errors import UserError
from rlmech.text.steps import StepRule
from rlmech.utils.secrets import find_secrets, redact_secrets, register_mask


class DataSourceConfig(BaseModel):
    """An entry of `data.sources`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    source: str = Field(description="A file, directory or Hub id, or `builtin:word-problems`.")
    config: DatasetConfigName = None
    split: DatasetSplit = None
    limit: RowLimit = None
    columns: ColumnMapping = None
    weight: float = Field(default=1.0, gt=0, description="The source's relative frequency among the training prompts.")
    holdout: int | None = Field(default=None, ge=0, description="Its held-out problems. By default, `data.holdout`.")


class DataConfig(BaseModel):
    """The `data` section."""

    source: str | None = Field(
        default=None,
        description="A file, directory or Hub id, or `builtin:word-problems`; for RLFR, also `builtin:facts`. It is "
        "required unless `sources` is set.",
    )
    sources: dict[str, DataSourceConfig] | None = Field(
        default=None,
        description="Several sources by name. Each has its own `source`, `config`, `split`, `limit`, `columns` and "
        "`holdout`, and a `weight`, which is 1 by default.",
    )
    config: DatasetConfigName = None
    split: DatasetSplit = None
    limit: RowLimit = None
    columns: ColumnMapping = None
    system_prompt: str | None = Field(default=None, description="The system message before each prompt.")
    instruction: str | None = Field(default=None, description="The text after each prompt.")
    examples: list[FewShotExample] = Field(
        default_factory=list, description="Few-shot examples, each with a `prompt` and a `response`."
    )
    holdout: int = Field(
        default=0,
        ge=0,
        description="The number of problems that are held out, and evaluated before and after training on one sample "
        "each.",
    )

    @field_validator("sources", mode="before")
    @classmethod
    def _remove_null_sources(cls, sources: Any) -> Any:
        if isinstance(sources, list):
            raise ValueError(
                "expected a mapping from names to sources, as in `sources: {mine: {source: problems.csv}}`"
            )
        if isinstance(sources, Mapping):
            return {name: entry for name, entry in sources.items() if entry is not None} or None
        return sources

    @model_validator(mode="after")
    def _validate_source_keys(self) -> Self:
        if self.source is None and not self.sources:
            raise ValueError("the key 'data.source' is missing")
        for key in ("source", "config", "split", "limit", "columns"):
            if self.sources and getattr(self, key) is not None:
                raise ValueError(f"each of `data.sources` has its own `{key}`. Remove `data.{key}`, or set it to null")
        return self

    def list_sources(self) -> dict[str | None, DataSourceConfig]:
        """Return the sources in the order of their names, with `holdout` set. A single `source` has the name None."""
        if not self.sources:
            return {None: DataSourceConfig(**self.model_dump(include=set(DataSourceConfig.model_fields)))}
        return {
            name: entry.model_copy(update={"holdout": self.holdout}) if entry.holdout is None else entry
            for name, entry in sorted(self.sources.items())
        }


class Config(BaseModel):
    """The config of `rlmech train`."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    model: str = Field(description="A Hub id, or a model, adapter or run directory.")
    dtype: Dtype = Field(
        default="auto",
        description="The weights' dtype. `auto` is bfloat16 with LoRA on hardware that is fast at it, and otherwise "
        "float32, since bfloat16 rounds small updates to zero.",
    )
    backend: BackendName = "auto"
    lora: dict[str, Any] | None = Field(
        default=None,
        description="The arguments of peft's `LoraConfig`, which targets all linear layers by default. `null` trains "
        "every weight. If `model` is an adapter, it is trained with its own settings, or with `null` is merged first.",
    )
    quantization: Literal["4bit", "8bit"] | None = Field(
        default=None,
        description="Quantize the frozen weights with bitsandbytes. It requires `lora`; `4bit` is QLoRA's NF4.",
    )
    data: DataConfig = Field(description="The training prompts.")
    tools: list[str] | None = Field(
        default=None, description="The functions that the model may call, as `module:name`."
    )
    environment: str | dict[str, str] | None = Field(
        default=None,
        description="TRL's `environment_factory`, as `module:name`. With a mapping, the data's `environment` column "
        "selects one by its key.",
    )
    rollout_func: str | None = Field(
        default=None, description="TRL's `rollout_func`, as `module:name`. It replaces the trainer's generation."
    )
    steps: StepRule = Field(
        default="paragraph", description="How responses are split into steps. `sentence` suits short responses."
    )
    rewards: list[dict[str, Any]] = Field(
        description="The rewards. Each has a `type`, which is a built-in name or `module:name`, and that type's "
        "options. The list may be empty if `environment` has a `get_reward` method.",
    )
    trainer: dict[str, Any] = Field(default_factory=dict, description="The arguments of `trl.GRPOConfig`.")
    eval: EvalSettings | None = Field(default=None, description="The benchmarks to evaluate the final model on.")

    _references: dict[str, tuple[Reference, Any]] = PrivateAttr(default_factory=dict)  # with the value when loaded
    _parent_output_directory: str | None = PrivateAttr(None)

    @field_validator("rewards")
    @classmethod
    def _validate_reward_count(cls, rewards: list[dict[str, Any]], info: ValidationInfo) -> list[dict[str, Any]]:
        if not rewards and not info.data.get("environment"):
            raise ValueError("expected at least 1 entry, such as `- type: accuracy`")
        return rewards

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def get_references(self) -> dict[str, Reference]:
        """Return the references of the values that came from the environment and were not changed since, by key."""
        values = index_by_key(self.model_dump(mode="json"))
        return {key: reference for key, (reference, value) in self._references.items() if values.get(key) == value}

    def inherit_references(self, source: Config) -> Self:
        """Copy the references of `source`, which this config was built from, for the keys that have the same value."""
        self._references = dict(source._references)
        return self

    def export_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, a dump of this config, as it may be saved: escaped, with references and without secrets."""
        expressions = {key: reference.expression for key, reference in self.get_references().items()}
        return replace_by_key(escape_values(redact_secrets(values)), expressions)

    def register_masks(self) -> None:
        """Register this config's secrets, and reward options from environment variables, with `register_mask`."""
        values = self.model_dump(mode="json")
        for secret in find_secrets(values):
            register_mask(secret)
        for key, (reference, value) in self._references.items():
            if isinstance(value, str) and (reference.is_credential or key.startswith("rewards.")):
                register_mask(value, reference.expression)

    def reject_inherited_run(self, is_same_run: Callable[[Path], bool]) -> None:
        """Reject a restart of a format-1 run, which inherited its `trainer.output_dir` through `extends`."""
        directory = self.trainer["output_dir"]
        parent_directory = self._parent_output_directory
        if parent_directory in (None, directory) or Path(directory).exists():
            return
        if is_same_run(Path(str(parent_directory))):
            raise UserError(
                f"{parent_directory} holds a run with these settings, and `extends` no longer inherits "
                f"`trainer.output_dir`. Set it to {parent_directory} to resume that run, or to {directory} to start "
                "a new one."
            )


def index_rewards_by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a dumped config whose `rewards` is a mapping, as dotted keys such as `rewards.accuracy.weight` expect."""
    return {**values, "rewards": {entry.get("name"): entry for entry in values.get("rewards", [])}}


def index_by_key(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return every section and value of a dumped config by its dotted key."""
    return {join_key(path): value for path, value in iterate_values(index_rewards_by_name(values))}


def replace_by_key(values: Mapping[str, Any], replacements: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a dumped config with `replacements` at their dotted keys, where those exist."""

    def replace_value(value: Any, path: tuple[Any, ...]) -> Any:
        if join_key(path) in replacements:
            return replacements[join_key(path)]
        if isinstance(value, Mapping):
            return {name: replace_value(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [replace_value(item, (*path, index)) for index, item in enumerate(value)]
        return value

    result = replace_value(index_rewards_by_name(values), ())
    return result | {"rewards": list(result["rewards"].values())}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Load and validate a training config.

    Args:
        source: A YAML file, or the name of a packaged recipe.
        overrides: `KEY=VALUE` strings, such as `trainer.max_steps=10`.
    """
    return load_config_as(Config, source, overrides)


def load_config_as[Schema: Config](schema: type[Schema], source: str | Path, overrides: Sequence[str] = ()) -> Schema:
    """Load a config as `schema`, which is `Config` or a subclass. The other arguments are those of `load_config`."""
    composed = compose_config(source, overrides)
    if "rlfr" in composed.values and "rlfr" not in schema.model_fields:
        raise UserError(f"{source} is an RLFR config. Run it with: rlmech rlfr run {source}")
    config = validate_config(schema, composed.values)
    values = index_by_key(config.model_dump(mode="json"))
    config._references = {key: (reference, values.get(key)) for key, reference in composed.references.items()}
    config._parent_output_directory = composed.parent_output_directory
    config.register_masks()
    return config


def read_config(
    source: str | Path, overrides: Sequence[str] = (), *, keys: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return a config's values without validating them. With `keys`, only those dotted keys must be resolvable."""
    return compose_config(source, overrides, keys).values
