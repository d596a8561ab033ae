import pytest

from rlmech.rlfr.monitor import iterate_sentences
from rlmech.rollout import Rollout
from tests.helpers.tiny_models import build_tokenizer


@pytest.mark.parametrize(
    ("text", "is_finished", "expected"),
    [
        ("One. Two. Th", False, [("One.", " T"), (" Two.", " T")]),
        ("One. T", False, []),
        ("One. T", True, [("One.", " T"), (" T", "")]),
        ("At St. Gall\nÉ!\n", True, [("At St. Gall", "\nÉ"), ("\nÉ!", "\n"), ("\n", "")]),
        ("$$a\nb$$ c", False, [("$$a", "\nb")]),  # it was not yet known to be math
    ],
)
def test_iterate_sentences_matches_token_by_token_boundaries(text, is_finished, expected):
    tokenizer = build_tokenizer()
    rollout = Rollout([], tokenizer.encode(text, add_special_tokens=False), tokenizer)
    pieces = [
        (rollout.token_texts[s.start : s.end], rollout.token_texts[s.end : s.lookahead_end])
        for s in iterate_sentences(rollout, is_finished)
    ]
    assert [("".join(sentence), "".join(lookahead)) for sentence, lookahead in pieces] == expected
