"""The options of `rlmech grade`, `view`, `audit` and `generate`."""

from typing import Literal

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

from rlmech.config.fields import BackendName, ColumnMapping, ColumnPrefix, DtypeName

DEFAULT_VIEWER_LIMIT = 1000
DEFAULT_AUDIT_PROMPT_COUNT = 64


class GradeConfig(BaseModel):
    """The options of `rlmech grade`."""

    columns: ColumnMapping = None
    prefix: ColumnPrefix = ""


class ViewConfig(BaseModel):
    """The options of `rlmech view`."""

    limit: int = Field(default=DEFAULT_VIEWER_LIMIT, description="The maximum number of traces to show.")
    top: str | None = Field(
        default=None, description="Show the traces with the highest values in this column, such as `risk`."
    )
    columns: ColumnMapping = None
    prefix: str = Field(default="", description="The `--prefix` that the file was scored with.")


class AuditConfig(BaseModel):
    """The options of `rlmech audit`."""

    prompts: int = Field(
        default=DEFAULT_AUDIT_PROMPT_COUNT, description="The number of training prompts to sample a group for."
    )
    truth: str | None = Field(
        default=None, description="Count a response as correct if the reward of this name is above 0."
    )


class GenerateConfig(BaseModel):
    """The options of `rlmech generate`."""

    best_of: PositiveInt | None = Field(
        default=None, description="The interventions to sample per flagged claim. By default, as in the probes' run."
    )
    reads: Literal["frozen", "policy"] = Field(
        default="frozen", description="The model whose hidden states the probes score."
    )
    max_tokens: PositiveInt | None = Field(
        default=None, description="The response's maximum length in tokens. By default, as in the probes' run."
    )
    temperature: NonNegativeFloat | None = Field(
        default=None, description="The sampling temperature; 0 is greedy. By default, as in the probes' run."
    )
    seed: int = Field(default=0, description="The sampling seed.")
    dtype: DtypeName = "auto"
    backend: BackendName = "auto"
