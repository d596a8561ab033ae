"""The `rlfr:` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rlmech.config.fields import ColumnMapping, DatasetConfigName, DatasetSplit, RowLimit
from rlmech.config.judge import JudgeConfig

Action = Literal["maintain", "correct", "retract"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]

_GATE_QUESTION_TOKEN_COUNT = 64


class StrictConfig(BaseModel):
    """A section that rejects unknown keys, and does not quote its input in errors."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class SplitSizesConfig(StrictConfig):
    """The `rlfr.prompts` section."""

    test: PositiveInt = Field(default=200, description="The prompts on which the probes and the policy are tested.")
    calibration: PositiveInt = Field(default=200, description="The prompts for early stopping and calibration.")
    fit: PositiveInt = Field(default=800, description="The prompts on which the probes are fitted.")
    train: PositiveInt = Field(default=800, description="The prompts on which the policy is trained.")


class AnnotationsConfig(StrictConfig):
    """The `rlfr.annotations` section."""

    source: str = Field(description="A file, directory or Hub id with responses that have `spans` or `annotations`.")
    config: DatasetConfigName = None
    split: DatasetSplit = None
    limit: RowLimit = None
    columns: ColumnMapping = None


class ResponseConfig(StrictConfig):
    """The `rlfr.responses` section."""

    max_tokens: PositiveInt = Field(default=512, description="A response's maximum length in tokens.")
    temperature: NonNegativeFloat = Field(default=0.7, description="The sampling temperature of responses.")


class InterventionConfig(StrictConfig):
    """The `rlfr.interventions` section."""

    max_tokens: PositiveInt = Field(default=96, description="An intervention's maximum length in tokens.")
    temperature: NonNegativeFloat = Field(default=1.0, description="The sampling temperature of interventions.")
    examples: bool = Field(default=True, description="Whether the prompt shows an example of each action.")
    gates: Literal["rules", "model"] = Field(
        default="rules",
        description="How an intervention's form is checked. `rules` expects the claim's sentence to be restated; "
        "`model` queries the frozen model, and suits open-ended text.",
    )

    @property
    def reserved_token_count(self) -> int:
        """The number of tokens to reserve after the prompt, for the intervention and a model gate's question."""
        return self.max_tokens + _GATE_QUESTION_TOKEN_COUNT if self.gates == "model" else 0


class ProbeConfig(StrictConfig):
    """The `rlfr.probes` section."""

    depths: list[UnitInterval] = Field(
        default=[0.42, 0.63], min_length=1, description="The probes' input layers, as fractions of the layer count."
    )
    network: Literal["attention", "contrast"] = Field(
        default="attention", description="The network of the classification probe and of the two reward probes."
    )
    size: int = Field(default=128, ge=4, description="The probes' hidden size.")
    table_statements: bool = Field(
        default=False, description="Whether the probes are first fitted on statements generated from the fact table."
    )
    false_flag_rate: UnitInterval = Field(
        default=0.1,
        description="The fraction of true claims to flag. The log-probability control uses it even with `threshold`.",
    )
    threshold: UnitInterval | None = Field(
        default=None, description="A fixed probability threshold for flagging, which replaces `false_flag_rate`."
    )
    intervened_claims: PositiveInt = Field(
        default=600, description="The claims whose interventions are labeled to fit, calibrate and test reward probes."
    )

    @property
    def margin(self) -> int:
        """The number of tokens on either side of a span that the network also receives."""
        return int(self.network == "contrast")


class WarmupConfig(StrictConfig):
    """The `rlfr.warmup` section."""

    steps: PositiveInt = Field(default=40, description="The number of optimizer steps.")
    claims_per_step: PositiveInt = Field(default=4, description="The number of claims in each batch.")
    learning_rate: PositiveFloat = Field(default=1e-3, description="The learning rate.")


class RewardConfig(StrictConfig):
    """The `rlfr.reward` section."""

    retraction_target: UnitInterval | None = Field(
        default=None,
        description="The target fraction of retractions. By default, one minus the fraction of false claims that the "
        "label stage measured as correctable.",
    )
    initial_lambda: UnitInterval = Field(default=0.0, description="The initial value of λ, the penalty on retractions.")
    lambda_gain: NonNegativeFloat = Field(
        default=0.2, description="The change in λ per unit of difference between the retraction rate and its target."
    )
    maintain: float = Field(default=0.0, description="The reward for maintaining a claim.")
    declared: list[Action] = Field(
        default=[], description="The actions that are forced as the prefixes of each group's first interventions."
    )
    balanced: bool = Field(
        default=False,
        description="Whether each generation batch resets λ to where the declared corrections and retractions have "
        "the same mean reward.",
    )

    @model_validator(mode="after")
    def _validate_balanced_actions(self) -> Self:
        if self.balanced and not {"correct", "retract"} <= set(self.declared):
            raise ValueError("`balanced` needs both `correct` and `retract` in `declared`")
        return self


class MonitorConfig(StrictConfig):
    """The `rlfr.monitor` section."""

    best_of: PositiveInt = Field(default=1, description="The interventions to sample per flagged claim.")
    max_interventions: NonNegativeInt = Field(
        default=30, description="The maximum number of interventions in one response."
    )


class RlfrEvalConfig(StrictConfig):
    """The `rlfr.test` section."""

    controls: bool = Field(default=True, description="Whether the control systems are evaluated too.")
    flagged_claims: PositiveInt = Field(
        default=200, description="The number of flagged false claims on which interventions are compared."
    )
    best_of: list[PositiveInt] = Field(
        default=[1, 4, 16], min_length=1, description="The values of N for which best-of-N selection is evaluated."
    )
    word_problems: NonNegativeInt = Field(
        default=0, description="The number of word problems with which to check for a loss of general accuracy."
    )


class RlfrSectionConfig(StrictConfig):
    """The `rlfr` section."""

    prompts: SplitSizesConfig = Field(
        default=SplitSizesConfig(),
        description="The size of each split. No subject is in two splits, and all shrink if there is too little data.",
    )
    facts_per_prompt: PositiveInt = Field(default=6, description="The facts that a fact table's prompt asks for.")
    table_examples: NonNegativeInt = Field(
        default=2, description="The few-shot examples to generate from a fact table, unless `data.examples` has some."
    )
    judge: JudgeConfig | None = Field(default=None, description="An LLM judge that labels claims and interventions.")
    annotations: AnnotationsConfig | None = Field(
        default=None, description="Annotated responses on which the claim probes are fitted."
    )
    responses: ResponseConfig = Field(default=ResponseConfig(), description="The sampling of responses.")
    interventions: InterventionConfig = Field(
        default=InterventionConfig(), description="The sampling and gating of interventions."
    )
    probes: ProbeConfig = Field(default=ProbeConfig(), description="The probes' architecture, data and threshold.")
    warmup: WarmupConfig | None = Field(
        default=None, description="Supervised training on the form of interventions, before RL. It requires `lora`."
    )
    reward: RewardConfig = Field(default=RewardConfig(), description="The reward for interventions.")
    monitor: MonitorConfig = Field(default=MonitorConfig(), description="Monitored generation.")
    test: RlfrEvalConfig = Field(default=RlfrEvalConfig(), description="What the `eval` stage measures.")
