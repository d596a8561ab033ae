from rlmech.rlfr.claims import Intervention
from rlmech.rlfr.interventions.best_of_n import Candidate, select_best_of_n


def test_best_of_n_selects_most_frequent_action_before_score():
    scored = [("correct", "a", 0.9), ("retract", "b", 0.2), ("retract", "c", 0.4)]
    candidates = [Candidate(Intervention(action, text), score) for action, text, score in scored]
    assert [
        select_best_of_n([*candidates, None, None, None]).text,
        select_best_of_n(candidates[:2]).text,
        select_best_of_n([None]),
    ] == ["c", "a", None]
