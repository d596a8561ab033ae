"""The schema and the loader of a study's YAML file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from yaml import YAMLError

from rlmech.config.validation import convert_validation_error, validate_keys
from rlmech.errors import UserError, suggest_closest_name

Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # used as a directory name
Choice = dict[str, dict[str, Any]]  # by reward, then by option


class StrictConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class ProblemSetConfig(StrictConfig):
    source: str | None = None
    config: str | None = None
    split: str | None = None
    columns: dict[str, str] | None = None
    where: dict[str, list[Any]] = {}  # keep the rows with one of these values in each column
    distinct: str | None = None  # keep one row for each value of this column
    skip: NonNegativeInt = 0
    limit: PositiveInt | None = None


class TestSetConfig(ProblemSetConfig):
    benchmark: str | None = None  # a benchmark name of `rlmech eval`

    @model_validator(mode="after")
    def _validate_benchmark_options(self) -> Self:
        if self.benchmark and self.model_fields_set - {"benchmark", "source", "limit"}:
            raise ValueError("a `benchmark` takes only `source` and `limit`")
        return self


class ArmConfig(StrictConfig):
    recipe: str | None = None  # overrides the study's
    like: str | None = None  # inherit that arm's config and selected candidates
    train: dict[str, Any] = {}
    candidates: dict[str, dict[str, Annotated[list[Any], Field(min_length=1)]]] = {}
    audit: NonNegativeInt = 0  # the number of prompts for `rlmech audit`

    def get_default_choice(self) -> Choice:
        """Return the first candidate of every option."""
        return {name: {key: values[0] for key, values in options.items()} for name, options in self.candidates.items()}


class ProbeSamplingConfig(StrictConfig):
    problems: PositiveInt = 96
    samples: PositiveInt = 2


class StudyConfig(StrictConfig):
    recipe: str
    train: dict[str, Any] = {}  # overrides of the recipe, for every arm
    launcher: list[str] = []  # replaces the Python executable for training, such as [accelerate, launch]
    problems: ProblemSetConfig
    validation: ProblemSetConfig
    tests: dict[Name, TestSetConfig]
    eval: dict[str, str | int | float] = {}  # options of `rlmech eval`
    arms: dict[Name, ArmConfig] = Field(min_length=1)  # the first is the baseline
    seeds: NonNegativeInt = 5  # seeds start at 1, because seed 0 selects among the candidates
    probe: ProbeSamplingConfig = ProbeSamplingConfig()
    target: float = Field(0.5, ge=0, le=1)
    window: PositiveInt = 5

    @field_validator("arms", "tests", mode="before")
    @classmethod
    def _drop_null_entries(cls, entries: Any) -> Any:
        return (
            {name: entry for name, entry in entries.items() if entry is not None}
            if isinstance(entries, dict)
            else entries
        )

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if not (self.problems.source and self.validation.source):
            raise ValueError("`problems` and `validation` each need a `source`")
        if not any(test.source or test.benchmark for test in self.tests.values()):
            raise ValueError("one of `tests` needs a `source` or a `benchmark`")
        if "train" in self.tests:
            raise ValueError("a test cannot be named 'train', which is the name of the run directory")
        base_arm_names = [name for name, arm in self.arms.items() if not arm.like]
        for name, arm in self.arms.items():
            if arm.like and arm.like not in base_arm_names:
                raise ValueError(
                    f"the arm {name!r} has the invalid value `like: {arm.like}`. "
                    f"{suggest_closest_name(arm.like, base_arm_names)}"
                )
            if arm.like and arm.candidates:
                raise ValueError(f"the arm {name!r} sets `like: {arm.like}`, so it cannot set `candidates`")
        return self


def load_study(path: Path, overrides: Sequence[str] = ()) -> StudyConfig:
    """Load the study config at `path`, with `overrides` of the form KEY=VALUE."""
    if invalid_overrides := [override for override in overrides if "=" not in override]:
        raise UserError(f"Cannot parse the override {invalid_overrides[0]!r}. Write it as KEY=VALUE, such as seeds=3.")
    try:
        merged = OmegaConf.merge(OmegaConf.load(path), OmegaConf.from_dotlist(list(overrides)))
    except (OmegaConfBaseException, YAMLError, TypeError) as error:
        raise UserError(f"Cannot read the study {path}: {' '.join(str(error).split())}") from None
    values: Any = OmegaConf.to_container(merged)  # interpolations are left for `rlmech train`
    validate_keys(values, StudyConfig.model_fields)
    try:
        return StudyConfig.model_validate(values)
    except ValidationError as error:
        raise convert_validation_error(error, "" if error.errors()[0]["loc"] else "study") from None


def format_overrides(layer: Mapping[str, Any]) -> list[str]:
    """Format `layer`, part of a training config whose `rewards` is a mapping by name, as KEY=VALUE overrides."""
    rewards = layer.get("rewards", {})
    if not isinstance(rewards, Mapping):
        raise UserError("In a study, `rewards` is a mapping by name, such as {reasoning_score: {weight: 0.1}}.")
    pairs = [(key, value) for key, value in layer.items() if key != "rewards"]
    pairs += [(f"rewards.{name}", entry) for name, entry in rewards.items()]
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs]
