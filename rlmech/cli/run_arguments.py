"""The arguments of the commands that take a config and its overrides."""

import sys
from typing import Annotated, Any

from typer import Argument, Option, TyperException
from typer.core import TyperCommand

from rlmech.errors import UserError
from rlmech.utils.logging import escape_control_characters
from rlmech.utils.secrets import mask_secrets

ConfigArgument = Annotated[str, Argument(help="A YAML file, or the name of a recipe in `configs/`.")]
OverridesArgument = Annotated[list[str] | None, Argument(help="KEY=VALUE, such as `trainer.max_steps=10`.")]
BackendOption = Annotated[
    str | None, Option(metavar="auto|packed|transformers", help="How the model runs. It overrides the key `backend`.")
]
DryRunOption = Annotated[
    bool, Option("--dry-run", help="Check the config, data, backend and signals without the weights.")
]
DevicesOption = Annotated[int | None, Option(min=1, help="With `--dry-run`, estimate for this number of GPUs.")]


class ConfigCommand(TyperCommand):
    """A command whose error for an unknown flag suggests the equivalent `KEY=VALUE` override."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except TyperException as error:
            # Only the error for an unknown flag has `possibilities`, which lists the similar known flags.
            if hasattr(error, "possibilities"):
                key = _infer_config_key(error.option_name)  # type: ignore[attr-defined]
                is_misspelled_flag = error.possibilities and key.startswith("trainer.")
                if not is_misspelled_flag:
                    error.message += f". Set a config key with an override, such as {key}=VALUE."
            raise


def _infer_config_key(flag: str) -> str:
    """Return the dotted config key that most closely matches the unknown `flag`.

    >>> _infer_config_key("--max-steps"), _infer_config_key("--holdout"), _infer_config_key("--lora.r")
    ('trainer.max_steps', 'data.holdout', 'lora.r')
    """
    from rlmech.config.run import Config, DataConfig

    key = flag.lstrip("-").replace("-", "_")
    if not key.isidentifier():
        return key if all(part.isidentifier() for part in key.split(".")) else "KEY"
    if key in Config.model_fields:
        return key
    return f"data.{key}" if key in DataConfig.model_fields else f"trainer.{key}"


def add_backend_override(overrides: list[str] | None, backend: str | None) -> list[str]:
    """Return `overrides`, followed by the override that is equivalent to `--backend`."""
    return [*(overrides or ()), *([f"backend={backend}"] if backend is not None else [])]


def print_dry_run(text: str) -> None:
    """Print a dry run's output. Its comments may quote a library's error, so they are masked as errors are."""
    for line in text.removesuffix("\n").split("\n"):
        print(escape_control_characters(mask_secrets(line)) if line.startswith("#") else line)


def prepare_training_command(dry_run: bool, devices: int | None) -> None:
    """Reject `devices` without `dry_run`, and remove the arguments from `sys.argv`."""
    if devices and not dry_run:
        raise UserError(f"--devices {devices} requires --dry-run. To train on several GPUs, use `accelerate launch`.")
    del sys.argv[1:]  # trackers record the command line, and an override may hold a secret
