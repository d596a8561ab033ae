"""Renders HTML pages. A page is one file that makes no request, and every template value is escaped."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rlmech.storage.atomic import write_text
from rlmech.text.prompts import Prompt, get_prompt_text

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def render_page(
    template_name: str, output_path: Path, title: str, script_names: Sequence[str] = (), **values: Any
) -> None:
    """Render a template and write it to `output_path`.

    Args:
        template_name: A file in `TEMPLATE_DIRECTORY`.
        output_path: The .html file to write.
        title: The page's title and heading.
        script_names: JavaScript files in `TEMPLATE_DIRECTORY` to inline. The Content Security Policy allows no other.
        values: The template's variables.
    """
    script = "\n".join((TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8") for name in script_names)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = Environment(loader=FileSystemLoader(TEMPLATE_DIRECTORY), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.get_template(template_name)
    write_text(output_path, template.render(title=title, script=script, script_hash=script_hash, **values))


def get_question_text(prompt: Prompt) -> str:
    """Return the last message of `prompt`, without the system message and the few-shot examples."""
    return prompt if isinstance(prompt, str) else get_prompt_text(prompt[-1:])
