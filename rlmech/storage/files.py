"""Readers for the files that rlmech stores. Each raises `DamagedFileError`, which names the file."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from jinja2 import TemplateSyntaxError
from safetensors import SafetensorError, safe_open

from rlmech.errors import UserError
from rlmech.storage.json_lines import decode_json_lines


class DamagedFileError(UserError):
    """A stored file is missing, truncated or not in its format."""

    def __init__(self, path: Path, cause: object) -> None:
        self.summary = f"{path} is damaged ({' '.join(str(cause).split())[:200]})"
        super().__init__(f"{self.summary}. Restore it from a copy, or create it again in a new output directory.")


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Convert an error from reading or interpreting the file `path` inside the block to `DamagedFileError`."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError, NotADirectoryError:
        raise DamagedFileError(path, "it is missing") from None
    except KeyError as error:
        raise DamagedFileError(path, f"it lacks {error}") from error
    except (ValueError, LookupError, TypeError, RuntimeError, SafetensorError, yaml.YAMLError) as error:
        raise DamagedFileError(path, error) from error


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    with convert_read_errors(path):
        return dict(json.loads(path.read_bytes()))


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file that holds one YAML mapping."""
    with convert_read_errors(path):
        return dict(yaml.safe_load(path.read_bytes()))


def read_json_lines(path: Path, *, appended: bool = False) -> Iterator[dict[str, Any]]:
    """Stream the objects of a JSON Lines file.

    Args:
        path: The file.
        appended: Whether it is written a line at a time. A crash may then leave an incomplete last line, which is
            skipped.
    """
    with convert_read_errors(path), path.open("rb") as file:
        lines = (line for line in file if line.endswith(b"\n") or not appended)
        for _, row in decode_json_lines(lines):
            yield row


def validate_file(path: Path) -> None:
    """Check that a file of a saved model or checkpoint is complete, without loading its tensors."""
    with convert_read_errors(path):
        if path.stat().st_size == 0:
            raise DamagedFileError(path, "it is empty")
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                pass
        elif path.suffix == ".jinja":
            _validate_template(path)
        elif path.suffix in (".pt", ".pth") and not zipfile.is_zipfile(path):
            raise DamagedFileError(path, "it is not a complete PyTorch archive")


def _validate_template(path: Path) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=path.read_text(encoding="utf-8"))  # no conversations: it only compiles
    except TemplateSyntaxError as error:
        raise DamagedFileError(path, error) from error
