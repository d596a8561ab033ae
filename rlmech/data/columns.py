"""Maps rlmech's column names to a user's columns, and provides typed access to a row's values."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from rlmech.data.column_paths import MISSING, resolve_path
from rlmech.data.conversations import SERIALIZED_CONVERSATION, parse_conversation
from rlmech.data.values import RowError, TypedNumber, decode_cell, normalize_column_name, replace_lone_surrogates
from rlmech.errors import UserError, suggest_closest_name
from rlmech.text.prompts import Messages, Prompt

ALIASES = {
    "prompt": ("prompt", "problem", "question"),
    "answer": ("answer",),
    "response": ("response", "completion"),
    "steps": ("steps",),
    "messages": ("messages", "conversation"),
}
# Used in this order where a row has no alias. Other columns often accompany these, so they never cause a conflict.
FALLBACKS = {
    "answer": ("reward_model.ground_truth", "ground_truth"),  # verl and DAPO
    "messages": ("conversations",),  # ShareGPT
    "response": ("generations", "responses"),  # OpenR1 and verl, with a list of responses in each row
}
SPREADSHEET_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
BOOLEAN_SPELLINGS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)


class Columns:
    """Maps each of rlmech's column `names` to a column of a user's row, by its aliases or by `overrides`.

    `overrides` is the user's `columns` setting. Its values are column names, or dotted paths into nested columns.

    >>> Columns(["prompt", "answer"], {"answer": "gold"}).match_header("sums.csv", ["Question", "GOLD", "id"])
    {'prompt': 'Question', 'answer': 'GOLD'}
    """

    def __init__(self, names: Iterable[str], overrides: Mapping[str, str] | None = None) -> None:
        self.overrides = {
            normalize_column_name(name): normalize_column_name(column) for name, column in (overrides or {}).items()
        }
        overridden_keys = set(self.overrides.values())
        self.keys = {name: [key for key in ALIASES.get(name, [name]) if key not in overridden_keys] for name in names}
        for name, key in self.overrides.items():
            if name not in self.keys:
                raise UserError(
                    f"`columns` maps {name!r}, which is not an input column of this command. "
                    f"{suggest_closest_name(name, self.keys)}"
                )
            self.keys[name] = [key]
        if len(overridden_keys) < len(self.overrides):
            raise UserError("`columns` maps two names to one column. Map each name to a different column.")
        self.fallbacks = {
            name: [key for key in FALLBACKS[name] if key not in overridden_keys]
            for name in FALLBACKS
            if name in self.keys and name not in self.overrides
        }
        keys = {key for keys in [*self.keys.values(), *self.fallbacks.values()] for key in keys}
        self.expected_keys = keys | {key.partition(".")[0] for key in keys}

    def match_header(self, location: str, header: Iterable[str]) -> dict[str, str]:
        """Map each name to its column or dotted path. Paths resolve only if `header` is the row itself."""
        columns_by_key: dict[str, list[str]] = {}
        for column in header:
            columns_by_key.setdefault(normalize_column_name(column), []).append(column)

        def find_columns(key: str) -> list[str]:
            if "." in key and key not in columns_by_key and isinstance(header, Mapping):
                return [] if resolve_path(header, key) is MISSING else [key]
            return columns_by_key.get(key, [])

        matched_columns = {}
        for name, keys in self.keys.items():
            candidates = [column for key in keys for column in find_columns(key)]
            if len(candidates) > 1:
                are_distinct = len({*map(normalize_column_name, candidates)}) > 1
                suggestion = f", or choose with `columns` ({name}={candidates[0]})" if are_distinct else ""
                raise UserError(
                    f"{location}: both {candidates[0]!r} and {candidates[1]!r} could be the {name}. "
                    f"Rename one column{suggestion}."
                )
            if candidates:
                matched_columns[name] = candidates[0]
        for name, keys in self.fallbacks.items():
            is_provided = name in matched_columns or (
                name == "response" and ("messages" in matched_columns or "steps" in matched_columns)
            )
            if not is_provided and (candidates := [column for key in keys for column in find_columns(key)]):
                matched_columns[name] = candidates[0]
        return matched_columns

    def create_missing_column_error(self, source: str, name: str, header: Iterable[str]) -> UserError:
        """Return the error for a `source` whose `header` has no column for `name`."""
        actual_names = ", ".join(repr(column[:40]) for column in header)
        expected_names = " or ".join(map(repr, self.keys[name] or [name]))
        return UserError(
            f"{source} has no column {expected_names}; its columns are {actual_names}. "
            f"Rename one, or map it with `columns` ({name}=YOUR_COLUMN)."
        )


@dataclass(frozen=True)
class Record:
    """One row of a source, with typed accessors by rlmech's column names. Each raises `RowError` for a bad value."""

    location: str  # such as "sums.csv, line 3"
    values: dict[str, Any]  # the row as the user wrote it
    columns: dict[str, str]  # rlmech's name to the user's column, or to a dotted path

    def get_raw_value(self, name: str) -> Any:
        """Return the unconverted value of the column `name`, or None if it is absent."""
        return resolve_path(self.values, self.columns[name]) if name in self.columns else None

    def get_value(self, name: str) -> Any:
        """Return the value of the column `name`, or None if it is absent, blank or NaN."""
        value = self.get_raw_value(name)
        is_blank = not value.strip() if isinstance(value, str) else isinstance(value, float) and math.isnan(value)
        return None if is_blank else value

    def get_text(self, name: str) -> str | None:
        """Return the scalar in the column `name` as text. A number keeps its original spelling."""
        value = self.get_value(name)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        match value:
            case None | str():
                return value
            case TypedNumber():
                return value.text
            case float():
                return format(Decimal(repr(value)), "f")
            case int() | Decimal() | date():
                return str(value)
            case dict() if value:
                path = f"{self.columns[name]}.{next(iter(value))}"[:80]
                raise RowError(
                    self.location,
                    f"the {name} must be a string or a number. Map one field, as in {name}={path}",
                )
        raise RowError(self.location, f"the {name} must be a string or a number, not a {type(value).__name__}")

    def get_list(self, name: str) -> list[Any] | None:
        """Return the list in the column `name`. A table cell may serialize it as JSON or as a Python literal."""
        value = self.get_value(name)
        try:
            value = decode_cell(value, self.location) if isinstance(value, str) else value
        except json.JSONDecodeError as error:
            raise RowError(self.location, f"the {name} must be a list in valid JSON ({error.msg})") from None
        if value is not None and not isinstance(value, list):
            raise RowError(self.location, f"the {name} must be a list")
        return value

    def get_bool(self, name: str) -> bool | None:
        """Return the boolean in the column `name`, in any spelling of `BOOLEAN_SPELLINGS`."""
        if (text := self.get_text(name)) is None:
            return None
        if (flag := BOOLEAN_SPELLINGS.get(text.strip().lower())) is None:
            raise RowError(self.location, f"{name} must be true or false, not {text[:40]!r}")
        return flag

    def get_answer(self) -> str | None:
        """Return the gold answer, or None if it is blank or an exported spreadsheet error."""
        text = _unwrap_list(self.get_text("answer") or "")
        answer = strip_gsm8k_rationale(replace_lone_surrogates(text)).strip()
        return answer if answer and answer not in SPREADSHEET_ERRORS else None

    def get_prompt(self) -> Prompt:
        """Return the prompt column, or else the conversation without its final assistant turn.

        A final assistant turn in the prompt column is kept: it is a prefill, which the model continues.
        """
        name = "prompt" if "prompt" in self.columns else "messages"
        prompt = self._get_text_or_messages(name)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            conversation_keys = ALIASES["messages"] + FALLBACKS["messages"]
            is_conversation_column = normalize_column_name(self.columns[name]) in conversation_keys
            if name == "messages" or is_conversation_column or len(prompt) == 1 or not prompt[-1]["content"]:
                prompt = prompt[:-1]
        if not prompt:
            raise RowError(self.location, "the prompt is empty")
        return replace_lone_surrogates(prompt)

    def get_response(self) -> str:
        """Return the response column, or else the joined steps, or else the conversation's last assistant turn."""
        if "response" not in self.columns and (steps := self.get_list("steps")) is not None:
            if not all(isinstance(step, str) for step in steps):
                raise RowError(self.location, "every item of `steps` must be a string")
            return "\n\n".join(steps)
        response = self._get_text_or_messages("response" if "response" in self.columns else "messages")
        if isinstance(response, list):
            response = next((turn["content"] for turn in reversed(response) if turn["role"] == "assistant"), None)
        if response is None and isinstance(self.get_raw_value("response"), str):
            return ""  # an empty string is a valid response, unlike a missing value
        if response is None:
            raise RowError(self.location, "the response is missing")
        return response

    def get_messages(self, name: str = "messages") -> Messages:
        """Return the conversation in the column `name` as chat messages, or an empty list if the row has none."""
        return parse_conversation(self.get_list(name) or [], self.location, name, self.values.get("system"))

    def append_columns(self, added_values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Return the row followed by `added_values`, whose names get `prefix`. Reject a name that the row has."""
        new_values = {prefix + name: value for name, value in added_values.items()}
        new_keys = set(map(normalize_column_name, new_values))
        if collisions := [column for column in self.values if normalize_column_name(column) in new_keys]:
            raise UserError(
                f"{self.location}: the column {collisions[0]!r} would be overwritten. Rename it, or prefix the new "
                "columns with --prefix, as in --prefix new_."
            )
        return self.values | new_values

    def _get_text_or_messages(self, name: str) -> Prompt | None:
        value = self.get_value(name)
        is_serialized_conversation = isinstance(value, str) and SERIALIZED_CONVERSATION.match(value)
        if not (name == "messages" or isinstance(value, list) or is_serialized_conversation):
            return self.get_text(name)
        return self.get_messages(name) or None


def _unwrap_list(cell: str) -> str:
    """Return the item of a `cell` that holds a serialized list of one string, such as `["7"]`, or else `cell`."""
    if cell.startswith(('["', "['")):
        with suppress(json.JSONDecodeError, RowError):
            match decode_cell(cell, "answer"):
                case [str(item)]:
                    return item
    return cell


def strip_gsm8k_rationale(solution: str) -> str:
    """Return the text after `####` in a GSM8K-style `solution`, or any other text unchanged."""
    return solution.rpartition("####")[2]


def parse_columns(pairs: Iterable[str]) -> dict[str, str]:
    """Parse the NAME=COLUMN `pairs` of the `--columns` flag.

    >>> parse_columns(["prompt=my_q,answer=gold"])
    {'prompt': 'my_q', 'answer': 'gold'}
    """
    columns = {}
    for pair in (pair for text in pairs for pair in text.split(",")):
        name, _, column = pair.partition("=")
        if not column.strip():
            raise UserError(f"--columns takes NAME=YOUR_COLUMN, such as prompt=my_question, not {pair!r}.")
        columns[name] = column
    return columns
