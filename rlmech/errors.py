"""The exception for invalid user input, and suggestions for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Invalid input. The message names the cause and the fix, and the CLI prints it without a traceback."""


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `valid_names` closest to `name`, or lists them if none is close.

    >>> suggest_closest_name("acuracy", ["accuracy", "format"])
    "Did you mean 'accuracy'?"
    """
    names = sorted(valid_names)
    if closest_names := get_close_matches(name.lower(), names, n=1, cutoff=0.6 if len(names) <= 12 else 0):
        return f"Did you mean {closest_names[0]!r}?"
    return f"Choose from: {', '.join(names)}."
