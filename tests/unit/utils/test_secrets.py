import copy
import pickle

import pytest

from rlmech.utils.secrets import redact_secrets, wrap_secrets


@pytest.mark.parametrize("name", ["token", "hub_token", "judge_key", "key", "apiKey", "X-Api-Key", "db_password"])
def test_redact_secrets_redacts_secret_settings(name):
    assert "DUMMY" not in str(redact_secrets({"rewards": [{name: "DUMMY"}]}))


@pytest.mark.parametrize("url_suffix", ["me:DUMMY@host/v1", "host?api-key=DUMMY&a=1", "host?a=1&X-Amz-Signature=DUMMY"])
def test_redact_secrets_redacts_url_credentials(url_suffix):
    assert "DUMMY" not in redact_secrets(f"https://{url_suffix}") and "host" in redact_secrets(f"https://{url_suffix}")


def test_redact_secrets_preserves_other_settings():
    settings = {"max_tokens": 5, "eos_token": "</s>", "monkey": "yes", "url": "http://host/a?b=c"}
    assert redact_secrets(settings) == settings


def test_wrap_secrets_preserves_values_and_redacts_on_pickling():
    settings = {"hub_token": "DUMMY", "loading": {"token": "DUMMY"}, "url": "http://me:DUMMY@host", "name": "kept"}
    assert copy.deepcopy(wrap_secrets(settings)) == settings
    assert pickle.loads(pickle.dumps(wrap_secrets(settings))) == redact_secrets(settings)


@pytest.mark.parametrize("name", ["authToken", "api_keys", "auth", "credentials", "OPENAI_API_KEY", "passphrase"])
@pytest.mark.parametrize("value", ["9911223344", 9911223344, ["9911223344"], {"user": "9911223344"}])
def test_redact_secrets_redacts_values_of_any_type(name, value):
    assert "9911223344" not in str(redact_secrets({name: value}))


def test_redact_secrets_preserves_non_credential_tokens_and_keys():
    settings = {"target_token": "a", "answer_key": "gold", "stop_tokens": ["x"], "use_auth": True, "yes_token": 7}
    assert redact_secrets(settings) == settings


def test_redact_secrets_redacts_url_password_with_reserved_characters():
    assert redact_secrets("http://me:a/b#c?d@e@host/v1") == "http://<hidden>@host/v1"
