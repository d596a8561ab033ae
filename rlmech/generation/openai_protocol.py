"""Classification of the response bodies of OpenAI-compatible servers, whose providers report errors differently."""

import json
import re
from collections.abc import Collection
from typing import Any

# In an error's code, type or message: OpenAI, Azure, OpenRouter, Gemini, DeepSeek and Alibaba.
CONTENT_FILTER_ERROR = re.compile(
    r"invalid_prompt|content[_ ](filter|policy|management policy|exists risk)|usage polic|moderation|was flagged"
    r"|\brefusal\b|prohibited_content|data_inspection_failed|blocked\b.{0,40}\bsafety",
    re.IGNORECASE,
)
CONTENT_FILTER_FINISH_REASON = re.compile(
    r"content_filter|refusal|safety|recitation|prohibited|blocklist|spii|sensitive", re.IGNORECASE
)
TRANSIENT_FINISH_REASONS = ("error", "insufficient_system_resource")
UNSUPPORTED_PARAMETER_ERROR = re.compile(
    r"unsupported|not support|unavailable|unknown (name|parameter|field)|unrecognized|unexpected|not permitted"
    r"|not allowed|cannot both|deprecated",
    re.IGNORECASE,
)
# The parameters that a request may omit, each with the pattern that names it in an error message.
# `top_p` precedes `temperature`, so that a server that accepts only one of the two keeps `temperature`.
ADAPTABLE_PARAMETERS = {
    "max_tokens": r"\bmax_tokens\b",
    "seed": r"\bseed\b",
    "top_p": r"\btop_p\b",
    "temperature": r"\btemperature\b",
    "stop": r"\bstop\b",
    "response_format": r"response[_ ](format|mime[_ ]type|schema)|controlled generation|json[_ ](mode|schema)",
}
REPLACEMENT_PARAMETERS = {"max_tokens": "max_completion_tokens"}


def parse_body(content: bytes) -> dict[str, Any]:
    """Parse a response body into a JSON object, which is empty for any other content.

    >>> parse_body(b'[{"error": "Gemini wraps its errors in a list"}]'), parse_body(b"<html>")
    ({'error': 'Gemini wraps its errors in a list'}, {})
    """
    try:
        return _get_first_object(json.loads(content))
    except ValueError:
        return {}


def get_choice(body: dict[str, Any]) -> dict[str, Any]:
    """Get the first choice of the response `body`. It is empty if there is none."""
    return _get_first_object(body.get("choices"))


def get_error(body: dict[str, Any]) -> dict[str, Any]:
    """Get the error object of the body or of its choice. It is empty if neither has one."""
    error = body.get("error") or get_choice(body).get("error") or {}
    return error if isinstance(error, dict) else {"message": str(error)}


def find_refusal(status: int, body: dict[str, Any]) -> str | None:
    """Return the server's explanation if it filtered the prompt or the response, or if the model refused."""
    error = get_error(body)
    choice = get_choice(body)
    if error and status != 401:
        metadata = _get_first_object(error.get("metadata"))
        description = " ".join(str(error[key]) for key in ("code", "type", "message") if error.get(key))
        details = f"{description} {metadata.get('error_type', '')} {metadata.get('raw', '')}"
        # HTTP 200 means that the key was accepted, so an embedded 403 concerns the content.
        is_forbidden_content = status == 200 and str(error.get("code")) == "403"
        if is_forbidden_content or "flagged_input" in metadata or CONTENT_FILTER_ERROR.search(details):
            return description
    if status != 200:
        return None
    for key in ("finish_reason", "native_finish_reason"):
        if CONTENT_FILTER_FINISH_REASON.search(str(choice.get(key))):
            return str(choice[key])
    if refusal := _get_first_object(choice.get("message")).get("refusal"):
        return str(refusal)
    is_completion = bool(choice or body.get("usage")) and not error and "text" not in choice
    is_interrupted = choice.get("finish_reason") in ("length", "abort", *TRANSIENT_FINISH_REASONS)
    if is_completion and not is_interrupted and not choice.get("message"):
        return "the completion has no message"
    return None


def find_embedded_status(body: dict[str, Any]) -> int | None:
    """Return the HTTP status of an error that the body of a 200 response reports. Without a code it is 502."""
    error = get_error(body)
    if not error and get_choice(body).get("finish_reason") not in TRANSIENT_FINISH_REASONS:
        return None
    code = str(error.get("code"))
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 502


def find_rejected_parameter(body: dict[str, Any], parameters: Collection[str]) -> str | None:
    """Return the optional entry of `parameters` that a 400 or 422 response body reports as unsupported."""
    error = get_error(body) or body
    description = json.dumps(error)
    if not UNSUPPORTED_PARAMETER_ERROR.search(description):
        return None
    for name, pattern in ADAPTABLE_PARAMETERS.items():
        if name not in parameters or not re.search(pattern, str(error.get("param") or description), re.IGNORECASE):
            continue
        # An error about `max_tokens` that does not name its replacement concerns the value.
        if REPLACEMENT_PARAMETERS.get(name, "") in description or error.get("code") == "unsupported_parameter":
            return name
    return None


def is_token_limit_error(body: dict[str, Any]) -> bool:
    """Return whether `body` is the 400 error with which OpenAI's reasoning models report a reached token limit."""
    return "output limit was reached" in str(get_error(body).get("message"))


def _get_first_object(value: Any) -> dict[str, Any]:
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, dict) else {}
