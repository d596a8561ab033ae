"""The result of processing one row: named arrays, or the reason why the row has none."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

type Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class UnscoredRow:
    """The stored form of a `RowError` that prevented a row from being scored."""

    reason: str


type RowResult = Arrays | UnscoredRow


def round_to_float32_precision(value: Any) -> Any:
    """Round a number, or each number in nested lists, to seven significant digits. None is unchanged.

    >>> round_to_float32_precision([[0.10000000149], None])
    [[0.1], None]
    """
    if isinstance(value, list):
        return [round_to_float32_precision(item) for item in value]
    return None if value is None else float(f"{value:.7g}")
