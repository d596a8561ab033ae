"""Composition of a config's values from its YAML file, the files that it extends, and `KEY=VALUE` overrides."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from rlmech.config.interpolation import (
    Reference,
    escape_values,
    get_unresolved_values,
    resolve_values,
    validate_interpolation_count,
)
from rlmech.config.yaml_syntax import MAX_CHARACTER_COUNT, MAX_DEPTH, validate_depth, validate_yaml
from rlmech.errors import UserError, suggest_closest_name

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_WHEEL_RECIPES = _PACKAGE_DIRECTORY / "configs"
RECIPES_DIRECTORY = _WHEEL_RECIPES if _WHEEL_RECIPES.is_dir() else _PACKAGE_DIRECTORY.parent / "configs"


class ComposedConfig(NamedTuple):
    """A config's resolved values, before validation."""

    values: dict[str, Any]
    references: dict[str, Reference]  # by dotted key
    parent_output_directory: str | None  # the `trainer.output_dir` that format 1 would have inherited


def compose_config(source: str | Path, overrides: Sequence[str], keys: Sequence[str] | None = None) -> ComposedConfig:
    """Merge a config's layers and overrides, and resolve its interpolations.

    Args:
        source: A YAML file, or the name of a packaged recipe.
        overrides: `KEY=VALUE` strings, which are applied in order.
        keys: The dotted keys that must be resolvable, or None for all.
    """
    path = _find_config_file(str(source), Path())
    with _translate_errors(source):
        *parent_layers, layer = _read_layers(path)
        merged = _merge_layers(*parent_layers)
        parent_directory = None
        if isinstance(merged.get("trainer"), dict):
            parent_directory = merged["trainer"].pop("output_dir", None)
        merged = _merge_layers(merged, layer)
        for override in overrides:
            merged = _merge_layers(merged, _parse_override(override, merged))

        if merged.get("trainer") is None:
            merged["trainer"] = {}
        if isinstance(merged["trainer"], dict) and merged["trainer"].get("output_dir") is None:
            merged["trainer"]["output_dir"] = escape_values(f"runs/{path.stem}")
        else:
            parent_directory = None
        merged["rewards"] = _drop_removed_rewards(merged.get("rewards", {}))

        values, references = resolve_values(merged, keys)
        if parent_directory is not None:
            parent_trainer = merged["trainer"] | {"output_dir": parent_directory}
            parent_values, _ = resolve_values(merged | {"trainer": parent_trainer}, keys=())
            parent_directory = parent_values["trainer"]["output_dir"]
    values["rewards"] = [_create_reward_entry(name, entry) for name, entry in values["rewards"].items()]
    return ComposedConfig(values, references, parent_directory)


def is_rlfr_config(source: str | Path) -> bool:
    """Return whether the config `source`, or one that it extends, has an `rlfr:` section."""
    with _translate_errors(source):
        layers = _read_layers(_find_config_file(str(source), Path()))
    return any("rlfr" in layer for layer in layers)


