"""Detects the config changes that prevent resuming a run, with hashes in place of secrets and file contents."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlmech.config.interpolation import escape_values, iterate_values, join_key
from rlmech.config.run import Config, index_by_key, index_rewards_by_name, replace_by_key
from rlmech.utils.dicts import diff_dicts, flatten_dict
from rlmech.utils.secrets import HIDDEN, Secrecy, classify_setting, redact_secrets, split_name

# Settings that do not change what a step computes. The model, the data and the batch are compared by content, under
# `provenance`.
_MUTABLE_KEY_PATTERN = re.compile(
    r"model$|backend$|data\.(sources\..+\.)?source$|eval\b"
    r"|provenance\.(kind|versions|format|base_model|revision|.*_hashes|format_1_rules)"
    r"|trainer\.(max_steps|num_train_epochs|output_dir|log|save_|report_to|run_name|project|disable_tqdm|hub_"
    r"|use_cpu|ddp_|vllm_server_|vllm_gpu_memory|vllm_group_port|vllm_max_model_length|vllm_enable_sleep_mode"
    r"|ds3_gather|activation_checkpointing|gradient_checkpointing|model_init_kwargs(\.(cache_dir|token))?$"
    r"|per_device_train_batch_size|gradient_accumulation_steps|steps_per_generation)"
)
MIN_CREDENTIAL_LENGTH = 16  # a shorter `*_key` or `*_token` value of unknown purpose is treated as a setting
_OUTPUT_WORDS = {"log", "logs", "logfile", "cache", "out", "output", "save", "tmp", "temp", "work", "scratch"}
_DIRECTORY_WORDS = {"path", "dir", "directory", "folder", "model"}


def hash_unsaved_values(config: Config, values: Mapping[str, Any]) -> dict[str, str | None]:
    """Hash each of `values`, a dump of `config`, that is saved as a reference or redacted, by dotted key.

    A credential maps to None: it may be rotated, and nothing derived from it is stored.
    """
    actual = index_by_key(values)
    redacted = index_by_key(redact_secrets(values))
    hashes: dict[str, str | None] = {}
    for key, reference in config.get_references().items():
        is_unredacted_credential = reference.is_credential and redacted.get(key) == actual.get(key)
        is_credential = is_unredacted_credential or redacted.get(key) == HIDDEN
        hashes[key] = None if is_credential else _hash_value(key, actual.get(key))
    for path, value in iterate_values(index_rewards_by_name(values)):
        is_short_text = isinstance(value, str) and len(value) < MIN_CREDENTIAL_LENGTH
        if is_short_text and classify_setting(path[-1], value) is Secrecy.POSSIBLE:
            hashes.setdefault(join_key(path), _hash_value(join_key(path), value))
    return hashes


def _hash_value(key: str, value: Any) -> str:
    """Hash `value` with scrypt, salted with `key`, in case it is a credential under an ordinary name."""
    text = json.dumps(redact_secrets(value), sort_keys=True)
    return hashlib.scrypt(text.encode(), salt=key.encode(), n=2**14, r=8, p=1, dklen=8).hex()


def hash_reward_files(values: Mapping[str, Any]) -> dict[str, str]:
    """Hash the files and directories that the rewards' options name as inputs, by dotted key."""
    output_directory = Path(values["trainer"]["output_dir"]).resolve()
    hashes = {}
    for entry in redact_secrets(values["rewards"]):
        options = {} if "digest" in entry else {key: entry[key] for key in entry if key not in ("name", "type")}
        for path, value in iterate_values(options):
            words = [word for name in path for word in split_name(name)]
            if not isinstance(value, str) or _OUTPUT_WORDS.intersection(words) or _is_credential_file_option(words):
                continue
            may_be_directory = "/" in value or bool(_DIRECTORY_WORDS.intersection(words))
            if file_hash := _hash_input_path(value, may_be_directory, output_directory):
                hashes[join_key(("rewards", entry["name"], *path))] = file_hash
    return hashes


def _is_credential_file_option(words: list[str]) -> bool:
    return classify_setting("_".join(words[:-1])) is Secrecy.CERTAIN or words[:-1] in (["key"], ["env"])


