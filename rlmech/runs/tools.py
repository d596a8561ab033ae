"""Imports and validates the tools, environments and rollout function that a config names."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema
from trl.chat_template_utils import add_response_schema, supports_tool_calling

from rlmech.config.run import Config
from rlmech.errors import UserError, suggest_closest_name
from rlmech.training.dataset import Rows
from rlmech.utils.hashing import hash_json
from rlmech.utils.imports import import_callable

Function = Callable[..., Any]


class ToolSet:
    """The objects that the keys `tools`, `environment` and `rollout_func` name. No environment is instantiated."""

    def __init__(self, config: Config) -> None:
        self.tools = [_import_callable(path, "tools") for path in config.tools or ()]
        names = [_build_schema(tool)["function"]["name"] for tool in self.tools]
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two of `tools` are named {duplicate!r}. The model calls a tool by its function's name.")
        self.environment_factory: Function | dict[str, Function] | None = None
        if isinstance(config.environment, dict):
            factories = {name: _import_environment(path) for name, path in config.environment.items()}
            self.environment_factory = factories or None
        elif config.environment:
            self.environment_factory = _import_environment(config.environment)
        self.rollout_func = _import_callable(config.rollout_func, "rollout_func") if config.rollout_func else None

    @property
    def has_tool_loop(self) -> bool:
        """Whether TRL parses the responses for tool calls, and executes them."""
        return bool(self.tools or self.environment_factory)

    def get_trainer_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `GRPOTrainer`."""
        names = ("tools", "environment_factory", "rollout_func")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def validate_inputs(self, tokenizer: PreTrainedTokenizerBase, rows: Rows) -> None:
        """Reject a `tokenizer` that cannot render and parse tool calls, and `rows` that cannot have tools."""
        if not self.has_tool_loop:
            return
        if not (tokenizer.chat_template and supports_tool_calling(tokenizer)):
            raise UserError("`tools` and `environment` need a model whose chat template supports tool calls.")
        if self.tools and not getattr(tokenizer, "response_template", None):
            try:
                add_response_schema(tokenizer)
            except ValueError as error:
                raise UserError(f"TRL cannot parse this model's tool calls: {error}") from error
        if any(isinstance(row["prompt"], str) for row in rows):
            raise UserError(
                "A row's `prompt` already has the chat template applied, so `tools` cannot be added to it. Pass "
                "prompts without the template."
            )
        if isinstance(self.environment_factory, dict):
            for row in rows:
                if not isinstance(name := row.get("environment"), str) or name not in self.environment_factory:
                    raise UserError(
                        f"A row's `environment` column is {name!r}, which is not a key of `environment`. "
                        + suggest_closest_name(str(name), self.environment_factory)
                    )


def hash_tool_schemas(tools: Iterable[Function]) -> str:
    """Return a hash of the JSON schemas of `tools`, which the chat template renders into each prompt."""
    return hash_json([_build_schema(tool) for tool in tools])


def _build_schema(tool: Function) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(
            f"The tool {getattr(tool, '__name__', tool)!r} needs type hints and a Google-style docstring with an "
            f"`Args:` entry for each parameter. ({error})"
        ) from error


def _import_environment(path: str) -> Function:
    factory = _import_callable(path, "environment")
    if isinstance(factory, type):  # the methods of another factory's result are known only once it is called
        methods = dict(inspect.getmembers(factory, inspect.isfunction))
        if "reset" not in methods:
            raise UserError(f"The environment {path!r} needs a method `reset(self, **row)`.")
        for name, method in methods.items():
            if name not in ("reset", "get_reward") and not name.startswith("_"):
                _build_schema(method)
    return factory


def _import_callable(path: str, key: str) -> Function:
    return import_callable(path, f"{path!r} for `{key}`")
