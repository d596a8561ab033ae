import pytest
import torch
from scipy.stats import chisquare

from rlmech.generation.request import SamplingParams
from rlmech.generation.sampler import _invert_cdf
from tests.helpers.engine_runs import generate_tokens
from tests.helpers.tiny_models import build_model

SAMPLE_COUNT = 6000


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_p": 0.8},
        {"top_k": 12, "top_p": 0.7},
        {"min_p": 0.2, "top_p": 0.6},
        {"min_p": 0.3, "repetition_penalty": 1.8, "temperature": 1.3},
    ],
)
def test_sampling_distribution_matches_generate(settings):
    model = build_model()
    prompt = list(range(10, 60))
    output = model.generate(
        torch.tensor([prompt]),
        **{"do_sample": True, "max_new_tokens": 1, "top_k": 0} | settings,
        output_scores=True,
        return_dict_in_generate=True,
    )
    probs = output.scores[0][0].double().softmax(-1)

    tokens = generate_tokens(model, [prompt] * SAMPLE_COUNT, SamplingParams(1, [], **settings), batch_size=1000)

    counts = torch.tensor(tokens).flatten().bincount(minlength=len(probs))
    assert counts[probs == 0].sum() == 0
    assert chisquare(counts[probs > 0], probs[probs > 0] * SAMPLE_COUNT).pvalue > 0.001


def test_invert_cdf_skips_zero_weights_when_cumsum_is_inexact(monkeypatch):
    """A GPU's parallel cumulative sum may increase at a weight of zero."""
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda *_: torch.tensor([[0.5, 0.5000001, 1, 1.0000001]] * 2))

    indices, inner_quantiles = _invert_cdf(torch.tensor([[0.5, 0, 0.5, 0]] * 2), torch.tensor([[0.50000006], [1]]))

    assert indices.tolist() == [2, 2]
    assert inner_quantiles.isfinite().all()
