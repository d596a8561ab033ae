"""Log records and progress bars, which only the main rank emits, on standard error.

A record is plain text: it is never interpreted as markup, its secrets are masked and its control characters escaped.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from rlmech.utils.secrets import mask_secrets

_LOG_LEVEL_VARIABLE = "_RLMECH_LOG_LEVEL"  # passes the level to child processes

IS_MAIN_RANK = os.environ.get("RANK", "0") == "0"
console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not IS_MAIN_RANK)


def escape_control_characters(text: str) -> str:
    r"""Replace the control characters in `text`, except tabs and newlines, with their escape sequences.

    >>> print(escape_control_characters("\x1b[2Jhello"))
    \x1b[2Jhello
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class _SanitizingFormatter(logging.Formatter):
    """Masks secrets and escapes control characters in a record's message and traceback."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(mask_secrets(super().format(record)))


class _ConsoleHandler(logging.Handler):
    """Prints records above the progress bars. rich's `RichHandler` would break long paths and commands across lines."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.print(self.format(record), style=style, soft_wrap=True)


_console_handler = _ConsoleHandler()
_console_handler.setFormatter(_SanitizingFormatter())
_package_logger = logging.getLogger("rlmech")
_package_logger.addHandler(_console_handler)
_package_logger.propagate = False


def get_logger(name: str) -> logging.Logger:
    """Return the logger of the module `name`. A script's logger is a child of rlmech's, so it has the same handlers."""
    return _package_logger.getChild(name.removeprefix("rlmech."))


def set_log_level(level: int) -> None:
    """Print the records of `level` and above. Above `logging.INFO`, progress bars are hidden too."""
    _console_handler.setLevel(level)
    _package_logger.setLevel(min(level, logging.INFO))  # a log file still receives INFO records
    os.environ[_LOG_LEVEL_VARIABLE] = str(level)


set_log_level(int(os.environ.get(_LOG_LEVEL_VARIABLE, logging.INFO)))


def is_verbose() -> bool:
    """Return whether `logging.DEBUG` records are printed."""
    return _package_logger.isEnabledFor(logging.DEBUG)


@contextmanager
def log_to_file(path: str | Path) -> Iterator[None]:
    """Append the main rank's records to `path` within this context, with the traceback of an exception that ends it.

    Args:
        path: The log file, in a directory that exists.
    """
    if not IS_MAIN_RANK:
        yield
        return
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_SanitizingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    _package_logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        # The caller reports the exception on the console, so only the file receives this record.
        exception_info = (type(error), error, error.__traceback__)
        handler.handle(logging.LogRecord("rlmech", logging.ERROR, "", 0, "The run failed.", (), exception_info))
        raise
    finally:
        _package_logger.removeHandler(handler)
        with suppress(OSError):  # on a full disk, the failed flush would replace the run's own exception
            handler.close()


def create_progress_bar() -> Progress:
    """Create a progress display on the logging console, which `set_log_level` can hide."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
        refresh_per_second=1,
        speed_estimate_period=3600,  # a training step can take minutes
        disable=_console_handler.level > logging.INFO,
    )
