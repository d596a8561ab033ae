"""Response bodies in the formats of hosted providers, for the loopback server."""

from tests.helpers.mock_server import build_completion

MODERATION_ERROR = {"code": 403, "message": "Forbidden", "metadata": {"reasons": ["violence"], "flagged_input": "..."}}
REFUSALS = {
    "gemini_no_message": (200, {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    "gemini_no_message_stop": (200, {"choices": [{"index": 0, "finish_reason": "stop"}]}),
    "gemini_no_choices": (200, {"object": "chat.completion", "usage": {"prompt_tokens": 5}}),
    "gemini_safety": build_completion(None, "SAFETY"),
    "openai_invalid_prompt": (400, {"error": {"code": "invalid_prompt", "message": "Invalid prompt", "param": None}}),
    "openai_content_filter": build_completion("\\boxed{", "content_filter"),
    "openai_refusal": build_completion(None, refusal="I cannot help with that."),
    "azure_content_filter": (400, {"error": {"code": "content_filter", "param": "prompt", "message": "Filtered"}}),
    "openrouter_200": (200, {"error": {"code": 403, "message": "Forbidden"}}),
    "openrouter_403": (403, {"error": MODERATION_ERROR}),
    "openrouter_200_upstream": (200, {"error": {"code": 502, "message": "PROHIBITED_CONTENT"}}),
    "openrouter_native_reason": (200, {"choices": [{"finish_reason": "error", "native_finish_reason": "RECITATION"}]}),
}


def reject_as_openai_reasoning_model(request):
    for name in ("top_k", "generation_config", "max_tokens", "temperature", "top_p", "stop"):
        if name in request:
            code = "unsupported_value" if name == "temperature" else "unsupported_parameter"
            message = f"Unsupported parameter: '{name}' is not supported with this model."
            return 400, {"error": {"message": message, "type": "invalid_request_error", "param": name, "code": code}}
    if request.get("max_completion_tokens") == 1:
        message = "Could not finish the message because max_tokens or model output limit was reached."
        return 400, {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}
    return None


def reject_as_gemini(request):
    unknown_names = [name for name in ("seed", "top_k", "generation_config") if name in request]
    messages = [f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.' for name in unknown_names]
    if "tools" in request and "response_format" in request:
        messages.append("Tool use with a response mime type: 'application/json' is unsupported")
    error = {"code": 400, "message": "\n".join(messages), "status": "INVALID_ARGUMENT"}
    return (400, [{"error": error}]) if messages else None
