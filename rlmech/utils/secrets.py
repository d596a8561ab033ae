"""Redacts tokens, keys, passwords and URL credentials from saved files, log messages and experiment trackers."""

import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

HIDDEN = "<hidden>"
MIN_MASKED_LENGTH = 6  # a shorter value would also match unrelated parts of a message

_SECRET_NOUN = re.compile(
    r"\w*(password|passwd|secret|credential)s?|pass|passphrase|passcode|pwd|pw|auth|authorization|bearer|cookies?|creds"
    r"|jwt|pat|sig|signature|(api|access|auth|secret|private)(key|token)s?"
)
# The word before "key" or "token" decides whether it is a credential or, say, a vocabulary entry or a column name.
_CREDENTIAL_QUALIFIER = re.compile(
    r"api|access|auth|oauth|bearer|secret|private|session|refresh|client|service|server|subscription|account|admin|app"
    r"|license|signing|encryption|master|security|hub|hf|huggingface|wandb|judge|openai|anthropic|gemini|google|azure"
    r"|aws|openrouter|github|slack"
)
_SETTING_QUALIFIER = re.compile(
    r"bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|begin|open|close|first|last|next|target|special|think|thinking"
    r"|answer|label|gold|solution|prompt|question|response|completion|text|column|field|data|input|output|score|reward"
    r"|metric|sort|group|yes|no|true|false|positive|negative|good|bad|step|marker|trigger|separator|delimiter|image"
)
_NAME_SUFFIXES = ("value", "values", "header", "string", "list")
_CREDENTIAL_VALUE = re.compile(r"Bearer \S+|(sk-|hf_|ghp_|github_pat_|AIza)[\w-]{20,}")
# User information ends at the last "@". After "user:" it may contain "/", since passwords are often not URL-encoded.
_URL_USER = re.compile(r"(?<=://)(?:[^/\s:]{0,256}:\S{1,2048}|[^/\s]{1,2048})(?=@)")
_URL_PARAMETER = re.compile(r"(?<=[?&])([\w-]+)=([^&\s]+)")

_masks: dict[str, str] = {}


class Secrecy(IntEnum):
    """How likely a setting is to be a credential. All but `NONE` are redacted."""

    NONE = 0
    POSSIBLE = 1
    CERTAIN = 2


class Secret(str):
    """A string that is redacted when it is pickled."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        redacted_text = redact_urls(str(self))
        return str, (HIDDEN if redacted_text == self else redacted_text,)

    def __deepcopy__(self, memo: Any) -> Secret:
        return self


def split_name(name: object) -> list[str]:
    """Split a setting's name into lowercase words.

    >>> split_name("X-Api-Key"), split_name("authToken2"), split_name("APIKey")
    (['x', 'api', 'key'], ['auth', 'token'], ['api', 'key'])
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]


def classify_setting(name: object, value: object = "") -> Secrecy:
    """Classify the setting `name`, whose `value` may be a scalar or a collection."""
    if value is None or isinstance(value, bool):
        return Secrecy.NONE
    if isinstance(value, str) and _CREDENTIAL_VALUE.fullmatch(value):
        return Secrecy.CERTAIN
    *_, qualifier, noun = ["", "", *(word for word in split_name(name) if word not in _NAME_SUFFIXES)]
    if _SECRET_NOUN.fullmatch(noun):
        return Secrecy.CERTAIN
    is_number = isinstance(value, int | float)
    if noun not in ("key", "keys", "token", "tokens") or (is_number and noun == "tokens"):
        return Secrecy.NONE
    if _CREDENTIAL_QUALIFIER.fullmatch(qualifier):
        return Secrecy.CERTAIN
    if is_number or noun == "tokens" or _SETTING_QUALIFIER.fullmatch(qualifier):
        return Secrecy.NONE
    return Secrecy.CERTAIN if (qualifier, noun) == ("", "token") else Secrecy.POSSIBLE


def redact_urls(text: str) -> str:
    """Redact the user information and the secret query parameters of each URL in `text`."""
    text = _URL_USER.sub(HIDDEN, text)
    return _URL_PARAMETER.sub(lambda match: HIDDEN if classify_setting(match[1]) else match[0], text)


def redact_secrets(value: Any, is_secret: bool = False) -> Any:
    """Return a copy of the nested settings `value` with its secrets replaced. `is_secret` marks every scalar as one.

    >>> redact_secrets({"hub_token": "hf_x", "url": "http://me:p/w@host/v1", "max_tokens": 5})
    {'hub_token': '<hidden>', 'url': 'http://<hidden>@host/v1', 'max_tokens': 5}
    """
    if isinstance(value, Mapping):
        return {
            key: redact_secrets(item, is_secret or bool(classify_setting(key, item))) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_secrets(item, is_secret) for item in value]
    if value is not None and (is_secret or classify_setting("", value)):
        return HIDDEN
    return redact_urls(value) if isinstance(value, str) else value


def wrap_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `settings` in which each string that holds a secret is wrapped in a `Secret`."""

    def wrap_value(value: Any, is_secret: bool) -> Any:
        if type(value) is dict:
            return {
                key: wrap_value(item, is_secret or bool(classify_setting(key, item))) for key, item in value.items()
            }
        if type(value) in (list, tuple):
            return type(value)(wrap_value(item, is_secret) for item in value)
        return Secret(value) if type(value) is str and redact_secrets(value, is_secret) != value else value

    return wrap_value(dict(settings), False)


def find_secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Yield the credentials in nested settings, as text."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from find_secrets(item, is_secret or bool(classify_setting(key, item)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item, is_secret)
    elif value is not None and (is_secret or classify_setting("", value)):
        yield str(value).removeprefix("Bearer ")
    elif isinstance(value, str):
        yield from (user.partition(":")[2] or user for user in _URL_USER.findall(value))
        yield from (text for name, text in _URL_PARAMETER.findall(value) if classify_setting(name))


def register_mask(text: str, replacement: str = HIDDEN) -> None:
    """Make `mask_secrets` replace `text` for the rest of this process."""
    if len(text) >= MIN_MASKED_LENGTH:
        _masks[text] = replacement


def mask_secrets(message: str) -> str:
    """Redact URL credentials and registered values in a `message`, such as an error that a user's reward raised."""
    message = redact_urls(message)
    for text in sorted(_masks, key=len, reverse=True):
        message = message.replace(text, _masks[text])
    return message
