import pytest

from rlmech.generation.openai_client import IncompleteCompletionError, OpenAIClient, RefusalError, ServerError
from tests.helpers.mock_server import build_completion
from tests.helpers.provider_responses import REFUSALS, reject_as_gemini, reject_as_openai_reasoning_model

REQUEST = {"model": "scripted", "messages": [{"role": "user", "content": "Say 1"}]}


@pytest.fixture
def client(server):
    return OpenAIClient(server.url, timeout=30, retries=2)


@pytest.mark.parametrize("name", REFUSALS)
def test_chat_raises_refusal_without_retry(server, client, name):
    server.reply = lambda request: REFUSALS[name]
    with pytest.raises(RefusalError):
        client.create_chat_completion(**REQUEST)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"code": 429, "message": "Rate limited upstream"}},
        {"error": {"code": 502, "message": "Provider returned error"}},
        {"error": "Overloaded"},
        {"choices": [{"finish_reason": "error", "message": {"content": "\\boxed{"}}]},
    ],
)
def test_chat_retries_transient_error_in_200_body(server, client, body):
    server.reply = lambda request: (200, body) if len(server.requests) < 3 else build_completion("1")
    assert client.create_chat_completion(**REQUEST).text == "1"


@pytest.mark.parametrize(
    ("response", "expected_type", "expected_request_count"),
    [
        ((200, {"error": {"code": 502, "message": "Provider returned error"}}), IncompleteCompletionError, 3),
        ((200, {"error": {"code": 402, "message": "Insufficient credits"}}), ServerError, 1),
        ((403, {"error": {"code": 403, "message": "Forbidden"}}), ServerError, 1),
        ((400, {"error": {"param": "max_tokens", "message": "max_tokens of 9 is not supported"}}), ServerError, 1),
        ((400, {"error": {"param": "temperature", "message": "temperature must be at most 2"}}), ServerError, 1),
    ],
)
def test_chat_neither_adapts_nor_reports_refusal_for_other_errors(
    server, client, response, expected_type, expected_request_count
):
    server.reply = lambda request: response
    with pytest.raises(ServerError) as error:
        client.create_chat_completion(**REQUEST, max_tokens=9, temperature=3)
    assert (type(error.value), len(server.requests), client.adaptations) == (expected_type, expected_request_count, {})


def test_chat_reports_truncation_for_length_without_message(server, client):
    server.reply = lambda request: (200, {"choices": [{"finish_reason": "length"}]})
    completion = client.create_chat_completion(**REQUEST)
    assert (completion.text, completion.truncated) == ("", True)


def test_chat_adapts_parameters_once_for_reasoning_model(server, client):
    server.reply = lambda request: reject_as_openai_reasoning_model(request) or build_completion("1")
    parameters = {"temperature": 0.6, "top_p": 0.9, "seed": 3, "extra_body": {"max_tokens": 50}}
    client.create_chat_completion(**REQUEST, **parameters)
    server.requests.clear()

    assert client.create_chat_completion(**REQUEST, **parameters).text == "1"
    assert server.requests == [REQUEST | {"seed": 3, "max_completion_tokens": 50}]
    assert client.adaptations == {"max_tokens": "max_completion_tokens", "temperature": None, "top_p": None}


def test_chat_keeps_search_and_omits_seed_and_schema_for_gemini(server, client):
    server.reply = lambda request: reject_as_gemini(request) or build_completion("1")
    search = {"tools": [{"google_search": {}}]}
    client.create_chat_completion(**REQUEST, seed=3, response_format={"type": "json_schema"}, extra_body=search)
    assert server.requests[-1] == REQUEST | search
