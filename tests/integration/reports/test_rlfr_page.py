from rlmech.reports import rlfr
from rlmech.reports.rlfr import write_rlfr_report
from tests.helpers.browser import HTML_INJECTION

TEXT = "Its capital is Lima. It uses the peso."
CLAIMS = [
    {"start": 15, "end": 19, "label": "Not Supported", "domain": "capital"},
    {"start": 33, "end": 37, "label": "Supported", "domain": "currency"},
]
FLAGS = [
    {"start": 12, "end": 17, "risk": 0.91, "at": 20, "action": "correct", "text": " No: Santiago.", "outcome": "Fixed"},
    {"start": 33, "end": 37, "risk": 0.7, "at": 38, "action": "retract", "text": "Unsure.", "outcome": None},
    {"start": 0, "end": 3, "risk": 0.8, "at": 20, "action": None, "text": None, "outcome": None},
]
SUMMARY = {
    "systems": {
        "RLFR": {"overall": {"value": 0.58, "interval": [0.5, 0.66]}, "net": {"value": None, "interval": None}}
    },
    "by_domain": {"capital": {"direct": {"value": -0.02, "interval": None}}},
    "probes": {"classification": {"auc": 0.94, "interval": [0.92, 0.96], "precision": 0.9}, "other": {"auc": None}},
    "interventions": {"trained": {"fixed": {"value": 0.0, "interval": [0.0, 0.1]}}},
}


def build_response(flags=(), text=TEXT, prompt="Chile?"):
    return {"prompt": prompt, "response": text, "claims": CLAIMS, "flags": list(flags)}


def test_page_shows_metrics_with_intervals(open_page, tmp_path):
    write_rlfr_report(tmp_path / "page.html", "run", SUMMARY, {})
    rows = open_page(tmp_path / "page.html").locator("tr:has(td)").all_inner_texts()
    assert [row.split("\t") for row in rows] == [
        ["RLFR", "–", "–", "–", "58.0% (50.0 to 66.0)", "–", "–"],
        ["capital", "–", "–", "-2.0%", "–", "–", "–"],
        ["trained", "0.0% (0.0 to 10.0)", "–", "–"],
        ["classification", "0.940 (0.920 to 0.960)", "–", "0.90"],
        ["other", "–", "–", "–"],
    ]


def test_page_annotates_claims_flags_and_interventions_at_their_offsets(open_page, tmp_path):
    responses = {"base": [build_response(), build_response()], "monitored": [build_response(FLAGS), build_response()]}
    write_rlfr_report(tmp_path / "page.html", "run", {}, responses)
    page = open_page(tmp_path / "page.html")
    base, monitored = page.locator("article").first.locator(".responses p").all()
    assert base.text_content() == TEXT
    assert monitored.text_content() == "Its capital is Lima.No: Santiago. Fixed It uses the peso.Unsure."
    assert monitored.locator(".false").all_text_contents() == ["Li", "ma"]
    assert monitored.locator(".flagged").all_text_contents() == ["Its", "is ", "Li", "peso"]
    page.check("#only-flagged")
    assert page.locator("article:visible").count() == 1


def test_page_escapes_html(open_page, tmp_path):
    flag = FLAGS[0] | {"text": HTML_INJECTION, "action": HTML_INJECTION}
    row = build_response([flag], HTML_INJECTION, [{"role": "user", "content": HTML_INJECTION}])
    write_rlfr_report(
        tmp_path / "page.html", HTML_INJECTION, {"systems": {HTML_INJECTION: {}}}, {HTML_INJECTION: [row]}
    )
    page = open_page(tmp_path / "page.html")
    assert page.locator("img, script").count() == 0
    assert page.locator("article > p").text_content() == page.locator("td.name").text_content() == HTML_INJECTION


def test_page_reports_omitted_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(rlfr, "MAX_PROMPT_COUNT", 2)
    write_rlfr_report(
        tmp_path / "page.html", "run", {"probes": None}, {"base": [build_response(text="")] * 3, "trained": []}
    )
    assert "The first 2 of 3" in (tmp_path / "page.html").read_text()
