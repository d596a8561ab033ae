from rlmech.detection.consistency import is_consistent


def test_is_consistent_compares_only_final_answers():
    samples = [r"So \boxed{4}", r"Two and two make \boxed{5}", "Two and two make"]
    assert [is_consistent("Q", r"Two and two make \boxed{4}", text, str.__eq__) for text in samples] == [
        True,
        False,
        False,
    ]
