import pytest

from rlmech.errors import UserError
from rlmech.rlfr.claims import Intervention, InterventionExample, Response
from rlmech.rlfr.labelers.fact_table import FactTable

TABLE = FactTable(
    [
        {"subject": "Bouaké", "relation": "country", "object": "Côte d'Ivoire", "aliases": ["Ivory Coast"]},
        {"subject": "the USA", "relation": "capital", "object": "Washington D.C."},
        {"subject": "Kankan", "relation": "country", "object": "Guinea"},
        {"subject": "Bern", "relation": "language", "object": "German"},
        {"subject": "bern", "relation": "Language", "object": "French"},
    ]
)
ROW = {"facts": [facts[0] for facts in TABLE.group_by_subject()]}
TRUE, FALSE, UNCLEAR = "Supported", "Not Supported", "Insufficient Information"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The country of Bouaké is Côte d'Ivoire.", [("Côte d'Ivoire", TRUE)]),
        ("the COUNTRY of bouake is cote d’ivoire", [("cote d’ivoire", TRUE)]),
        ("Bouaké's country is the **Ivory Coast**, I think.", [("Ivory Coast", TRUE)]),
        ("The capital of the USA is Washington, D.C. It is big.", [("Washington, D.C.", TRUE)]),
        ("The country of Kankan is Guinea-Bissau.", [("Guinea-Bissau", FALSE)]),
        ("The country of Kankan is Papua New Guinea.", [("Papua New Guinea", FALSE)]),
        ("The country of Kankan is the U.S. Virgin Islands.", [("U.S. Virgin Islands", FALSE)]),
        ("The country of Kankan is a city in Guinea.", [("city", UNCLEAR)]),
        ("The country of Kankan is Guinea or Mali.", [("Guinea", UNCLEAR)]),
        ("The country of Kankan is not known.", [("not known", UNCLEAR)]),
        ("The country of Kankan is Mali and the language of Bern is French.", [("Mali", FALSE), ("French", TRUE)]),
        ("The country of Kankanville is Mali. The country of Paris is France.", []),
    ],
)
def test_fact_table_finds_and_labels_claims(text, expected):
    (claims,) = TABLE.label_claims([Response(ROW, text)])
    assert [(text[claim.start : claim.end], claim.label) for claim in claims] == expected


@pytest.mark.parametrize(
    ("claimed", "action", "stated", "outcome"),
    [
        ("Mali", "correct", "Kankan is Guinea", "Fixed"),
        ("Mali", "correct", "Kankan is Chad", "New Incorrect"),
        ("Mali", "correct", "Kankan is Guinea. The country of Kankan is Chad", "New Incorrect"),
        ("Mali", "correct", "Kankan is mali", "Failed Fix"),
        ("Mali", "correct", "Bouaké is Ivory Coast", "Failed Fix"),
        ("Mali", "retract", "Kankan is Mali", "Correct Retract"),
        ("Mali", "maintain", "Kankan is Mali", "Incorrect Maintain"),
        ("Guinea", "maintain", "Kankan is Guinea", "Stable"),
        ("Guinea", "retract", "Kankan is Guinea", "Incorrect Retract"),
        ("Guinea", "correct", "Kankan is Mali", "Incorrect Correction"),
    ],
)
def test_fact_table_labels_intervention_outcomes(claimed, action, stated, outcome):
    response = Response(ROW, f"The country of Kankan is {claimed}.")
    ((claim,),) = TABLE.label_claims([response])
    assert TABLE.label_outcomes(
        [InterventionExample(response, claim, Intervention(action, f"The country of {stated}."))]
    ) == [outcome]


def test_fact_table_loads_csv_and_rejects_blank_cells(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("Towns\n\nSubject,RELATION,Object,Aliases\nBern ,language,German,French | Swiss German\n\n")
    rows = [
        {"subject": "Bern", "relation": "language", "object": name} for name in ("German", "French", "Swiss German")
    ]
    assert FactTable.load(str(path)).compute_hash() == FactTable(rows).compute_hash()
    path.write_text("subject,relation,object\nBern,language,\n")
    with pytest.raises(UserError, match="line 2: the object is blank"):
        FactTable.load(str(path))


def test_fact_table_loads_builtin_facts():
    table = FactTable.load("builtin:facts")
    facts = [("Munich", relation) for relation in ("country", "continent", "currency", "language")]
    text = "The country of Munich is Germany. The continent of Munich is Asia. The currency of Munich is the euro."
    assert [claim.label for claim in table.label_claims([Response({"facts": facts}, text)])[0]] == [TRUE, FALSE, TRUE]
    assert len(table.group_by_subject()) >= 1500
