import pytest

from rlmech.errors import UserError
from rlmech.runs.resolution import ResolvedConfig
from scripts.study.config import load_study
from scripts.study.control import ShuffledScore
from scripts.study.phases import JobBuilder, select_best_choice
from tests.helpers.study_configs import STUDY_DIRECTORY


def test_select_best_choice_compares_each_option_with_first_trial():
    results = [(1, "a", 0.5), (2, "a", 0.6), (3, "a", 0.7), (1, "b", 0.5)]
    trials = [
        {"choice": {"r": {"weight": weight, "rule": rule}}, "accuracy": accuracy} for weight, rule, accuracy in results
    ]
    assert select_best_choice(trials[0]["choice"], trials) == {"r": {"weight": 3, "rule": "a"}}


def test_job_builder_resolves_r1_distill_study(tmp_path):
    local_source = "{source: 'builtin:word-problems', config: null}"
    study = load_study(
        STUDY_DIRECTORY / "r1-distill-1.5b.yaml",
        [f"{key}={local_source}" for key in ("problems", "validation", "tests.held-out")],
    )
    builder = JobBuilder(study, tmp_path)
    assert [name for name in study.arms if builder.uses_probe(name)] == ["probe"]
    assert isinstance(ResolvedConfig(builder.configs["shuffled"]).rewards[-1], ShuffledScore)
    assert "--benchmark=aime2024" in builder.build_base_job().commands[-1].arguments


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=3", "Did you mean 'seeds'"),
        ("arms.grpo-r=null", "invalid value `like: grpo-r`"),
        ("eval.max_token=3", "Did you mean 'max_tokens'"),
        ("validation.split=train", "validation has only 0 problems"),
    ],
)
def test_job_builder_rejects_invalid_config(override, message, tmp_path):
    with pytest.raises(UserError, match=message):
        JobBuilder(load_study(STUDY_DIRECTORY / "smollm2.yaml", [override]), tmp_path)
