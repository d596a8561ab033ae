from random import Random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, StopStringCriteria

from rlmech.errors import UserError
from rlmech.generation.request import SamplingParams
from rlmech.rollout import Rollout
from rlmech.text.stop_strings import StopStrings, get_stop_strings
from tests.helpers.engine_runs import run_engine
from tests.helpers.tiny_models import EOS, PAD, build_model, build_tokenizer

TOKENIZER = build_tokenizer()


def encode_text(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def create_byte_fallback_tokenizer():
    """Return a SentencePiece-style tokenizer, whose decoder drops a leading space."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"abcdef.▁", "ab", "▁a"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("▁", "a")], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("strings", [["a"], [" a"], ["b ", "\n\n"], ["b."], ["问", "é\n"], ["\n"]])
@pytest.mark.parametrize(("tokenizer", "space"), [(TOKENIZER, " "), (create_byte_fallback_tokenizer(), "▁")])
def test_stop_strings_match_transformers(tokenizer, space, strings):
    rng = Random(0)
    stop_strings = StopStrings(tokenizer, strings)
    criteria = StopStringCriteria(tokenizer, strings)
    stop_count = 0
    for _ in range(30):
        text = "".join(rng.choices(["a", "b", space, ".", "\n", "\n\n", "问", "é"], k=16))
        prompt, ids = (tokenizer.encode(part, add_special_tokens=False) for part in ("fedcba" + space, text))
        ends = (end for end in range(1, len(ids) + 1) if criteria(torch.tensor([prompt + ids[:end]]), None).item())
        expected = ids[: next(ends, None)]
        stop_count += len(expected) < len(ids)
        assert stop_strings.trim_ids(prompt, ids) == expected
    assert stop_count


@pytest.mark.parametrize("layers", [(), (1,)])
def test_engine_matches_generate_with_stop_strings(layers):
    model = build_model()
    prompts = [encode_text("Question one"), encode_text("Another text")]
    options = {"max_new_tokens": 12, "do_sample": False, "tokenizer": TOKENIZER}
    inputs = torch.tensor([prompt[:11] for prompt in prompts])
    full_response = model.generate(inputs, **options)[0, 11:].tolist()
    string = next(text for token in full_response[2:] if (text := TOKENIZER.decode([token])).isascii())
    stop_strings = StopStrings(TOKENIZER, string)
    sampling_params = SamplingParams(12, [EOS], temperature=0, stop_strings=stop_strings)

    requests = run_engine(model, inputs.tolist(), sampling_params, layers=layers)

    expected_ids = model.generate(inputs, stop_strings=[string], **options)[:, 11:].tolist()
    for request, ids in zip(requests, expected_ids, strict=True):
        rollout = Rollout.from_ids(request.prompt, ids, TOKENIZER, [EOS], stop_strings)
        assert (request.tokens, request.truncated) == (rollout.ids, rollout.truncated)
    assert not requests[0].truncated and len(requests[0].tokens) < 12


@pytest.mark.parametrize(
    ("prompt", "response", "padding", "expected_text", "truncated"),
    [
        ("Q", "7.\n\nQuestion:", [PAD, PAD], "7.\n\n", False),
        ("Q", "7.\n\nQuestion:", [EOS], "7.\n\n", False),
        ("Q", "7 or 8.\n\n", [], "7 or ", False),
        ("Quest", "ion:", [], "", False),
        ("Question:", "7 Quest", [], "7 Quest", True),
        ("Q", "", [], "", True),
    ],
)
def test_rollout_excludes_the_stop_string(prompt, response, padding, expected_text, truncated):
    ids = encode_text(response)
    stop_strings = StopStrings(TOKENIZER, ["Question:", "8."])

    rollout = Rollout.from_ids(encode_text(prompt), ids + padding, TOKENIZER, [EOS], stop_strings)

    assert (rollout.ids, rollout.text, rollout.truncated) == (ids, expected_text, truncated)
    assert "".join(rollout.token_texts) == rollout.policy_text == expected_text


@pytest.mark.parametrize("value", [[""], 3, [None], {"a": 1}])
def test_get_stop_strings_rejects_invalid_values(value):
    with pytest.raises(UserError, match="non-empty strings"):
        get_stop_strings({"stop_strings": value})
