"""The README.md of an exported model. Every value that a user chose is inside a code span or a code block."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from rlmech.runs.export.scores import Score
from rlmech.runs.export.source import ExportSource
from rlmech.utils.logging import escape_control_characters
from rlmech.utils.secrets import redact_secrets

_USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

path = "DIRECTORY_OR_HUB_ID"
model = AutoModelForCausalLM.from_pretrained(path)
tokenizer = AutoTokenizer.from_pretrained(path)
{tokenize}
output = model.generate(**inputs, max_new_tokens=64, tokenizer=tokenizer)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_TOKENIZE_TEXT = 'inputs = tokenizer("What is 2 + 3?", return_tensors="pt")'
_TOKENIZE_MESSAGES = """\
messages = [{{"role": "user", "content": "What is 2 + 3?"}}]
template_kwargs = {template_kwargs!r}
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **template_kwargs)"""


def render_model_card(
    source: ExportSource, weights_description: str, scores: Sequence[Score], template_kwargs: Mapping[str, Any] | None
) -> str:
    """Return the model card of `source`, with the Hub's metadata.

    Args:
        source: The saved model.
        weights_description: Sentences on the dtype of the exported weights.
        scores: The scores of those weights.
        template_kwargs: The chat template's arguments, or None if the tokenizer has no template.
    """
    base_model, revision = source.find_base_model()
    is_local = Path(base_model).is_absolute() or Path(base_model).exists()
    metadata = ModelCardData(
        base_model=None if is_local else base_model,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["rlmech", "trl", "grpo"],
    )
    if is_local:
        base_description = f"the local model {format_code_span(Path(base_model).name)}"
    elif revision:
        base_description = f"{format_code_span(base_model)} at revision {format_code_span(revision)}"
    else:
        base_description = f"{format_code_span(base_model)}, whose revision the run did not record"
    method = "a LoRA adapter, which is merged into these weights" if source.is_adapter else "every weight"
    versions = source.run_config["provenance"]["versions"]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {format_code_span(Path(base_model).name)}, fine-tuned with rlmech",
        f"This is {base_description}, after step {source.step:d} of reinforcement learning. The run trained {method}.",
        weights_description,
        "## Usage",
        _format_usage(template_kwargs),
        "## Rewards",
        _format_table(["Name", "Type", "Weight"], map(_format_reward, redact_secrets(source.run_config["rewards"]))),
        "## Scores",
        *_format_scores(scores),
        "## Versions in training",
        ", ".join(format_code_span(f"{name} {version}") for name, version in versions.items()),
    ]
    return "\n\n".join(sections) + "\n"


def format_code_span(value: object) -> str:
    """Return Markdown that shows `value` as one line of text, also in a table cell.

    >>> print(format_code_span("a|`b`"))
    `` a\\|`b` ``
    """
    text = " ".join(escape_control_characters(str(value)).split())
    text = re.sub(r"(\\*)\|", r"\1\1\\|", text)  # some renderers take "\\|" for a backslash and the end of the cell
    delimiter = _create_delimiter(text, min_length=1)
    return f"{delimiter} {text} {delimiter}" if "`" in text or not text else f"`{text}`"


def _create_delimiter(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall(r"`+", text))])


def _format_usage(template_kwargs: Mapping[str, Any] | None) -> str:
    tokenize = _TOKENIZE_TEXT if template_kwargs is None else _TOKENIZE_MESSAGES.format(template_kwargs=template_kwargs)
    fence = _create_delimiter(tokenize, min_length=3)
    return f"{fence}python\n{_USAGE.format(tokenize=tokenize)}\n{fence}"


def _format_reward(reward: Mapping[str, Any]) -> list[str]:
    """Format only the name, type and weight. A reward's other options may be paths, URLs or private prompts."""
    return [format_code_span(value) for value in (reward["name"], Path(reward["type"]).name, reward["weight"])]


def _format_scores(scores: Sequence[Score]) -> list[str]:
    if not scores:
        return ["The run has no scores for this step."]
    rows = []
    for score in scores:
        value, interval = score.estimate
        value_text = "undefined" if value is None else f"{value:.1%}"
        interval_text = f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else ""
        problem_count_text = f"{score.problem_count:d}" if score.problem_count else ""
        rows.append([format_code_span(score.dataset), score.metric, value_text, interval_text, problem_count_text])
    return [
        "These scores were measured on the run's checkpoint, before it was exported.",
        _format_table(["Data", "Metric", "Value", "95% interval", "Problems"], rows),
    ]


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
