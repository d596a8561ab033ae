"""Metrics that reveal reward hacking: each reward's correlations, and its fraction of the total advantage."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rlmech.training.advantages import RolloutScores


def subtract_group_mean(values: Tensor, group_size: int) -> Tensor:
    """Subtract each group's mean from `values`, as GRPO does. NaN is ignored in the mean, and stays NaN."""
    groups = values.double().unflatten(0, (-1, group_size))
    return (groups - groups.nanmean(1, keepdim=True)).flatten(0, 1)


def compute_within_group_correlation(x: Tensor, y: Tensor, group_size: int) -> float:
    """Compute the Pearson correlation of `x` and `y` within groups. It is NaN if either is constant in every group.

    >>> round(compute_within_group_correlation(torch.tensor([0.0, 1, 5, 6]), torch.tensor([9.0, 7, 30, 28]), 2), 6)
    -1.0
    """
    is_missing = x.isnan() | y.isnan()
    x = subtract_group_mean(x.masked_fill(is_missing, torch.nan), group_size).nan_to_num()
    y = subtract_group_mean(y.masked_fill(is_missing, torch.nan), group_size).nan_to_num()
    return (x @ y / (x.norm() * y.norm())).item()


def compute_reward_diagnostics(
    *,
    names: Sequence[str],
    table: Tensor,
    weights: Tensor,
    outcome_index: int | None,
    rows: Sequence[RolloutScores],
    token_advantages: Mapping[str, Sequence[Tensor]],
    group_size: int,
) -> dict[str, float]:
    """Compute each reward's `advantage_share`, `length_correlation` and `outcome_correlation`.

    `advantage_share` is a fraction of the absolute advantage summed over trained tokens. Response rewards divide a
    group's GRPO advantage in proportion to their weighted deviations from the group mean.

    Args:
        names: The name of each reward.
        table: The rewards, shape (rows, rewards). A token or step reward's entry is its mean.
        weights: The weight of each response reward, and 0 for the others, shape (rewards,).
        outcome_index: The column of `table` for `outcome_correlation`, or None to omit that metric.
        rows: The scores of each row.
        token_advantages: The result of `compute_token_advantages` for each token or step reward, by name.
        group_size: The number of consecutive rows that share a prompt.
    """
    token_counts = torch.tensor([int(row.loss_mask.sum()) for row in rows])
    lengths = torch.tensor([float(len(row.loss_mask)) for row in rows])
    row_totals = token_counts * torch.tensor([abs(row.grpo_advantage) for row in rows])
    group_totals = row_totals.view(-1, group_size).sum(1)
    deviations = (subtract_group_mean(table, group_size).nan_to_num() * weights).abs() * token_counts[:, None]
    deviations = deviations.unflatten(0, (-1, group_size)).sum(1)  # (groups, rewards)
    reward_totals = (deviations / deviations.sum(1, keepdim=True) * group_totals[:, None]).nansum(0)
    for name, advantages in token_advantages.items():
        reward_totals[names.index(name)] = torch.cat(list(advantages)).abs().sum()
    metrics = {}
    for name, column, fraction in zip(names, table.T, reward_totals / reward_totals.sum(), strict=True):
        metrics[f"rewards/{name}/advantage_share"] = fraction.item()
        metrics[f"rewards/{name}/length_correlation"] = compute_within_group_correlation(column, lengths, group_size)
        if outcome_index is not None:
            correlation = compute_within_group_correlation(column, table[:, outcome_index], group_size)
            metrics[f"rewards/{name}/outcome_correlation"] = correlation
    return metrics
