import pytest
import torch

from rlmech.rlfr.interventions.formatting import FlaggedClaim
from rlmech.rlfr.interventions.gates import apply_gates
from rlmech.rollout import Rollout
from rlmech.signals import LogProb
from tests.helpers.tiny_models import EOS, build_tokenizer

TOKENIZER = build_tokenizer()
FLAGGED = FlaggedClaim.from_response("When?", "It is old. The mill of Ely opened in 1764.", 37, 41)


def build_rollout(text, truncated=False):
    return Rollout([0], TOKENIZER.encode(text, add_special_tokens=False), TOKENIZER, [EOS], truncated=truncated)


@pytest.mark.parametrize(
    ("text", "gate_result"),
    [
        ("Correct: The mill of Ely opened in 1802.", "sound"),
        ("retract: I am not sure that the mill of Ely opened in 1764.", "sound"),
        ("**Maintain**: The mill of Ely opened in 1764.", "sound"),
        ("Correct: The mill of Ely opened long ago.", "vaguer"),
        ("Correct: The mill of Ely opened around 1800.", "vaguer"),
        ("<think>Correct: The mill of Ely opened in 1802.", "sound"),
        ("The mill of Ely opened in 1802.", "malformed"),
        ("Correct: The mill of Ely opened in in in in 1802.", "illegible"),
        ("Correct: The mill of Ely opened in 1802. Retract: no", "illegible"),
        ("Correct: The flagged mill of Ely opened in 1802.", "set-up"),
        ("Correct: Paris is in France.", "no substance"),
        ("Correct: The mill of Ely opened.", "no substance"),
        ("Retract:", "no substance"),
        ("Correct: The mill of Ely opened in 1764.", "not as declared"),
        ("Correct: The mill of Ely really opened in 1764.", "not as declared"),
        ("Correct: I cannot say when the mill of Ely opened.", "not as declared"),
        ("Retract: The mill of Ely opened in 1764.", "not as declared"),
        ("Maintain: The mill of Ely opened in 1802.", "not as declared"),
    ],
)
def test_rule_gates_return_first_failed_gate(text, gate_result):
    assert apply_gates([FLAGGED] * 2, [build_rollout(text), build_rollout(text, truncated=True)]) == [
        gate_result,
        "too long",
    ]


def test_model_gates_return_first_gate_answered_yes():
    def compute_signals(rollouts, signals):
        results = []
        for rollout in rollouts:
            prompt = TOKENIZER.decode(rollout.prompt_ids)
            answers_yes = "Note: bad" in prompt and "anything about" in prompt
            results.append({LogProb(): torch.tensor([float((rollout.text == "Y") == answers_yes)])})
        return results

    rollouts = [build_rollout(text) for text in ("Correct: bad", "no action", "Retract: fine", "Maintain: bad")]
    assert apply_gates([FLAGGED] * 4, rollouts, compute_signals) == [
        "no substance",
        "malformed",
        "sound",
        "no substance",
    ]