@contextmanager
def _translate_errors(source: str | Path) -> Iterator[None]:
    """Raise the errors of PyYAML and OmegaConf as `UserError`s that name `source`."""
    try:
        yield
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a secret
        location = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Cannot read the config {source}: {error.problem}{location}.") from None
    except GrammarParseError as error:
        raise UserError(
            f"`{error.full_key}` in {source} has an invalid interpolation. Write a literal `${{` as `\\${{`, in single "
            "quotes."
        ) from None
    except UserError:
        raise
    except (OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read the config {source}: {' '.join(str(error).split())[:300]}") from error


def _merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge mappings key by key. Nothing is resolved here, so an interpolation cannot expand beyond the limits."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict):
                merged[key] = _merge_layers(merged[key] if isinstance(merged.get(key), dict) else {}, value)
            elif value != "???" or key not in merged:
                merged[key] = value
    return merged


def _find_config_file(name: str, directory: Path) -> Path:
    for path in (directory / Path(name).expanduser(), RECIPES_DIRECTORY / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    recipes = [path.stem for path in RECIPES_DIRECTORY.glob("*.yaml")]
    raise UserError(f"{name!r} is neither a config file nor a recipe. {suggest_closest_name(name, recipes)}")


def _read_layers(path: Path, descendants: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """Return the settings of the configs that `path` extends, outermost first, and then its own."""
    if path in descendants:
        raise UserError(f"{path} extends itself, directly or through another config.")
    if len(descendants) >= MAX_DEPTH:
        raise UserError(
            f"`extends` in {descendants[0]} has an inheritance chain longer than the limit of {MAX_DEPTH} files."
        )
    layer = _read_file(path)
    _convert_rewards_to_mapping(layer)
    if "extends" not in layer:
        return [layer]
    values, _ = resolve_values(layer, keys=["extends"])
    del layer["extends"]
    if not values["extends"]:
        return [layer]
    parent_path = _find_config_file(str(values["extends"]), path.parent)
    return [*_read_layers(parent_path, (*descendants, path)), layer]


def _read_file(path: Path) -> dict[str, Any]:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_CHARACTER_COUNT + 1)
    if len(text) > MAX_CHARACTER_COUNT:
        raise UserError(f"{path} is longer than a config's limit of {MAX_CHARACTER_COUNT:,} characters.")
    is_format_1 = bool(re.search(r"^provenance:\n  format: 1$", text, re.MULTILINE))  # its strings are all literal
    validate_yaml(text, validate_escapes=not is_format_1)
    layer = yaml.load(text, yaml.CSafeLoader)
    if not isinstance(layer, dict) or not layer:
        raise UserError(f"{path} has no settings. A config is a YAML mapping with keys such as `model:` and `data:`.")
    if is_format_1:
        layer = escape_values(layer)
    else:
        validate_interpolation_count(layer)
        layer = get_unresolved_values(OmegaConf.create(text, max_yaml_expanded_nodes=None))
    layer.pop("provenance", None)  # so that a run's saved config.yaml can be run again
    return layer


def _parse_override(override: str, config: Mapping[str, Any]) -> dict[str, Any]:
    key, separator, text = override.partition("=")
    if not (key and separator):
        raise UserError(f"Cannot parse the override {override!r}. Write it as KEY=VALUE, such as trainer.max_steps=10.")
    validate_depth(key.count(".") + key.count("["), key)
    with _translate_errors(f"override of `{key}`"):
        validate_yaml(text, key)
        validate_interpolation_count({key: text})
        layer: Any = get_unresolved_values(OmegaConf.from_dotlist([override]))
    if key == "rewards":
        _convert_rewards_to_mapping(layer)
    elif key.startswith("rewards."):
        ((name, entry),) = layer["rewards"].items()
        names = list(config.get("rewards", {}))
        if name not in names and not (isinstance(entry, dict) and "type" in entry):
            raise UserError(f"The config has no reward named {name!r}. {suggest_closest_name(name, names)}")
    return layer


def _convert_rewards_to_mapping(layer: dict[str, Any]) -> None:
    """Replace the list `layer["rewards"]` with a mapping by name, so that rewards merge by name."""
    if "rewards" not in layer:
        return
    entries = layer["rewards"]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError("`rewards` must be a list of mappings, such as `- type: accuracy`.")
    entries_by_name = {}
    for entry in entries:
        default_name = str(entry.get("type", "")).replace(":", ".").rpartition(".")[2]
        name = str(entry.pop("name", None) or default_name)
        if not name:
            raise UserError(f"A reward needs a `type`, such as `- type: accuracy`. This one has only {list(entry)}.")
        if name in entries_by_name:
            raise UserError(f"Two rewards are named {name!r}. Give one of them another `name`.")
        entries_by_name[name] = entry
    layer["rewards"] = entries_by_name


def _drop_removed_rewards(entries_by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that are neither null nor marked with `remove`, and delete their `remove` keys."""
    remaining_entries = {}
    for name, entry in entries_by_name.items():
        # An entry without a `type` removes nothing. It stays, so that `_create_reward_entry` rejects it.
        is_removed = isinstance(entry, dict) and entry.pop("remove", False) and "type" in entry
        if entry is not None and not is_removed:
            remaining_entries[name] = entry
    return remaining_entries


def _create_reward_entry(name: str, entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise UserError(f"The reward {name!r} has no `type`, and the config inherits no reward of that name.")
    return {"name": name, **entry}
