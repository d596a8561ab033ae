"""The URL and API key of an OpenAI-compatible server."""

from urllib.parse import urlsplit

from rlmech.errors import UserError

API_KEY_VARIABLE = "RLMECH_API_KEY"


def strip_url_credentials(url: str) -> str:
    """Return a server's base `url` without its credentials, or raise a `UserError` if it is not an HTTP URL.

    >>> strip_url_credentials("http://me:secret@localhost:8000?key=secret")
    'http://localhost:8000/v1'
    """
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError("The server URL must be an HTTP or HTTPS base URL, such as http://localhost:8000/v1.")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/') or '/v1'}"
