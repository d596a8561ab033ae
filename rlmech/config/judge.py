"""The `rlfr.judge` section of a config."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator

from rlmech.config.server import API_KEY_VARIABLE, strip_url_credentials
from rlmech.utils.secrets import redact_secrets


class JudgeConfig(BaseModel):
    """An LLM judge's server. A dump has no credentials, so create a `Judge` from the loaded config."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)

    url: str = Field(repr=False, description="The URL of an OpenAI-compatible server.")
    model: str = Field(min_length=1, description="The judge model's name on that server.")
    concurrency: int = Field(default=8, ge=1, description="The maximum number of concurrent requests from each rank.")
    retries: int = Field(default=5, ge=0, description="The maximum number of retries of a failed request.")
    timeout: float = Field(default=600, gt=0, description="The timeout of one request, in seconds.")
    key_variable: str = Field(default=API_KEY_VARIABLE, description="The environment variable that holds the API key.")
    options: dict[str, Any] = Field(
        default={}, repr=False, description="Fields that are added to each request, such as `web_search_options`."
    )

    @property
    def cache_key_options(self) -> dict[str, Any]:
        """The `options` that can change a complete response, which excludes token limits, without their secrets."""
        token_limits = ("max_tokens", "max_completion_tokens")
        return redact_secrets({name: value for name, value in self.options.items() if name not in token_limits})

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        strip_url_credentials(url)
        return url

    @field_validator("key_variable")
    @classmethod
    def _validate_variable_name(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError(
                f"Expected the name of the environment variable that contains the API key, such as {API_KEY_VARIABLE}"
            )
        return name

    @field_validator("options")
    @classmethod
    def _reject_reserved_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        reserved_names = sorted(options.keys() & {"model", "messages", "stream"})
        if reserved_names:
            raise ValueError(f"The request field {reserved_names[0]!r} is reserved, because rlmech sets it")
        return options

    @field_serializer("url", "options")
    def _remove_credentials(self, value: str | dict[str, Any]) -> Any:
        return strip_url_credentials(value) if isinstance(value, str) else redact_secrets(value)
