"""The options of `rlmech export`."""

from pydantic import BaseModel, Field

from rlmech.config.validation import Dtype


class ExportConfig(BaseModel):
    """The options of `rlmech export`."""

    dtype: Dtype = Field(
        default="auto",
        description="The exported weights' dtype. `auto` loses nothing: it is float32 for an adapter, and the run's "
        "dtype for a fully fine-tuned model.",
    )
