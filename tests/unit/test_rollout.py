from random import Random

import pytest

from rlmech.rewards import Accuracy, Format
from rlmech.rollout import Rollout
from tests.helpers.tiny_models import EOS, VOCAB_SIZE, build_tokenizer

TOKENIZER = build_tokenizer()


def build_rollout(text, rule="paragraph", prompt="Q", truncated=False):
    prompt, ids = (TOKENIZER.encode(part, add_special_tokens=False) for part in (prompt, text))
    return Rollout(prompt, ids + [EOS] * (not truncated), TOKENIZER, [EOS], {"answer": "7"}, rule, truncated)


@pytest.mark.parametrize(
    ("rule", "steps"),
    [
        ("paragraph", ["One.\n\n", "Two. Three.\nFour. \n \n\n", "Five.\n\n"]),
        ("paragraph", ["It is 3. ", "Wait, no.\n", "However, but 4. Butter. ", "Hmmm."]),
        ("paragraph", ["<think>\n\nSo.\n\n</think>\n\n", "Seven"]),
        ("paragraph", ["Then $$a\n\nb$$ and \\[c.\n\nBut d\\].\n\n", "\\begin{align}x\n\ny\\end{align}"]),
        ("paragraph", ["é→😀\n\n", "😀 is four tokens"]),
        ("sentence", ["It costs 2.50, i.e. little. ", "So 3!\n", "1. Add them.\n", "2. Done? ", "7 is left."]),
    ],
)
def test_steps_split_text_by_rule(rule, steps):
    assert [step.text for step in build_rollout("".join(steps), rule).steps] == steps


def test_steps_keep_multi_token_character_in_one_step():
    rollout = build_rollout("x.\n\n😀")
    assert [(step.start, step.end) for step in rollout.steps] == [(0, 2), (2, 7)]


@pytest.mark.parametrize("rule", ["paragraph", "sentence"])
def test_steps_cover_each_token_once(rule):
    rng = Random(0)
    common_ids = TOKENIZER.encode(".\n\n Wait $$ </think>", add_special_tokens=False)
    for _ in range(200):
        ids = [rng.choice([rng.randrange(VOCAB_SIZE), *common_ids]) for _ in range(rng.randint(1, 60))]
        steps = Rollout([5], ids, TOKENIZER, [EOS], step_rule=rule).steps
        assert all(step.start < step.end for step in steps)
        assert [i for step in steps for i in range(step.start, step.end)] == list(range(len(ids)))


@pytest.mark.parametrize(
    ("body", "expected_accuracy", "expected_format"),
    [("\nMaybe 3.\n\nBut 7.</think>\n\nIt is \\boxed{7}.", 1, 1), ("\nIt is \\boxed{7}.\n\nYes.", 0, 0)],
)
def test_rollout_treats_prefilled_and_generated_think_tags_equally(body, expected_accuracy, expected_format):
    prefilled, generated = build_rollout(body, prompt="Q<think>"), build_rollout("<think>" + body)
    assert [step.text for step in prefilled.steps] == [step.text.removeprefix("<think>") for step in generated.steps]
    for rollout in (prefilled, generated):
        assert (Accuracy().score(rollout, {}), Format().score(rollout, {})) == (expected_accuracy, expected_format)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>a</think>", {}, 0),
        ("<think>a</think>b<think>c</think>d", {}, 0),
        ("<think>a</think>b", {"boxed": True}, 0),
        ("\\boxed{1}", {}, 0),
        ("\\boxed{1}", {"think": False, "boxed": True}, 1),
    ],
)
def test_format_reward_checks_structure_and_truncation(text, options, expected):
    assert Format(**options).score(build_rollout(text), {}) == expected
    assert Format(**options).score(build_rollout(text, truncated=True), {}) == 0


@pytest.mark.parametrize(
    ("turns", "expected_text", "truncated"),
    [
        (["Run it.</s>", "\\boxed{7}", "Done.</s>"], "Run it.\n\nDone.", False),
        (["Run it.</s>", "\\boxed{7}"], "Run it.", False),
        (["Run it.</s>", "\\boxed{7}<end>assistant: <think>", "So"], "Run it.\n\n<think>So", True),
        (["", "\\boxed{7}</s>"], "", False),
    ],
)
def test_policy_text_excludes_the_environment_tokens(turns, expected_text, truncated):
    turn_ids = [TOKENIZER.encode(turn, add_special_tokens=False) for turn in turns]
    mask = [1 - index % 2 for index, ids in enumerate(turn_ids) for _ in ids]

    result = Rollout.from_ids([5], [token for ids in turn_ids for token in ids], TOKENIZER, [EOS], policy_mask=mask)

    assert (result.policy_text, result.truncated) == (expected_text, truncated)
    assert "\\boxed{7}" in result.text
