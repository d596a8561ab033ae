import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlmech.config.judge import JudgeConfig
from rlmech.config.validation import validate_config
from rlmech.errors import UserError
from rlmech.rlfr.claims import Claim, Intervention, InterventionExample, Response
from rlmech.rlfr.labelers.judge import Judge
from tests.helpers.mock_judge import build_claims_answer, build_judge_response, get_payload
from tests.helpers.mock_server import build_completion
from tests.helpers.provider_responses import REFUSALS, reject_as_gemini, reject_as_openai_reasoning_model

TRUE, FALSE = "Supported", "Not Supported"


def label_last_word(request):
    text = get_payload(request)["response"]
    return build_judge_response(build_claims_answer((text.split()[-1], text, TRUE)))


def build_responses(count):
    return [Response({"prompt": "Count."}, f"It is {number}") for number in range(count)]


@pytest.fixture
def judge_factory(server, tmp_path):
    server.reply = label_last_word
    return lambda **settings: Judge(JudgeConfig(**{"url": server.url, "model": "judge"} | settings), tmp_path)


def test_judge_locates_spans_in_their_sentence_and_counts_dropped_spans(server, judge_factory):
    text = "Lima is big. Its 1535 km hold 15 parks. The capital of Chile is Lima, since\n1541."
    server.reply = lambda request: build_judge_response(
        build_claims_answer(
            ("Lima", "The capital of Chile is Lima", FALSE),
            ("Lima", "The capital of Chile is Lima", FALSE),
            ("since 1541", "a paraphrase", TRUE),
            ("15", "Its 1535 km hold 15 parks.", "Insufficient Information"),
            ("Santiago", "", TRUE),
            (" ", "", TRUE),
        )
    )
    judge = judge_factory()
    row = {"prompt": [{"role": "user", "content": "Chile?"}], "domain": "geography"}
    assert judge.label_claims([Response(row, text), Response(row, "")]) == [
        [
            Claim(30, 32, "Insufficient Information", "geography"),
            Claim(64, 68, FALSE, "geography"),
            Claim(70, 80, TRUE, "geography"),
        ],
        [],
    ]
    assert judge.dropped_span_count == 3
    assert [get_payload(request) for request in server.requests] == [{"prompt": "Chile?", "response": text}]


def test_judge_outcome_schema_depends_on_claim_label(server, judge_factory):
    server.reply = lambda request: build_judge_response(
        {"reasoning": "", "outcome": get_payload(request)["intervention"]}
    )

    def build_example(label, outcome):
        return InterventionExample(build_responses(1)[0], Claim(6, 7, label), Intervention("correct", outcome))

    examples = [
        build_example(FALSE, "Fixed"),
        build_example(TRUE, "Incorrect Correction"),
        build_example(FALSE, "Cannot Tell"),
    ]
    assert judge_factory().label_outcomes(examples) == ["Fixed", "Incorrect Correction", None]
    assert get_payload(server.requests[0])["claim"] == "0"
    with pytest.raises(UserError, match="does not match the JSON schema"):
        judge_factory(retries=0).label_outcomes([build_example(TRUE, "Fixed")])


def test_judge_request_has_strict_schema_and_provider_options(server, judge_factory):
    judge_factory(options={"web_search_options": {"search_context_size": "low"}}).label_claims(build_responses(1))
    (request,) = server.requests
    assert request["web_search_options"] == {"search_context_size": "low"}
    output = request["response_format"]["json_schema"]
    assert output["strict"]
    for schema in (output["schema"], *output["schema"]["$defs"].values()):
        assert schema["additionalProperties"] is False
        assert schema["required"] == list(schema["properties"])


def test_judge_caches_answers_by_model_options_and_question(server, judge_factory, tmp_path):
    first, second = judge_factory(), judge_factory(concurrency=1)
    claims = first.label_claims(build_responses(3) * 2)
    assert first.usage == {"requests": 3, "prompt_tokens": 30, "completion_tokens": 9}
    assert second.label_claims(build_responses(3) * 2) == claims
    assert (len(server.requests), second.usage["requests"]) == (3, 0)

    next(tmp_path.glob("*/*.json")).write_text('{"claims": [')
    assert second.label_claims(build_responses(3) * 2) == claims
    assert len(server.requests) == 4, "only the damaged answer is requested again"
    judge_factory(model="other").label_claims(build_responses(1))
    judge_factory(options={"temperature": 0}).label_claims(build_responses(1))
    assert len(server.requests) == 6


def test_judge_shares_cache_across_ranks_and_limits_concurrency(server, judge_factory):
    running_requests = []
    concurrency_samples = []

    def respond_slowly(request):
        running_requests.append(request)
        concurrency_samples.append(len(running_requests))
        time.sleep(0.05)
        running_requests.remove(request)
        return label_last_word(request)

    server.reply = respond_slowly
    with ThreadPoolExecutor() as ranks:
        first, second = ranks.map(
            lambda rank: rank.label_claims(build_responses(12)),
            [judge_factory(concurrency=2), judge_factory(concurrency=2)],
        )
    assert first == second
    assert len(server.requests) == 12
    assert 2 <= max(concurrency_samples) <= 4


