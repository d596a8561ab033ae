"""The options of `rlmech score`, `detect fit`, `detect run` and `prune`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat

from rlmech.config.fields import (
    BackendName,
    ChatTemplateKwargs,
    ColumnMapping,
    ColumnPrefix,
    DatasetConfigName,
    DatasetSplit,
    DtypeName,
    RowLimit,
)
from rlmech.text.steps import StepRule

DEFAULT_FALSE_POSITIVE_RATE = 0.042

Method = Literal["auto", "rhd", "halluprune", "probe"]
Divergence = Literal["reverse_kl", "jsd"]

_LensLayers = Annotated[
    list[int] | None, Field(description="The logit lens's layers. By default, seven in the model's later half.")
]
_LensDivergence = Annotated[Divergence, Field(description="The divergence between the lens and the final layer.")]
_OverthinkingThreshold = Annotated[
    PositiveFloat | None,
    Field(description="τ, the step score above which a step is overthinking. By default, the 95th percentile."),
]
_FalsePositiveRate = Annotated[
    float, Field(gt=0, lt=1, description="The fraction of negative examples that may be flagged.")
]
_DetectorModel = Annotated[
    str | None, Field(description="The current location of the detector's model. By default, its location when fitted.")
]


class DetectionConfig(BaseModel):
    """The options of every command that computes a model's signals on a file of responses."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    dtype: DtypeName = "auto"
    backend: BackendName = "auto"
    columns: ColumnMapping = None
    cache: Path | None = Field(
        default=None, description="The directory in which scores are cached. By default, it is beside the output."
    )


class ScoreSettings(DetectionConfig):
    """The options of `rlmech score`."""

    layers: _LensLayers = None
    divergence: _LensDivergence = "reverse_kl"
    overthinking: _OverthinkingThreshold = None
    steps: StepRule = Field(default="paragraph", description="How responses are split into steps.")
    probe: Path | None = Field(default=None, description="A probe's directory. Adds its score for each token.")
    chat_template_kwargs: ChatTemplateKwargs = None
    prefix: ColumnPrefix = ""


class FitSettings(DetectionConfig):
    """The options of `rlmech detect fit`."""

    method: Method = Field(default="auto", description="The detector's features. `auto` selects among them.")
    label: str | None = Field(
        default=None, description="A column of booleans or of spans. By default, `hallucinated`, `spans` or `answer`."
    )
    invert: bool = Field(default=False, description="Detect the rows whose label is false.")
    group: str | None = Field(
        default=None, description="Rows with the same value in this column stay in one fold. By default, the prompt."
    )
    kind: str | None = Field(
        default=None, description="A column with the prompt's category. Each category gets its own threshold."
    )
    fpr: _FalsePositiveRate = DEFAULT_FALSE_POSITIVE_RATE
    force: bool = Field(default=False, description="Save the detector even if it is no better than chance.")
    layers: _LensLayers = None
    divergence: _LensDivergence = "reverse_kl"
    overthinking: _OverthinkingThreshold = None
    steps: StepRule | None = Field(
        default=None,
        description="How responses are split into steps. By default, `sentence` for span labels, or else `paragraph`.",
    )
    chat_template_kwargs: ChatTemplateKwargs = None
    seed: NonNegativeInt = Field(default=0, description="The seed of the cross-validation folds.")
    config: DatasetConfigName = None
    split: DatasetSplit = None
    limit: RowLimit = None


class PredictConfig(DetectionConfig):
    """The options of `rlmech detect run`."""

    fpr: float | None = Field(
        default=None, description="The fraction of negative examples that may be flagged. By default, the fit's."
    )
    model: _DetectorModel = None
    prefix: ColumnPrefix = ""


class PruneSettings(DetectionConfig):
    """The options of `rlmech prune`."""

    fpr: _FalsePositiveRate = DEFAULT_FALSE_POSITIVE_RATE
    votes: int | None = Field(default=None, description="How many detectors must flag a row. By default, a majority.")
    format: Literal["rows", "sft"] = Field(
        default="rows", description="The format of kept.jsonl: the input's rows, or TRL's supervised format."
    )
    unscored: Literal["separate", "keep", "remove"] = Field(
        default="separate", description="What happens to the rows that cannot be scored."
    )
    verify: NonNegativeInt = Field(
        default=0, description="Sample N new responses to a flagged row's prompt, and keep the row if most agree."
    )
    verify_model: str | None = Field(
        default=None, description="The model that samples them. By default, the first detector's."
    )
    model: _DetectorModel = None
    prefix: ColumnPrefix = ""
