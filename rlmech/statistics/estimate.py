"""The result type of every estimator in this package."""

from typing import Any, NamedTuple


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval. Each is None where the data leave it undefined."""

    value: float | None
    interval: tuple[float, float] | None

    def to_dict(self, key: str = "value", interval_key: str = "interval") -> dict[str, Any]:
        """Return the JSON form, with `value` under `key` and `interval` as a list under `interval_key`.

        >>> Estimate(0.75, (0.5, 1.0)).to_dict("auc")
        {'auc': 0.75, 'interval': [0.5, 1.0]}
        """
        return {key: self.value, interval_key: None if self.interval is None else list(self.interval)}
