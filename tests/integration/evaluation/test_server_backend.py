import pytest

from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.evaluation import EvalSettings, compare, evaluate
from tests.helpers.mock_server import (
    build_boxed_completion,
    build_completion,
    parse_expected_answer,
    read_jsonl,
    run_command,
)
from tests.helpers.provider_responses import REFUSALS, reject_as_gemini, reject_as_openai_reasoning_model
from tests.helpers.tiny_models import TEMPLATE, build_tokenizer, save_model

THINKING_TEMPLATE = TEMPLATE.replace("assistant: {%", "assistant: <think>\n{%")
UNFINISHED_REASONING = "It could be \\boxed{1}. Wait,"


@pytest.fixture
def thinking_model(tmp_path):
    build_tokenizer(THINKING_TEMPLATE).save_pretrained(save_model(tmp_path / "thinking"))
    return str(tmp_path / "thinking")


def read_column(directory, column):
    return [sample[column] for sample in read_jsonl(directory / "samples.jsonl")]


def test_eval_counts_and_reports_refusals(server, number_problems_path, tmp_path):
    refusals = list(REFUSALS.values())
    server.reply = lambda request: (
        refusals[index] if (index := parse_expected_answer(request)) < 12 else build_boxed_completion(index)
    )
    options = ["--benchmark=custom", f"--data={number_problems_path}", "--limit=16", f"--server={server.url}"]

    output = run_command("eval", "scripted", *options, f"--out={tmp_path / 'out'}")

    assert "filtered or refused 75.0%" in output
    assert read_column(tmp_path / "out", "refused") == [True] * 12 + [False] * 4
    assert read_column(tmp_path / "out", "correct") == [False] * 12 + [True] * 4
    assert len(server.requests) == 16


@pytest.mark.parametrize(
    ("reject", "expected_adaptations", "expected_sampling"),
    [
        (
            reject_as_openai_reasoning_model,
            {"max_tokens": "max_completion_tokens", "temperature": None, "top_p": None, "stop": None},
            [None, None, 0],
        ),
        (reject_as_gemini, {"seed": None}, [0.6, 0.95, None]),
    ],
)
def test_eval_records_adapted_parameters(
    server, evaluate_with_mock_server, reject, expected_adaptations, expected_sampling
):
    server.reply_to_preflight = lambda request: reject(request) or build_completion("Hi")
    server.reply = lambda request: (
        reject(request) or build_completion(f"\\boxed{{{parse_expected_answer(request)}}} Next: \\boxed{{9}}")
    )

    summary = evaluate_with_mock_server(limit=2, stop_strings="Next:")

    assert (summary["accuracy"], len(server.requests)) == (1, 2)
    assert summary["settings"]["server_adaptations"] == expected_adaptations
    assert [summary["settings"][key] for key in ("temperature", "top_p", "seed")] == expected_sampling


def test_eval_sends_template_kwargs_and_stop_strings(server, number_problems_path, tmp_path):
    options = [
        "--benchmark=custom",
        f"--data={number_problems_path}",
        "--limit=1",
        f"--server={server.url}",
        f"--out={tmp_path}",
    ]
    generation = ["--chat-template-kwargs={enable_thinking: false}", "--stop-strings=Q:", "--stop-strings=A:"]
    run_command("eval", "scripted", *options, *generation)
    (request,) = server.requests
    assert (request["chat_template_kwargs"], request["stop"]) == ({"enable_thinking": False}, ["Q:", "A:"])


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize("has_parser", [True, False])
@pytest.mark.parametrize("limit", [1, 2], ids=["all_truncated", "one_finished"])
def test_eval_does_not_grade_truncated_reasoning(
    server, evaluate_with_mock_server, tmp_path, thinking_model, has_tokenizer, has_parser, limit
):
    def build_reasoning_completion(request):
        is_truncated = request["messages"][-1]["content"].startswith("Say 0")
        reasoning, answer = ("Maybe \\boxed{0}. Wait,", None) if is_truncated else ("Easy.", "\\boxed{1}")
        finish_reason = "length" if is_truncated else "stop"
        if has_parser:
            return build_completion(answer, finish_reason, reasoning=reasoning)
        return build_completion(reasoning if is_truncated else f"{reasoning}</think>{answer}", finish_reason)

    server.reply = build_reasoning_completion
    evaluate_with_mock_server(model=thinking_model if has_tokenizer else "scripted", limit=limit)

    expected_responses = ["<think>Maybe \\boxed{0}. Wait,", "<think>Easy.</think>\\boxed{1}"]
    assert read_column(tmp_path / "out", "response") == expected_responses[:limit]
    assert read_column(tmp_path / "out", "correct") == [False, True][:limit]


def test_eval_grades_truncated_answer_when_template_opens_no_block(server, evaluate_with_mock_server):
    truncated = build_completion("\\boxed{0}. Moreover,", "length")
    server.reply = lambda request: build_completion("Hi") if request["messages"][0]["content"] == "Hello" else truncated
    assert evaluate_with_mock_server(limit=1)["accuracy"] == 1


