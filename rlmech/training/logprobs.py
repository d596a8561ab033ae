"""Log-probabilities of TRL's padded batches, computed on packed sequences."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rlmech.compat.trl_forward import call_as_forward
from rlmech.compat.trl_trainer import has_entropy_bonus
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.models.zero3_inference import gather_for_inference

if TYPE_CHECKING:
    from rlmech.training.trainer import MechGRPOTrainer


def needs_trl_logprobs(trainer: MechGRPOTrainer, images: Any, sampling_mask: Any) -> bool:
    """Return whether TRL computes a batch's log-probabilities, for the policy and the reference alike.

    It does on the `transformers` backend, and for what only TRL supports: the router's auxiliary loss, an entropy
    gradient, `images` or a `sampling_mask`.
    """
    has_trl_loss_term = trainer.aux_loss_enabled or has_entropy_bonus(trainer)
    return trainer.backend == "transformers" or has_trl_loss_term or images is not None or sampling_mask is not None


def compute_batch_logprobs(
    trainer: MechGRPOTrainer,
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    completion_length: int,
    batch_size: int | None,
) -> tuple[Tensor, Tensor]:
    """Compute the log-probability and the entropy of each completion token.

    Args:
        trainer: The source of the accelerator and the temperature.
        model: The policy or the reference, with or without its DDP or DeepSpeed wrapper.
        input_ids: Left-padded prompts followed by right-padded completions, shape (rows, tokens).
        attention_mask: 0 for padding, in the shape of `input_ids`.
        completion_length: The number of columns that hold completions.
        batch_size: The number of rows per forward pass, or None for all.

    Returns:
        Two tensors of shape (rows, completion_length), with 0 for padding.
    """
    unwrapped_model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
    batch_size = batch_size or len(input_ids)
    mask = attention_mask.bool()
    sequences = [ids[row_mask].tolist() for ids, row_mask in zip(input_ids.cpu(), mask.cpu(), strict=True)]
    prompt_lengths = mask[:, :-completion_length].sum(1).tolist()

    def compute_chunk(start: int) -> tuple[Tensor, Tensor]:
        rows = slice(start, start + batch_size)
        runner = ModelRunner(unwrapped_model)
        return compute_response_logprobs(runner, sequences[rows], prompt_lengths[rows], trainer.temperature)

    starts = range(0, len(sequences), batch_size)
    with trainer.accelerator.autocast():
        if torch.is_grad_enabled():
            chunks = [call_as_forward(model, unwrapped_model, compute_chunk, start) for start in starts]
        else:
            with gather_for_inference(unwrapped_model):
                chunks = [compute_chunk(start) for start in starts]
    logprobs, entropies = (torch.cat(values) for values in zip(*chunks, strict=True))
    completion_mask = mask[:, -completion_length:]
    zeros = logprobs.new_zeros(completion_mask.shape)
    return zeros.masked_scatter(completion_mask, logprobs), zeros.masked_scatter(completion_mask, entropies)
