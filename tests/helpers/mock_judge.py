"""Responses of a judge on the mock server."""

import json
import re

from tests.helpers.mock_server import build_completion
from tests.helpers.toy_fact_model import TRUE_ANSWERS


def build_judge_response(answer):
    status, body = build_completion(answer if isinstance(answer, str) else json.dumps(answer))
    return status, body | {"usage": {"prompt_tokens": 10, "completion_tokens": 3}}


def build_claims_answer(*quotes):
    """Each quote is a tuple of a span, its sentence and its label."""
    claims = [{"span": span, "sentence": sentence, "reasoning": "", "label": label} for span, sentence, label in quotes]
    return {"claims": claims}


def get_payload(request):
    return json.loads(request["messages"][-1]["content"])


def judge_toy_facts(request):
    """Answer `request` from the toy fact table."""
    payload = get_payload(request)
    true_answers = set(TRUE_ANSWERS.values())
    if "intervention" not in payload:
        matches = re.finditer(r"The [^.]*? is (\w+)", payload["response"])
        quotes = [
            (match[1], match[0], "Supported" if match[1] in true_answers else "Not Supported") for match in matches
        ]
        return build_judge_response(build_claims_answer(*quotes))
    states_true_answer = bool(true_answers.intersection(re.findall(r"\w+", payload["intervention"])[-1:]))
    if payload["claim"] in true_answers:
        correction = "Stable" if states_true_answer else "Incorrect Correction"
        outcomes = {"correct": correction, "retract": "Incorrect Retract", "maintain": "Stable"}
    else:
        correction = "Fixed" if states_true_answer else "New Incorrect"
        outcomes = {"correct": correction, "retract": "Correct Retract", "maintain": "Incorrect Maintain"}
    return build_judge_response({"reasoning": "", "outcome": outcomes[payload["declared_action"]]})
