"""A client for OpenAI-compatible servers. A failed request raises an error, and never becomes a completion."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from rlmech.config.server import API_KEY_VARIABLE, strip_url_credentials
from rlmech.errors import UserError
from rlmech.generation import openai_protocol as protocol
from rlmech.text.reasoning import THINK

ORIGINAL_STATUS_KEY = "rlmech_original_status"  # key in a response's `extensions`


class ServerError(UserError):
    """A request failed. `status` is its HTTP status code, if it has one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class IncompleteCompletionError(ServerError):
    """The server is available, but aborted one completion."""


class RefusalError(IncompleteCompletionError):
    """The server filtered the prompt or the response, or the model refused. The request is not retried."""


@dataclass(frozen=True)
class Completion:
    text: str  # including the think block, if the server returned that separately
    truncated: bool
    tokens: int | None
    prompt_tokens: int | None = None
    refused: bool = False  # set by a caller that records a `RefusalError` as an empty completion


class _HttpResult(NamedTuple):
    status_code: int  # after `_normalize_status`
    original_status_code: int
    content: bytes


class OpenAIClient:
    """Sends completion requests to the server at `url`. The `OPENAI_*` credentials are sent only to OpenAI.

    Args:
        url: The base URL, which may include credentials and query parameters.
        timeout: The timeout of one attempt, in seconds.
        retries: The maximum number of retries of a request.
        key_variable: The environment variable that holds the API key.
        load_setting: The name of the caller's concurrency setting, for the timeout error's message.

    Attributes:
        adaptations: The replacement of each parameter that the server has rejected, or None if it is omitted.
    """

    def __init__(
        self,
        url: str,
        timeout: float,
        retries: int,
        key_variable: str = API_KEY_VARIABLE,
        load_setting: str = "batch_size",
    ) -> None:
        import openai

        self.url = strip_url_credentials(url)
        parts = urlsplit(url)
        key = os.environ.get(key_variable, "").strip()
        headers: dict[str, Any] = {}
        if self.url.startswith("https://api.openai.com/"):
            key = key or os.environ.get("OPENAI_API_KEY", "")
        else:
            custom_header_names = [
                line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines()
            ]
            headers = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom_header_names], openai.omit)
            headers["Authorization"] = f"Bearer {key or 'none'}"
        query = dict(parse_qsl(parts.query))
        credentials = (unquote(parts.username or ""), unquote(parts.password or ""))
        self.secrets = [secret for secret in (key, credentials[1] or credentials[0], *query.values()) if secret]
        self.adaptations: dict[str, str | None] = {}
        self._key_variable = key_variable
        self._load_setting = load_setting
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=key or "none",
            default_headers=headers,
            default_query=query,
            timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(
                auth=credentials if any(credentials) else None, event_hooks={"response": [_normalize_status]}
            ),
        )

    def get_model_info(self, model: str) -> dict[str, Any]:
        """Return the entry of `model` in the server's `/models` list, or an empty dictionary."""
        import openai

        try:
            models = self._client.with_options(max_retries=0).get("/models", cast_to=object)
            return next(entry for entry in models["data"] if entry["id"] == model)  # type: ignore[index]
        except openai.OpenAIError, ValueError, TypeError, KeyError, StopIteration:
            return {}

    def create_chat_completion(self, **request: Any) -> Completion:
        """Request one chat completion. Timeouts, lost connections, rate limits and server errors are retried.

        A parameter that the server rejects is replaced or omitted, in this request and in all later ones.

        Raises:
            RefusalError: The server filtered this request, or the model refused it.
            IncompleteCompletionError: The server accepted this request, but did not complete it.
            ServerError: Any other failure.
        """
        return self._request_completion("/chat/completions", request)

    def create_completion(self, **request: Any) -> Completion:
        """Request the completion of a `prompt`, without a chat template. Errors are as in `create_chat_completion`."""
        return self._request_completion("/completions", request)

    def _request_completion(self, path: str, request: dict[str, Any]) -> Completion:
        extra_body = request.pop("extra_body", None) or {}
        while True:  # each iteration removes one of a finite set of parameters
            parameters = self._adapt_parameters(request | extra_body)
            response = self._post_completion(path, parameters)
            body = protocol.parse_body(response.content)
            if response.status_code not in (400, 422):
                break
            if (name := protocol.find_rejected_parameter(body, parameters)) is None:
                break
            self.adaptations[name] = protocol.REPLACEMENT_PARAMETERS.get(name)
        if response.status_code == 400 and protocol.is_token_limit_error(body):
            return Completion("", True, None)
        self._raise_for_failure(response, body)
        return self._parse_completion(body)

    def _adapt_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        renamed = {self.adaptations.get(name, name): value for name, value in parameters.items()}
        return {name: value for name, value in renamed.items() if name is not None}

    def _post_completion(self, path: str, parameters: dict[str, Any]) -> _HttpResult:
        """Return the HTTP response of the last attempt, whatever its status."""
        import openai

        try:
            options: Any = {"security": {"bearer_auth": True}}  # the API key, and never OpenAI's admin key
            content = self._client.post(path, body=parameters, cast_to=bytes, options=options)
            return _HttpResult(200, 200, content)
        except openai.APITimeoutError:
            raise self._build_error(f"timed out. Raise `timeout`, or lower `{self._load_setting}`.") from None
        except openai.APIConnectionError:
            raise self._build_error("cannot be reached. Check that it is running at that URL.") from None
        except openai.APIStatusError as error:
            response = error.response
            return _HttpResult(response.status_code, response.extensions[ORIGINAL_STATUS_KEY], response.content)

    def _raise_for_failure(self, response: _HttpResult, body: dict[str, Any]) -> None:
        status, original_status, content = response
        if (refusal := protocol.find_refusal(original_status, body)) is not None:
            raise RefusalError(str(self._build_error("filtered or refused a request:", refusal)))
        if status == 200:
            return
        fix = f"Put its key in {self._key_variable}. " if status in (401, 403) else ""
        error = self._build_error(
            f"returned HTTP {status}. {fix}Response body:", content.decode(errors="replace"), status
        )
        if original_status == 200 and status not in (401, 402, 429):  # those three concern the account
            raise IncompleteCompletionError(str(error), status)
        raise error

    def _parse_completion(self, body: dict[str, Any]) -> Completion:
        choice = protocol.get_choice(body)
        finish_reason = choice.get("finish_reason")
        message = choice.get("message") or {}
        usage = body.get("usage")
        if not (choice and isinstance(message, dict)):
            raise self._build_error("sent a response that is not a chat completion. Check the URL.")
        if finish_reason not in ("stop", "length"):
            raise IncompleteCompletionError(
                str(self._build_error("aborted a completion, with the `finish_reason`", str(finish_reason)))
            )
        text = message.get("content") or choice.get("text") or ""
        if not isinstance(text, str):
            raise self._build_error("sent a chat completion whose `content` is not a string.")
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            text = f"{THINK.opening}{reasoning}" + (f"{THINK.closing}{text}" if text else "")
        usage = usage if isinstance(usage, dict) else {}
        return Completion(text, finish_reason == "length", usage.get("completion_tokens"), usage.get("prompt_tokens"))

    def redact_secrets(self, text: str) -> str:
        """Replace this client's credentials in `text` with asterisks."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text

    def _build_error(self, description: str, server_text: str = "", status: int | None = None) -> ServerError:
        server_text = self.redact_secrets(server_text)
        return ServerError(
            f"The server at {self.url} {description}" + (f" {server_text[:500]!r}" if server_text else ""), status
        )


def _normalize_status(response: Any) -> None:
    """Set the HTTP status from the error in the response body, since the openai client retries by status."""
    status = response.status_code
    body = protocol.parse_body(response.read())
    response.extensions[ORIGINAL_STATUS_KEY] = status
    if protocol.find_refusal(status, body) is not None:
        response.status_code = 400
    elif status == 200:
        response.status_code = protocol.find_embedded_status(body) or status


def map_concurrently[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], concurrency: int
) -> Iterator[tuple[Job, Result]]:
    """Yield each of `jobs` with `function(job)` in completion order, using `concurrency` threads.

    After a `ServerError` no new job starts, and the error is raised when the running jobs have finished.
    """
    failures: list[ServerError] = []

    def run_job(job: Job) -> tuple[Job, Result] | None:
        try:
            return None if failures else (job, function(job))
        except ServerError as error:
            failures.append(error)
            return None

    with ThreadPool(concurrency) as pool:  # unlike an executor's, its threads do not delay Ctrl-C
        yield from filter(None, pool.imap_unordered(run_job, jobs))
    if failures:
        raise failures[0]
