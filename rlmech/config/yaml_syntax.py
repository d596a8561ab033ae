"""Validation of a YAML config's size limits and quoting before it is loaded, and its serialization."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from rlmech.errors import UserError

MAX_DEPTH = 32
MAX_VALUE_COUNT = 10_000
MAX_CHARACTER_COUNT = 1_000_000

# "\n" and "\t" before a word are usually meant as a newline and a tab, so only known commands count for those two.
_N_COMMANDS = (
    r"e(?!\.g)|eq|eg|eg(thin|med|thick)space|u|i|ot|otin|otag|abla|atural|atnums|ew(line|page|command|theorem)|exists"
    r"|(less|gtr|leq|geq|leqslant|geqslant|leqq|geqq|mid|shortmid|parallel|sim|cong|equiv|prec|preceq|succ|succeq)"
    r"|su[bp]set(eqq?)?|([lL]eft|[rR]ight|[lL]eftright|[ew])arrow|[vV][dD]ash|triangle[a-z]*"
    r"|o(indent|limits|number|break|rm|rmalsize|rmalfont)|icefrac|um"
)
_T_COMMANDS = (
    r"imes|ext[a-z]*|heta|hetasym|au|an|anh|ag|o|op|t|frac|binom|ilde|iny|riangle[a-z]*|herefore|hick(sim|approx|space)"
    r"|hinspace|wohead[a-z]*|r|race|ensor|itle|oday"
)
_ESCAPE = re.compile(
    rf"\\(?P<command>(?:n(?:{_N_COMMANDS})|t(?:{_T_COMMANDS}))(?![A-Za-z]))"
    r"|\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[nt0\"/\\\s]|[abefvrLNP](?![A-Za-z]))"
    r"|\\(?P<invalid>[A-Za-z]+|.)"
)


@dataclass
class ExpandedSize:
    """The value count and the character count of a config after aliases and interpolations are expanded."""

    value_count: int = 0
    character_count: int = 0

    def add_values(self, value_count: int, character_count: int, key: str) -> None:
        """Count the value at `key`, and reject it if the config then exceeds a limit."""
        self.value_count += value_count
        self.character_count += character_count
        if self.value_count > MAX_VALUE_COUNT or self.character_count > MAX_CHARACTER_COUNT:
            raise UserError(
                f"At `{key}`, the config expands beyond its limit of {MAX_VALUE_COUNT:,} keys and values or "
                f"{MAX_CHARACTER_COUNT:,} characters. Use fewer aliases and interpolations, or move data to a file."
            )


def validate_depth(depth: int, key: str) -> None:
    """Reject a value at `key` that is nested in more than `MAX_DEPTH` collections."""
    if depth > MAX_DEPTH:
        raise UserError(f"`{key[:80]}` is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


class _NodeSize(NamedTuple):
    """The expanded size of a YAML node. A scalar's `height` is 0, and a collection's is 1 more than its children's."""

    value_count: int = 1
    character_count: int = 0
    height: int = 0


@dataclass(kw_only=True)
class _OpenCollection:
    """A mapping or sequence whose end the parser has not reached."""

    key: str
    is_mapping: bool
    anchor: str | None
    initial_size: ExpandedSize
    child_count: int = 0
    child_name: str = ""
    height: int = 1

    def get_child_key(self) -> str:
        return f"{self.key}.{self.child_name if self.is_mapping else self.child_count}".strip(".")

    def compute_size(self, total_size: ExpandedSize) -> _NodeSize:
        value_count = total_size.value_count - self.initial_size.value_count
        character_count = total_size.character_count - self.initial_size.character_count
        return _NodeSize(value_count, character_count, self.height)


def validate_yaml(text: str, root_key: str = "", *, validate_escapes: bool = True) -> None:
    """Reject YAML `text` that exceeds a limit, or whose double quotes corrupt a LaTeX command.

    It reads parser events, so nothing is expanded and nothing recurses.

    Args:
        text: A config file, or an override's value.
        root_key: The override's key.
        validate_escapes: False for text that a YAML emitter wrote.
    """
    # Without its escapes the text has the same offsets, and an invalid escape does not stop the parser before its key.
    parsable_text = re.sub(r"\\(.)", lambda match: match[0] if match[1] in '"\\' else f"_{match[1]}", text)
    total_size = ExpandedSize()
    stack: list[_OpenCollection] = []
    anchor_sizes: dict[str | None, _NodeSize] = {}
    for event in yaml.parse(re.sub(r"(?<=\S)\t", " ", parsable_text), yaml.SafeLoader):
        key = stack[-1].get_child_key() if stack else root_key
        if isinstance(event, yaml.CollectionStartEvent):
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            initial_size = copy(total_size)
            stack.append(
                _OpenCollection(key=key, is_mapping=is_mapping, anchor=event.anchor, initial_size=initial_size)
            )
            total_size.add_values(1, 0, key)
            validate_depth(len(stack), key)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            collection = stack.pop()
            node_size = collection.compute_size(total_size)
            anchor_sizes[collection.anchor] = node_size
        elif isinstance(event, yaml.AliasEvent):
            node_size = anchor_sizes.get(event.anchor, _NodeSize())
            total_size.add_values(node_size.value_count, node_size.character_count, key)
            validate_depth(len(stack) + node_size.height, key)
        elif isinstance(event, yaml.ScalarEvent):
            node_size = _NodeSize(character_count=len(event.value))
            anchor_sizes[event.anchor] = node_size
            total_size.add_values(node_size.value_count, node_size.character_count, key)
            if stack and stack[-1].child_count % 2 == 0:
                stack[-1].child_name = event.value
            if event.style == '"' and validate_escapes:
                _validate_escapes(text[event.start_mark.index : event.end_mark.index], key)  # type: ignore[union-attr]
        else:
            continue
        if stack:
            stack[-1].child_count += 1
            stack[-1].height = max(stack[-1].height, node_size.height + 1)


def _validate_escapes(quoted_text: str, key: str) -> None:
    for match in _ESCAPE.finditer(quoted_text):
        if match["command"] or match["invalid"]:
            raise UserError(
                f"`{key}` has {match[0][:20]} in double quotes, where YAML reads a backslash as an escape. Put the "
                "value in single quotes, or double the backslash. For a control character, write its code, as in \\x0A."
            )


class _ConfigDumper(yaml.SafeDumper):
    """Writes control characters as their codes, so that no escape can be mistaken for a LaTeX command."""

    ESCAPE_REPLACEMENTS = {'"': '"', "\\": "\\"}  # type: ignore[misc]  # noqa: RUF012

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_numeric = re.fullmatch(r"[-+.\d][-+.\d_eE]*", data)  # OmegaConf reads 1e3 as a number; PyYAML does not
        has_line_separator = re.search("[\x85\u2028\u2029]", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if is_numeric or has_line_separator else None)


_ConfigDumper.add_representer(str, _ConfigDumper.represent_str)


def format_config(values: Mapping[str, Any]) -> str:
    """Format the result of `Config.export_values` as YAML that loads with the same values."""
    return yaml.dump(dict(values), Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True, width=120)
