"""Changes to the batch that TRL passes to its loss: excluded rows and per-token advantages."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlmech.compat.trl_trainer import get_pending_metrics

if TYPE_CHECKING:
    from rlmech.training.trainer import MechGRPOTrainer

Batch = dict[str, Any]


def mask_loss_inputs(trainer: MechGRPOTrainer, batch: Batch) -> Tensor:
    """Mask the excluded rows of `batch` in place, and return the mask of trained tokens, shape (rows, tokens)."""
    scored_batch = trainer.scored_batch
    mask = batch["completion_mask"]
    mask[trainer.get_excluded_mask()[scored_batch.local_slice]] = 0  # or the KL term would still train these rows
    if trainer.args.mask_truncated_completions:
        mask[torch.tensor([rollout.truncated for rollout in scored_batch.rollouts])] = 0
    for key in batch.keys() & {"ref_per_token_logps", "old_per_token_logps"}:
        batch[key] = batch[key] * mask  # TRL's metrics ignore the mask of a micro-batch that has no trained row
    loss_mask = mask * batch.get("tool_mask", 1)
    batch["num_items_in_batch"] = trainer.accelerator.gather(loss_mask.sum()).sum()
    return loss_mask


def add_token_advantages(trainer: MechGRPOTrainer, batch: Batch, loss_mask: Tensor) -> None:
    """Expand `batch["advantages"]` to shape (rows, tokens) if a reward scores tokens or steps, and log diagnostics."""
    scored_batch = trainer.scored_batch
    advantages = scored_batch.compute_advantages(batch["advantages"].cpu(), loss_mask)
    if scored_batch.dense_rewards:
        batch["advantages"] = pad_like(advantages, loss_mask)
    for name, value in scored_batch.metrics.items():
        get_pending_metrics(trainer)[name].append(value)


def trim_token_advantages(batch: Batch) -> Batch:
    """Trim per-token advantages to a micro-batch's completion length, as TRL trims its other per-token tensors."""
    if batch["advantages"].dim() == 2:
        batch["advantages"] = batch["advantages"][:, : batch["completion_ids"].size(1)]
    return batch


def pad_like(rows: list[Tensor], template: Tensor) -> Tensor:
    """Right-pad `rows` with zeros into a float32 tensor with the shape and device of `template`."""
    padded = torch.zeros(template.shape)
    for padded_row, row in zip(padded, rows, strict=True):
        padded_row[: len(row)] = row
    return padded.to(template.device)
