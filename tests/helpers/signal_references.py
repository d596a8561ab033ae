"""Random rollouts, float64 references for signals, and a tracker of tensor sizes."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout
from tests.helpers.tiny_models import VOCAB_SIZE, build_tokenizer

TOKENIZER = build_tokenizer()
LAYER_SUFFIXES = ("DecoderLayer", "GPT2Block", "GPTNeoXLayer")


def build_random_rollout(prompt_length, response_length, seed=0):
    ids = torch.randint(4, VOCAB_SIZE, (response_length,), generator=torch.Generator().manual_seed(seed))
    return Rollout(list(range(10, 10 + prompt_length)), ids.tolist(), TOKENIZER)


@torch.no_grad()
def compute_reference_log_probs(model, rollout, layer=None):
    """Run the model's own forward in float64. With `layer`, that layer's output replaces the last decoder layer's."""
    model = copy.deepcopy(model).double()
    model.set_experts_implementation("eager")  # the grouped kernel has no float64
    ids = torch.tensor([rollout.prompt_ids + rollout.ids])
    if layer is not None:
        hidden_states = model(ids, output_hidden_states=True).hidden_states[layer]
        layers = [module for module in model.modules() if type(module).__name__.endswith(LAYER_SUFFIXES)]
        layers[-1].register_forward_hook(lambda *_: hidden_states)
    return model(ids).logits[0, len(rollout.prompt_ids) - 1 : -1].log_softmax(-1)


def compute_reference_divergence(model, rollout, signal):
    """Compute the `LensDivergence` `signal` from its definition."""

    def compute_kl(p, q):
        return (p * (p / q).log()).sum(-1)

    output_probs = compute_reference_log_probs(model, rollout).exp()
    divergences = []
    for layer in signal.layers:
        lens_probs = compute_reference_log_probs(model, rollout, layer).exp()
        mixture = (lens_probs + output_probs) / 2
        if signal.divergence == "jsd":
            divergences.append((compute_kl(lens_probs, mixture) + compute_kl(output_probs, mixture)) / 2)
        else:
            reverse_kl = (compute_kl(mixture, lens_probs) + compute_kl(mixture, output_probs)) / 2
            divergences.append(reverse_kl * 1e5 / mixture.size(-1))
    return torch.stack(divergences).mean(0)


def compute_own_log_probs(model, rollout):
    """Return the log-probability of each response token, from the model's forward pass on that sequence alone."""
    logits = model(input_ids=torch.tensor([rollout.prompt_ids + rollout.ids]), use_cache=False).logits
    return logits[0, len(rollout.prompt_ids) - 1 : -1].float().log_softmax(-1)[range(len(rollout.ids)), rollout.ids]


@torch.no_grad()
def compute_eager_head_entropy(model, rollout, relative=False):
    """Compute `HeadEntropy` from the attention weights that the model returns."""
    weights = torch.cat(model(torch.tensor([rollout.prompt_ids + rollout.ids]), output_attentions=True).attentions)
    entropy = torch.special.entr(weights).sum(-1)
    if relative:
        entropy /= (weights > 0).sum(-1).clamp(min=2).log()
    return entropy.permute(2, 0, 1)[len(rollout.prompt_ids) :]


def assert_gradients_match_own_forward(model, rollouts):
    """Compare `compute_response_logprobs` and its gradients with those of `compute_own_log_probs`."""
    sequences = [rollout.prompt_ids + rollout.ids for rollout in rollouts]
    starts = [len(rollout.prompt_ids) for rollout in rollouts]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.cat([compute_own_log_probs(model, rollout) for rollout in rollouts])

    actual, _ = compute_response_logprobs(ModelRunner(model), sequences, starts, 1.0)

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    actual_gradients, expected_gradients = (
        torch.cat([part.flatten() for part in torch.autograd.grad(value.sum(), parameters, materialize_grads=True)])
        for value in (actual, expected)
    )
    assert (actual_gradients - expected_gradients).norm() < 1e-4 * expected_gradients.norm()


class TensorSizeTracker(TorchDispatchMode):
    """Records the number of elements of the largest tensor that an operator returns."""

    max_numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result
