"""The Python names, commands and flags that released documentation shows. None of them may be removed."""

import annotationlib
import inspect
import pkgutil

import pytest
from typer.main import get_command

from rlmech.cli import app

# The parameters before "*" may be passed by position, so their order is pinned too.
SIGNATURES = {
    "rlmech:train": "config",
    "rlmech:load_config": "source overrides",
    "rlmech:MechGRPOTrainer": "model reward_funcs args * steps",
    "rlmech.evaluation:evaluate": "model settings out",
    "rlmech.evaluation:compare": "a b plot",
    "rlmech.evaluation:grade_file": "path out * columns prefix",
    "rlmech.evaluation:wording": "run",
    "rlmech.evaluation:EvalSettings": (
        "* benchmarks data config split columns limit samples max_tokens temperature top_p seed system_prompt "
        "instruction examples checkpoints dtype batch_size server timeout retries"
    ),
    "rlmech.data.sources:load_problems": "source * config split limit columns require_answer",
    "rlmech.grading:Grader": "time_limit",
    "rlmech.grading:Grader.grade": "responses golds truncated budget * questions",
    "rlmech.detection:score_file": "path model out settings",
    "rlmech.detection:fit_detector": "path model out settings",
    "rlmech.detection:run_detector": "path folder out * fpr model dtype columns prefix cache",
    "rlmech.detection:prune_file": "path folders out settings",
    "rlmech.detection:ScoreSettings": "* dtype columns cache layers divergence overthinking steps probe prefix",
    "rlmech.detection:FitSettings": (
        "* dtype columns cache method label invert group kind fpr force layers divergence overthinking steps seed "
        "config split limit"
    ),
    "rlmech.detection:PruneSettings": (
        "* dtype columns cache fpr votes format unscored verify verify_model model prefix"
    ),
    "rlmech.rlfr.generate:generate": "model prompt probes * best_of reads max_tokens temperature seed dtype show",
    "rlmech.rewards:Reward": "* name weight reads",
    "rlmech.rewards:Accuracy": "* name weight reads time_limit",
    "rlmech.rewards:ReasoningScore": "* name weight reads layers divergence overthinking estimator scale threshold",
    "rlmech.rewards:step_means": "rollout values",
    "rlmech.rewards:Reward.signals": "",
    "rlmech.rewards:Reward.score": "rollout reading",
    "rlmech.rewards:Reward.score_batch": "rollouts readings",
    "rlmech.rewards:Reward.observe": "scores",
    "rlmech.rewards:Reward.advantages": "group",
    "rlmech.rewards:Reward.metrics": "",
    "rlmech.signals:LogProb": "temperature",
    "rlmech.signals:Entropy": "",
    "rlmech.signals:LensDivergence": "layers divergence",
    "rlmech.signals:Hidden": "layer",
}
ATTRIBUTES = {
    "rlmech": "MechGRPOConfig",
    "rlmech:MechGRPOTrainer": "train save_model",
    "rlmech.grading:Grade": "correct answer timed_out error",
    "rlmech.text.prompts:PromptBuilder": "render_prompt",
    "rlmech.grading:Grader": "__enter__ __exit__",
    "rlmech.rewards:Reward": "per state",
    "rlmech.rollout:Rollout": "ids prompt_ids text policy_text steps truncated row",
    "rlmech.rollout:Step": "start end text",
    "rlmech.signals": "HeadEntropy StepAttention",
}
COMMAND_FLAGS = {
    "train": "--dry-run --devices",
    "eval": (
        "--benchmark --out --data --config --split --columns --samples --limit --max-tokens --temperature --top-p "
        "--seed --system-prompt --instruction --ask-as --checkpoints --dtype --batch-size --server --timeout "
        "--retries --json"
    ),
    "compare": "--plot --json",
    "grade": "--out --columns --prefix",
    "generate": "--probes --best-of --reads --max-tokens --temperature --seed --dtype --json",
    "rlfr run": "--dry-run --devices",
    "rlfr label": "--dry-run --devices",
    "rlfr fit": "--dry-run --devices",
    "rlfr train": "--dry-run --devices",
    "rlfr eval": "--dry-run --devices",
    "score": "--model --out --layers --divergence --overthinking --steps --probe --dtype --columns --prefix --cache",
    "prune": (
        "--detector --out --fpr --votes --format --unscored --verify --verify-model --model --dtype --columns "
        "--prefix --cache --json"
    ),
    "detect fit": (
        "--model --out --method --label --invert --group --kind --fpr --force --layers --divergence --overthinking "
        "--steps --seed --dtype --columns --config --split --limit --cache --json"
    ),
    "detect run": "--detector --out --fpr --model --dtype --columns --prefix --cache",
    "view": "--out --limit --top --columns --prefix",
    "audit": "--prompts --truth --json",
}


def get_parameters(function):
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_callable_keeps_its_parameters(name):
    parameters = dict(get_parameters(pkgutil.resolve_name(name)))
    parameters.pop("self", None)
    positional_names = [key for key, value in parameters.items() if value.kind is value.POSITIONAL_OR_KEYWORD]
    required_names = {
        key
        for key, value in parameters.items()
        if value.default is value.empty and value.kind not in (value.VAR_POSITIONAL, value.VAR_KEYWORD)
    }
    expected_positional, _, expected_keywords = SIGNATURES[name].partition("*")

    assert positional_names[: len(expected_positional.split())] == expected_positional.split()
    assert set(expected_keywords.split()) <= parameters.keys()
    assert required_names <= set(SIGNATURES[name].split())


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_public_object_keeps_its_attributes(name):
    target = pkgutil.resolve_name(name)
    instance_attributes = get_parameters(target) if isinstance(target, type) else {}
    for attribute in ATTRIBUTES[name].split():
        assert attribute in instance_attributes or hasattr(target, attribute)


@pytest.mark.parametrize("name", COMMAND_FLAGS)
def test_command_keeps_its_flags(name):
    command = get_command(app)
    for word in name.split():
        command = command.commands[word]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert set(COMMAND_FLAGS[name].split()) <= flags
