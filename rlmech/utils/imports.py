"""Imports the functions and classes that a config names by import path."""

import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from rlmech.errors import UserError


def import_callable(path: str, description: str) -> Callable[..., Any]:
    """Import `path`, which is `module:name` and may be in the working directory. Errors include `description`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        target = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {description}: {error}. Specify it as `module:name`, such as `my_module:my_function` for "
            "my_module.py in the working directory."
        ) from error
    if not callable(target):
        raise UserError(f"Cannot use {description}: it is not a function or class. Specify it as `module:name`.")
    return target