def _hash_input_path(value: str, may_be_directory: bool, output_directory: Path) -> str | None:
    try:
        path = Path(value).expanduser().resolve()
    except OSError, ValueError, RuntimeError:  # the option is text, and not a path
        return None
    if (
        path.is_relative_to(output_directory)
        or output_directory.is_relative_to(path)
        or Path.cwd().is_relative_to(path)
    ):
        return None
    if path.is_file():
        files = [path]
    elif may_be_directory and path.is_dir():
        files = sorted(file for file in path.glob("[!.]*") if file.is_file())
    else:
        return None
    digest = hashlib.sha256()
    for file_path in files:
        with file_path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def describe_changes(saved: Mapping[str, Any], config: Config, values: Mapping[str, Any]) -> list[str]:
    """Describe each change that keeps `config` from resuming the run whose config.yaml holds `saved`.

    Args:
        saved: The content of config.yaml.
        config: The config to run.
        values: Its resolved values. `provenance` and the rewards' files are compared only if it has `provenance`.
    """
    provenance = saved["provenance"]
    old = {key: value for key, value in saved.items() if key != "provenance"}
    new = {key: value for key, value in values.items() if key != "provenance"}
    if provenance["format"] == 1:
        old = escape_values(redact_secrets(old))
    exported = config.export_values(new)
    value_hashes = provenance.get("value_hashes", {})
    file_hashes = provenance.get("file_hashes", {})
    changes = list(_describe_hashed_value_changes(value_hashes, new))
    saved_backend = provenance.get("backend", "packed")  # the only one before runs recorded it
    if config.backend not in ("auto", saved_backend):
        changes.append(f"the backend was {saved_backend!r}, now {config.backend!r}")
    if "provenance" in values:
        changes += _describe_file_changes(file_hashes, values["provenance"]["file_hashes"], exported)

    # A hashed key has been compared above. In particular, a file may move.
    placeholders = dict.fromkeys([*_find_unverifiable_keys(old, provenance["format"]), *value_hashes, *file_hashes])
    old = replace_by_key(old, placeholders)
    new = replace_by_key(escape_values(redact_secrets(new)), placeholders)
    exported = replace_by_key(exported, placeholders)
    if "provenance" in values:
        old["provenance"] = {"backend": values["provenance"].get("backend")} | provenance
        new["provenance"] = values["provenance"]
    exported_values = flatten_dict(index_rewards_by_name(exported))
    for key, (old_value, new_value) in _diff_configs(old, new).items():
        if not _MUTABLE_KEY_PATTERN.match(key):
            printable_value = new_value if key == "rewards" else exported_values.get(key, new_value)
            changes.append(f"{_describe_key(key)} was {old_value!r}, now {printable_value!r}")
    return changes


def _describe_hashed_value_changes(saved_hashes: Mapping[str, str | None], values: Mapping[str, Any]) -> Iterator[str]:
    values_by_key = index_by_key(values)
    for key, saved_hash in saved_hashes.items():
        is_compared = saved_hash and not _MUTABLE_KEY_PATTERN.match(key)
        if is_compared and _hash_value(key, values_by_key.get(key)) != saved_hash:
            yield f"{key} has another value than at the start of the run"


def _describe_file_changes(
    saved_hashes: Mapping[str, str], current_hashes: Mapping[str, str], exported_values: Mapping[str, Any]
) -> Iterator[str]:
    paths_by_key = index_by_key(exported_values)
    for key, saved_hash in saved_hashes.items():
        if current_hashes.get(key) != saved_hash:
            yield f"the file that {key} names ({paths_by_key.get(key)!r}) has changed or is missing"


def _find_unverifiable_keys(saved: Mapping[str, Any], format_number: int) -> Iterator[str]:
    for entry in saved.get("rewards", []):
        if entry.get("digest"):  # the digest identifies the content, so the directory may move
            yield from (f"rewards.{entry['name']}.{option}" for option in ("path", "probes"))
    if format_number == 1:  # format 1 also redacted settings such as `target_token`
        yield from (key for key, value in index_by_key(saved).items() if value == HIDDEN)


def _diff_configs(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Map each changed key to its old and new value. Added or removed rewards are one change, under `rewards`."""
    old = index_rewards_by_name(old)
    new = index_rewards_by_name(new)
    if old["rewards"].keys() != new["rewards"].keys():
        old = {**old, "rewards": list(old["rewards"])}
        new = {**new, "rewards": list(new["rewards"])}
    return diff_dicts(flatten_dict(old), flatten_dict(new))


def _describe_key(key: str) -> str:
    return f"the {key.removeprefix('provenance.').replace('_', ' ')}" if key.startswith("provenance.") else key
