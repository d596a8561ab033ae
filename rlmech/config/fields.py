"""Field types that several schemas share, each with its description."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

BackendName = Annotated[
    Literal["auto", "packed", "transformers"],
    Field(description="How the model runs. `auto` selects the faster `packed` if it passes the parity check."),
]
ColumnMapping = Annotated[
    Mapping[str, str] | None, Field(description="Maps a standard column name, such as `prompt`, to the data's own.")
]
ColumnPrefix = Annotated[str, Field(description="A prefix for the names of the added columns.")]
DatasetConfigName = Annotated[str | None, Field(description="The config of a Hub dataset.")]
DatasetSplit = Annotated[str | None, Field(description="The split of a Hub dataset.")]
DtypeName = Annotated[str, Field(description="The model's dtype: `auto`, `float32`, `bfloat16` or `float16`.")]
RowLimit = Annotated[int | None, Field(ge=1, description="Use only the first N rows.")]
ChatTemplateKwargs = Annotated[
    dict[str, Any] | None,
    Field(description="Chat template arguments, such as `{enable_thinking: false}`. By default, those from training."),
]
