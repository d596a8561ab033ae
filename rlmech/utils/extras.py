"""Checks for optional dependencies."""

from importlib.util import find_spec

from rlmech.errors import UserError


def require_extra(name: str) -> None:
    """Raise `UserError` unless the extra `name` is installed. An extra has the name of its package."""
    if not find_spec(name):
        raise UserError(
            f"This needs rlmech's `{name}` extra. Repeat the command that installed rlmech with [{name}] added; "
            f"in a clone, that is: pip install '.[{name}]'"
        )