def test_eval_sends_prefill_and_rendered_prompt_to_completions_endpoint(
    server, evaluate_with_mock_server, tmp_path, tiny_model
):
    prefill = [{"role": "user", "content": "Say 1"}, {"role": "assistant", "content": "<think>Well"}]
    prompts = [prefill, "<s>user: Say one<end>assistant: <think>"]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "answer": 1} for prompt in prompts])
    server.reply = lambda request: (200, {"choices": [{"text": UNFINISHED_REASONING, "finish_reason": "length"}]})

    summary = evaluate_with_mock_server(
        model=tiny_model, data=str(tmp_path / "rows.jsonl"), instruction="", batch_size=1
    )

    expected_prompts = ["user: Say 1<end>assistant: <think>Well", "user: Say one<end>assistant: <think>"]
    assert [request["prompt"] for request in server.requests] == expected_prompts
    assert summary["unanswered"] == 1


@pytest.mark.parametrize(("accepts_chat", "expected_field"), [(True, "messages"), (False, "prompt")])
def test_eval_selects_endpoint_for_model_without_template(
    server, evaluate_with_mock_server, tmp_path, accepts_chat, expected_field
):
    build_tokenizer(None).save_pretrained(tmp_path / "base")
    rejection = (400, {"error": {"message": "The tokenizer defines no chat template."}})
    server.reply_to_preflight = lambda request: (
        build_completion("Hi") if accepts_chat or "prompt" in request else rejection
    )
    server.reply = lambda request: build_boxed_completion(0)
    evaluate_with_mock_server(model=str(tmp_path / "base"), limit=1)
    assert expected_field in server.requests[0]


def test_eval_continues_final_message_without_tokenizer(server, evaluate_with_mock_server, tmp_path):
    prefill = [{"role": "user", "content": "Say 1"}, {"role": "assistant", "content": "<think>Well"}]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prefill, "answer": 1}])
    server.reply = lambda request: build_completion(UNFINISHED_REASONING, "length")

    summary = evaluate_with_mock_server(data=str(tmp_path / "rows.jsonl"), instruction="")

    (request,) = server.requests
    assert (request["messages"], request["continue_final_message"], summary["unanswered"]) == (prefill, True, 1)


def test_eval_sends_rendered_prompt_unchanged_without_tokenizer(server, evaluate_with_mock_server, tmp_path):
    prompt = "<|im_start|>user\nSay 1<|im_end|>\n<|im_start|>assistant\n<think>"
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "answer": 1}])
    server.reply = lambda request: (200, {"choices": [{"text": UNFINISHED_REASONING, "finish_reason": "length"}]})

    with pytest.raises(UserError, match="needs the model's tokenizer"):
        evaluate_with_mock_server(data=str(tmp_path / "rows.jsonl"))
    summary = evaluate_with_mock_server(data=str(tmp_path / "rows.jsonl"), instruction="")

    assert ([request["prompt"] for request in server.requests], summary["unanswered"]) == ([prompt], 1)


def test_eval_reuses_samples_of_unknown_weights_only_on_request(
    server, evaluate_with_mock_server, number_problems_path, tmp_path
):
    server.reply = lambda request: build_boxed_completion(-1)
    evaluate_with_mock_server(limit=2)
    evaluate_with_mock_server("other", limit=2)
    assert not compare(tmp_path / "out", tmp_path / "other")["custom"]["same_weights"]
    old_samples = read_jsonl(tmp_path / "out/samples.jsonl")
    server.reply = lambda request: build_boxed_completion(parse_expected_answer(request))

    with pytest.raises(UserError, match=r"weights may have changed.*--reuse-samples"):
        evaluate_with_mock_server(limit=2)
    assert evaluate_with_mock_server(limit=2, reuse_samples=True)["accuracy"] == 0

    settings = EvalSettings(benchmarks="custom", data=number_problems_path, server=server.url, limit=2)
    assert evaluate("scripted", settings, tmp_path / "out", set_aside=True)["custom"]["accuracy"] == 1
    assert read_jsonl(tmp_path / "out/earlier-1/samples.jsonl") == old_samples


def test_eval_reuses_samples_of_hashed_weight_files_only_on_request(server, evaluate_with_mock_server, tmp_path):
    server.model_entries = [{"id": "scripted", "root": save_model(tmp_path / "model")}]
    evaluate_with_mock_server(limit=2)
    with pytest.raises(UserError, match="--reuse-samples"):  # the server's weights can change without its files
        evaluate_with_mock_server(limit=2)
    evaluate_with_mock_server(limit=2, reuse_samples=True)
    assert len(server.requests) == 2

    save_model(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match=r"different evaluation.*weights"):
        evaluate_with_mock_server(limit=2, reuse_samples=True)
