"""The schema and loader of an RLFR config, which is a training config with an `rlfr:` section."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from rlmech.config.rlfr import RlfrSectionConfig
from rlmech.config.run import Config, DataConfig, load_config_as
from rlmech.errors import UserError


class RlfrDataConfig(DataConfig):
    """The `data` section of an RLFR config, which has one source."""

    source: str = Field(description="A file, directory or Hub id, or `builtin:facts`.")


class RlfrConfig(Config):
    """The config of `rlmech rlfr`."""

    data: RlfrDataConfig = Field(description="The prompts, or a fact table.")
    rewards: list[dict[str, Any]] = Field(
        default_factory=list, description="Rewards in addition to the intervention reward."
    )
    rlfr: RlfrSectionConfig = Field(
        default=RlfrSectionConfig(), description="The settings of `rlmech rlfr`, with which `rewards` is optional."
    )

    @field_validator("rewards")
    @classmethod
    def _validate_reward_count(cls, rewards: list[dict[str, Any]], info: ValidationInfo) -> list[dict[str, Any]]:
        return rewards  # the intervention reward is added later


def load_rlfr_config(source: str | Path, overrides: Sequence[str] = ()) -> RlfrConfig:
    """Load the RLFR config in the YAML file or packaged recipe `source`, and apply `KEY=VALUE` `overrides`."""
    config = load_config_as(RlfrConfig, source, overrides)
    if config.data.holdout:
        raise UserError("Remove `data.holdout`. In RLFR, `rlfr.prompts.test` sets the size of the test split.")
    for key in ("tools", "environment", "rollout_func"):
        if getattr(config, key):
            raise UserError(f"Remove `{key}`. RLFR trains on interventions, which have one turn.")
    if config.rlfr.warmup and config.lora is None:
        raise UserError(
            "`rlfr.warmup` requires `lora`, because the base weights that the probes read must not change. Set `lora`."
        )
    return config
