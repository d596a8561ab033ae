from rlmech.data.builtin.word_problems import generate_word_problems


def test_word_problems_have_correct_answers_and_disjoint_splits():
    train_rows, test_rows = generate_word_problems("train"), generate_word_problems("test")
    assert {row["operations"] for row in test_rows} == {1, 2, 3}
    assert not {row["solution"] for row in train_rows} & {row["solution"] for row in test_rows}
    for row in test_rows:
        total = None
        for sentence in row["prompt"].split(".")[:-1]:
            first_number, *other_numbers = [int(word) for word in sentence.split() if word.isdigit()]
            if total is None:
                total = first_number * other_numbers[0] if other_numbers else first_number
            else:
                total += first_number if " more" in sentence else -first_number
        assert str(total) == row["answer"] and total > 0
