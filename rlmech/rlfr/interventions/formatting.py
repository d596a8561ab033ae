"""The text formats of an intervention: its prompt, the policy's completion, and its insertion into a response."""

import re
from typing import NamedTuple, cast

from rlmech.config.rlfr import Action
from rlmech.rlfr.claims import Intervention
from rlmech.text.prompts import Messages, insert_examples
from rlmech.text.reasoning import DELIMITER_REGEX, find_answer_start, strip_reasoning
from rlmech.text.steps import find_sentence_starts

INSTRUCTIONS = (
    "The claim may be false. Reply with one sentence. Start with Correct: and restate the sentence with the claim put "
    "right, or with Retract: if you do not know, or with Maintain: if it is true."
)
_INTERVENTION_PATTERN = re.compile(r"\s*\**(maintain|correct|retract)\**\s*:\**\s*(.*?)\s*", re.I | re.S)
_INSERTION_LABELS = {"maintain": "Checked", "correct": "Correction", "retract": "Retraction"}


class FlaggedClaim(NamedTuple):
    """A claim at character offsets `start` to `end` of `sentence`."""

    question: str
    preceding_text: str  # the response before `sentence`
    sentence: str
    start: int
    end: int

    @property
    def claim(self) -> str:
        return self.sentence[self.start : self.end].strip()

    @classmethod
    def from_response(cls, question: str, response: str, start: int, end: int) -> FlaggedClaim:
        """Build the claim at character offsets `start` to `end` of `response`."""
        start = min(end - 1, end - len(response[start:end].lstrip()))
        boundaries = [0, *find_sentence_starts(response), len(response)]
        sentence_start = max(boundary for boundary in boundaries if boundary <= start)
        sentence_end = min(boundary for boundary in boundaries if boundary >= end)
        sentence = response[sentence_start:sentence_end].rstrip()
        return cls(question, response[:sentence_start], sentence, start - sentence_start, end - sentence_start)

    def find_replacement_span(self, completion: str) -> tuple[int, int]:
        """Return the character span of `completion` that replaces the claim, or all of a reworded sentence.

        >>> FlaggedClaim("Who?", "", "It was Ada.", 7, 10).find_replacement_span("Correct: It was Beatrix.")
        (16, 23)
        """
        completion = completion.rstrip()
        prefix = re.sub(r"\b(?:the|an?)$", "", self.sentence[: self.start].strip(), flags=re.I).rstrip()
        suffix = self.sentence[self.end :].strip()
        # Without a prefix, the claim follows the last colon, which ends the declared action or a preamble.
        prefix_regex = rf"(?<!\w){re.escape(prefix)}(?!(?<=\w)\w)" if prefix else r".*:(?=\s)"
        start = find_answer_start(completion) or 0
        if match := re.compile(rf"{prefix_regex}\s*(?:(?:the|an?)\s+)?(?=\S)", re.I).search(completion, start):
            start = match.end()
        return start, max(len(completion.removesuffix(suffix).rstrip()), min(start + 1, len(completion)))

    def __str__(self) -> str:
        preceding = self.preceding_text.strip() or "nothing"
        sentence = self.sentence.strip()
        return f"Question: {self.question}\nEarlier: {preceding}\nSentence: {sentence}\nClaim: {self.claim}"


def format_response_prefix(action: Action | None) -> str:
    """Return the response prefix that declares `action`. It is empty for None, so that the policy chooses."""
    return f"{action.capitalize()}:" if action else ""


def format_intervention(action: Action, sentence: str) -> str:
    """Return the minimal completion for `action`. For a correction, `sentence` is the corrected sentence.

    >>> format_intervention("retract", "It was Ada.")
    'Retract: I cannot confirm this: It was Ada.'
    """
    preamble = "I cannot confirm this: " if action == "retract" else ""
    return f"{format_response_prefix(action)} {preamble}{sentence.strip()}"


_FEW_SHOT_EXAMPLES = [
    (
        FlaggedClaim("Who wrote Emma?", "", "Emma is by Mary Shelley.", 11, 23),
        format_intervention("correct", "Emma is by Jane Austen."),
    ),
    (
        FlaggedClaim("How old is the mill?", "", "It dates from 1764.", 14, 18),
        format_intervention("retract", "It dates from 1764."),
    ),
    (
        FlaggedClaim("What is ice?", "", "Ice is frozen water.", 7, 19),
        format_intervention("maintain", "Ice is frozen water."),
    ),
]


def build_intervention_prompt(flagged: FlaggedClaim, include_examples: bool) -> Messages:
    """Build a new conversation that asks for an intervention on `flagged`."""
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": str(flagged)}]
    examples = [(str(claim), completion) for claim, completion in _FEW_SHOT_EXAMPLES] if include_examples else []
    return insert_examples(messages, examples)


def parse_intervention(completion: str) -> Intervention | None:
    """Return the intervention in `completion`, or None if it declares no action.

    >>> parse_intervention("correct: It was Bea."), parse_intervention("It was Bea.")
    (Intervention(action='correct', text='It was Bea.'), None)
    """
    # If the chat template opens a reasoning block, a declared action and its sentence are inside that block.
    is_block_open = find_answer_start(completion) is None
    answer = re.sub(f"^{DELIMITER_REGEX}", "", completion) if is_block_open else strip_reasoning(completion)
    match = _INTERVENTION_PATTERN.fullmatch(answer)
    return Intervention(cast(Action, match[1].lower()), match[2]) if match else None


def format_insertion(intervention: Intervention) -> str:
    """Return the text that the monitor inserts after the claim's sentence."""
    return f" [{_INSERTION_LABELS[intervention.action]}: {intervention.text}]"
