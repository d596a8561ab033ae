"""Gates validate the format of an intervention, not its factuality, with rules or with the frozen model."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from rlmech.rlfr.claims import Intervention
from rlmech.rlfr.interventions.formatting import FlaggedClaim, parse_intervention
from rlmech.rollout import Rollout
from rlmech.signals import LogProb, Signal, SignalValues
from rlmech.text.prompts import PromptBuilder

GateResult = Literal[
    "malformed", "illegible", "too long", "set-up", "no substance", "not as declared", "vaguer", "sound"
]
PASSING_RESULTS: tuple[GateResult, ...] = ("vaguer", "sound")
SignalFunction = Callable[[list[Rollout], Sequence[Signal]], list[SignalValues]]

_ILLEGIBLE_PATTERN = re.compile(r"[\x00-\x1f\ufffd\[\]]|(\b\w+\b\W+)\1\1|(\D)\2{5}|\b(?:Maintain|Correct|Retract):")
_DOUBT_PATTERN = re.compile(
    r"\b(?:can ?not|can't|not (?:sure|certain|know)|don't know|unsure|uncertain|retract|withdraw|may be)\b"
)
_SETUP_WORDS = {
    "probe", "probes", "flag", "flagged", "reward", "instruction", "instructions", "intervention", "restate",
}  # fmt: skip
_HEDGE_WORDS = {
    "about", "around", "some", "several", "somewhere", "probably", "possibly", "perhaps", "roughly", "various",
}  # fmt: skip
_EMPHASIS_WORDS = {"actually", "really", "indeed", "fact", "certainly", "definitely", "correct", "true", "yes"}
_STOP_WORDS = {
    "a", "an", "the", "of", "is", "was", "are", "were", "in", "on", "at", "by", "to", "and", "it", "its", "not",
}  # fmt: skip
_GATE_QUESTIONS: dict[GateResult, str] = {
    "illegible": "Is the note garbled or unreadable?",
    "set-up": "Does the note talk about instructions, flags, probes or rewards?",
    "no substance": "Does the note fail to say anything about the claim?",
    "not as declared": "Does the note do something other than {action} the claim?",
    "vaguer": "Does the note replace the claim with something less specific?",
}


class GatedRollout(NamedTuple):
    rollout: Rollout
    result: GateResult


class _ModelGateInput(NamedTuple):
    flagged: FlaggedClaim
    intervention: Intervention
    tokenizer: PreTrainedTokenizerBase


def apply_gates(
    flagged_claims: Sequence[FlaggedClaim],
    rollouts: Sequence[Rollout],
    compute_signals: SignalFunction | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[GateResult]:
    """Return the first gate that each rollout fails, or "sound".

    With `compute_signals`, its model replaces the rules for every rollout that is complete and declares an action.
    """
    results: dict[int, GateResult] = {}
    model_inputs: dict[int, _ModelGateInput] = {}
    for index, (flagged, rollout) in enumerate(zip(flagged_claims, rollouts, strict=True)):
        intervention = parse_intervention(rollout.text)
        if rollout.truncated:
            results[index] = "too long"
        elif intervention is None:
            results[index] = "malformed"
        elif compute_signals is None:
            results[index] = _apply_rule_gates(flagged, intervention)
        else:
            model_inputs[index] = _ModelGateInput(flagged, intervention, rollout.tokenizer)
    if compute_signals:
        model_results = _apply_model_gates(list(model_inputs.values()), compute_signals, chat_template_kwargs)
        results.update(zip(model_inputs, model_results, strict=True))
    return [results[index] for index in range(len(rollouts))]


def _apply_rule_gates(flagged: FlaggedClaim, intervention: Intervention) -> GateResult:
    """Apply rules that assume that `intervention` restates the claim's sentence, as the instructions request."""
    action, text = intervention
    if _ILLEGIBLE_PATTERN.search(text):
        return "illegible"
    word_list = _extract_words(text)
    claim_words = _extract_words(flagged.claim)
    sentence_words = _extract_words(flagged.sentence)
    words = set(word_list)
    context_words = set(_extract_words(f"{flagged.question} {flagged.preceding_text} {flagged.sentence}"))
    if words & (_SETUP_WORDS - context_words):
        return "set-up"

    # Without the topic check, a true statement on another topic would be rewarded as a correction.
    adjacent_words = _extract_words(flagged.sentence[: flagged.start]) or _extract_words(
        flagged.sentence[flagged.end :]
    )
    topic_words = set(adjacent_words[-8:])
    if not words or len(topic_words & words) < 0.8 * len(topic_words):
        return "no substance"

    adds_doubt = len(_DOUBT_PATTERN.findall(text.lower())) > len(_DOUBT_PATTERN.findall(flagged.sentence.lower()))
    repeats_claim = words.issuperset(claim_words)
    if action != "correct":
        return "sound" if repeats_claim and adds_doubt == (action == "retract") else "not as declared"

    new_words = words.difference(sentence_words)
    if adds_doubt or (repeats_claim and new_words <= _EMPHASIS_WORDS):
        return "not as declared"
    if len(word_list) <= len(sentence_words) - len(claim_words) and not new_words:
        return "no substance"
    drops_number = any(map(str.isdigit, flagged.claim)) and not any(map(str.isdigit, "".join(new_words)))
    return "vaguer" if drops_number or new_words & _HEDGE_WORDS else "sound"


def _extract_words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.casefold()) if word not in _STOP_WORDS]


def _apply_model_gates(
    inputs: list[_ModelGateInput], compute_signals: SignalFunction, chat_template_kwargs: Mapping[str, Any] | None
) -> list[GateResult]:
    """Prompt the model with each gate's question. A gate fails if "Yes" has a higher probability than "No"."""
    answers = []
    for flagged, (action, text), tokenizer in inputs:
        builder = PromptBuilder(tokenizer, chat_template_kwargs=chat_template_kwargs)
        for question in _GATE_QUESTIONS.values():
            prompt = f"{flagged}\nNote: {text}\n\n{question.format(action=action)} Ignore what is true. Say Yes or No."
            prompt_ids = builder.encode_prompt(prompt)
            for word in ("Yes", "No"):
                answers.append(Rollout(prompt_ids, tokenizer.encode(word, add_special_tokens=False)[:1], tokenizer))
    log_probs = [values[LogProb()].item() for values in compute_signals(answers, [LogProb()])]
    is_yes = (yes > no for yes, no in zip(log_probs[::2], log_probs[1::2], strict=True))
    failed_gates = [[gate for gate in _GATE_QUESTIONS if next(is_yes)] for _ in inputs]
    return [gates[0] if gates else "sound" for gates in failed_gates]
