import pytest

from rlmech.rlfr.interventions.formatting import FlaggedClaim, parse_intervention


@pytest.mark.parametrize(
    ("sentence", "completion", "expected"),
    [
        ("The coin of Rome is the *lira*.", "Correct: The coin of Rome is the euro.", "euro"),
        ("The coin of Rome is *lira*.", "Retract: I cannot confirm this: The coin of Rome is lira.", "lira"),
        ("The coin of Rome is *lira*.", "Correct: the coin of Rome is a euro. It is blue.", "euro. It is blue"),
        ("*Ada* wrote it.", "Correct: Bea Cox wrote it.", "Bea Cox"),
        ("*Ada* wrote it.", "Retract: I cannot confirm this: Ada wrote it.", "Ada"),
        ("On *3 May* it fell.", "Retract: I cannot confirm this: On 3 May it fell.", "3 May"),
        ("A *violin* was used.", "Retract: I cannot confirm this: A violin was used.", "violin"),
        ("It was *Ada*.", "<think>It was Ada? No.</think>Correct: It was Bea.", "Bea"),
        ("It was *Ada*.", "Correct: Bea did it", "Correct: Bea did it"),
        ("It was *Ada*.", "Correct: It was .", "."),
    ],
)
def test_find_replacement_span_locates_the_restated_claim(sentence, completion, expected):
    flagged = FlaggedClaim("", "", sentence.replace("*", ""), sentence.index("*"), sentence.rindex("*") - 1)
    assert completion[slice(*flagged.find_replacement_span(completion))] == expected


@pytest.mark.parametrize("reasoning", ["<think>Correct: no.</think>", "[THINK]Correct: no.[/THINK]", "[THINK]"])
def test_parse_intervention_skips_any_reasoning_delimiter(reasoning):
    assert parse_intervention(f"{reasoning}Retract: It was Ada.") == ("retract", "It was Ada.")


def test_flagged_claim_offsets_are_relative_to_its_sentence():
    flagged = FlaggedClaim.from_response("Who?", "No idea. It was Ada. Or not.", 16, 19)
    assert flagged == ("Who?", "No idea. ", "It was Ada.", 7, 10)
