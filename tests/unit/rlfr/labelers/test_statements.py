from random import Random

from rlmech.rlfr.claims import Claim, Response
from rlmech.rlfr.labelers.fact_table import FactTable
from rlmech.rlfr.labelers.statements import StatementGenerator


def test_statements_pair_true_and_sampled_answers_in_observed_spelling():
    rows = [
        {"subject": f"Town{i}", "relation": "coin", "object": f"Old Coin{i % 20}", "aliases": [f"coin{i % 20}"]}
        for i in range(60)
    ]
    table = FactTable(rows)
    text = "The coin of Town0 is the coin3."
    records = [
        {"prompt": "?", "facts": [(row["subject"], "coin")], "response": text, "claims": [{"start": 25, "end": 30}]}
        for row in rows
    ]
    generated = list(StatementGenerator(table, records, Random(0)).generate_responses())
    labels = [claim.label for (claim,) in table.label_claims([Response(row, row["response"]) for row in generated])]
    assert all("Supported" in pair for pair in zip(labels[::2], labels[1::2], strict=True))
    assert 20 < labels[::2].count("Not Supported") < 40
    assert "The coin of Town23 is the coin3." in {row["response"] for row in generated}
    assert "The coin of Town24 is Old Coin4." in {row["response"] for row in generated}


def test_statements_include_corrections_with_other_relations_answers():
    facts = [(f"Town{i}", relation) for i in range(50) for relation in ("coin", "river")]
    table = FactTable({"subject": town, "relation": name, "object": f"{name}{town[4:]}"} for town, name in facts)
    records = [{"prompt": "?", "facts": [fact], "response": "", "claims": []} for fact in facts]
    generated = StatementGenerator(table, records, Random(0)).generate_corrections(
        Claim(0, 1, "Not Supported", "coin", "Town7")
    )
    correct, other_subject, other_relation = (text.removeprefix("The coin of Town7 is ") for _, text in generated)
    assert (correct, other_subject[:4], other_relation) == ("coin7.", "coin", "river7.")