@pytest.mark.parametrize("prefix", ['[THINK]{"claims": []}[/THINK]', 'Draft: {"claims": []}</think>', ""])
def test_judge_skips_reasoning_but_not_a_quoted_delimiter(server, judge_factory, prefix):
    text = "It is </think> 0"
    server.reply = lambda request: build_judge_response(prefix + json.dumps(build_claims_answer(("0", text, TRUE))))

    assert judge_factory(retries=0).label_claims([Response({"prompt": "Count."}, text)]) == [[Claim(15, 16, TRUE)]]


def test_judge_retries_http_errors_and_unparsable_completions(server, judge_factory):
    answer = json.dumps(build_claims_answer(("0", "It is 0", TRUE)))
    replies = [
        (429, {}),
        build_judge_response("Sure!"),
        build_judge_response(f'<think>{{"claims": []}}</think>{{Here}}\n```json\n{answer}\n```'),
    ]
    server.reply = lambda request: replies.pop(0)
    judge = judge_factory(retries=1)
    assert judge.label_claims(build_responses(1)) == [[Claim(6, 7, TRUE)]]
    assert judge.usage["requests"] == 2


@pytest.mark.parametrize("provider", REFUSALS)
def test_judge_skips_a_refused_request_and_caches_the_refusal(server, judge_factory, provider):
    server.reply = lambda request: (
        REFUSALS[provider] if "1" in get_payload(request)["response"] else label_last_word(request)
    )
    for judge in (judge_factory(), judge_factory()):
        assert judge.label_claims(build_responses(2)) == [[Claim(6, 7, TRUE)], None]
        assert (judge.refused_count, judge.unanswered_count, len(server.requests)) == (1, 1, 2)


@pytest.mark.parametrize(
    ("reject", "options", "expected"),
    [
        (reject_as_gemini, {"seed": 1, "tools": [{"google_search": {}}]}, {"seed": None, "response_format": None}),
        (reject_as_openai_reasoning_model, {"max_tokens": 500}, {"max_tokens": "max_completion_tokens"}),
    ],
)
def test_judge_adapts_parameters_that_the_provider_rejects(server, judge_factory, reject, options, expected):
    server.reply = lambda request: reject(request) or label_last_word(request)
    judge = judge_factory(options=options, retries=0)

    assert judge.label_claims(build_responses(3)) == [[Claim(6, 7, TRUE)]] * 3
    assert judge.client.adaptations == expected
    assert server.requests[-1].get("tools") == options.get("tools")


def test_judge_tolerates_rare_failures_and_raises_above_failure_rate(server, judge_factory):
    reply = build_completion("{", "length")
    message = "was truncated"
    server.reply = lambda request: reply if get_payload(request)["response"] == "It is 1" else label_last_word(request)
    judge = judge_factory()
    assert [claims and len(claims) for claims in judge.label_claims(build_responses(50))] == [1, None] + [1] * 48
    assert judge.unanswered_count == 1
    with pytest.raises(UserError, match=message):
        judge.label_claims(build_responses(2))


def test_judge_resumes_from_cache_after_connection_error(server, judge_factory):
    def disconnect_after_two_requests(request):
        if len(server.requests) > 2:
            raise ConnectionError
        return label_last_word(request)

    server.reply = disconnect_after_two_requests
    server.handle_error = lambda *args: None
    with pytest.raises(UserError, match=r"(?s)judge request failed.*cannot be reached.*cached in"):
        judge_factory(concurrency=1, retries=0).label_claims(build_responses(5))
    server.reply = label_last_word
    judge = judge_factory()
    assert all(judge.label_claims(build_responses(5)))
    assert judge.usage["requests"] == 3


def test_judge_timeout_error_names_concurrency_setting(server, judge_factory):
    released = threading.Event()
    server.reply = lambda request: released.wait() and label_last_word(request)
    server.handle_error = lambda *args: None
    with pytest.raises(UserError, match="lower `concurrency`"):
        judge_factory(timeout=0.1, retries=0).label_claims(build_responses(1))
    released.set()


def test_judge_redacts_secrets_from_errors_output_and_cache(server, judge_factory, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", "dummy-key")
    options = {"tools": [{"search": {"api_key": "dummy-search"}}]}
    judge = judge_factory(url=f"{server.url}?key=dummy-query", key_variable="MY_KEY", options=options, retries=0)
    judge.label_claims(build_responses(1))
    assert server.headers[0]["Authorization"] == "Bearer dummy-key"
    assert server.requests[0]["tools"] == options["tools"]

    outputs = [repr(judge.config), judge.config.model_dump_json()]
    for reply in ((401, {"error": "dummy-key dummy-query dummy-search"}), build_judge_response("dummy-key")):
        server.reply = lambda request, reply=reply: reply
        with pytest.raises(UserError, match=r"\*\*\*") as error:
            judge.label_claims(build_responses(2))
        outputs.append(str(error.value))
    outputs += [*capsys.readouterr(), *(path.read_text() for path in tmp_path.glob("*/*"))]
    assert "dummy-" not in "".join(outputs)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"concurency": 2}, "Did you mean 'concurrency'"),
        ({"url": "localhost"}, "must be an HTTP or HTTPS base URL"),
        ({"key_variable": "sk-dummy"}, "name of the environment variable"),
        ({"options": {"stream": True}}, "'stream' is reserved"),
    ],
)
def test_judge_config_rejects_invalid_settings(setting, message):
    with pytest.raises(UserError, match=message) as error:
        validate_config(JudgeConfig, {"url": "http://localhost:8000", "model": "judge"} | setting)
    assert "dummy" not in str(error.value)
