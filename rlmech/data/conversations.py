"""Converts conversations in OpenAI's and ShareGPT's layouts to chat messages."""

import re
from typing import Any

from rlmech.data.values import RowError

SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **{role: role for role in ("system", "user", "assistant", "tool")},
}
SERIALIZED_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a list that starts with a turn in either layout."""
    first_item = value[0] if isinstance(value, list) and value else None
    return isinstance(first_item, dict) and ("role" in first_item or "from" in first_item)


def parse_conversation(turns: list[Any], location: str, name: str, system_prompt: Any = None) -> list[dict[str, Any]]:
    """Convert `turns` to messages with a `role` and a text `content`.

    Args:
        turns: Objects with `role` and `content`, or with ShareGPT's `from` and `value`.
        location: The row, for error messages.
        name: The column, for error messages.
        system_prompt: The row's `system` column, which ShareGPT's layout uses in place of a system turn.

    >>> parse_conversation([{"from": "human", "value": "Hi"}], "line 1", "messages")
    [{'role': 'user', 'content': 'Hi'}]
    """
    messages = [_parse_turn(turn, location, name) for turn in turns]
    has_system_prompt = isinstance(system_prompt, str) and system_prompt.strip()
    if has_system_prompt and turns and "role" not in turns[0] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def _parse_turn(turn: Any, location: str, name: str) -> dict[str, Any]:
    match turn:
        case {"role": str(role), "content": str()}:
            return turn | {"role": SHAREGPT_ROLES.get(role.lower(), role)}
        case {"role": str(), "content": list(parts)}:
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
                raise RowError(location, f"a turn of the {name} has a content part that is not text")
            return _parse_turn(turn | {"content": "".join(part["text"] for part in parts)}, location, name)
        case {"role": "assistant", "tool_calls": [_, *_]} if turn.get("content") is None:
            return turn | {"content": ""}
        case {"from": str(speaker), "value": str(content)}:
            if speaker.lower() not in SHAREGPT_ROLES:
                raise RowError(location, f"a turn of the {name} is from {speaker[:40]!r}. Use human, gpt or system")
            return {"role": SHAREGPT_ROLES[speaker.lower()], "content": content}
    raise RowError(
        location, f"every turn of the {name} needs a `role` and a `content` (or `from` and `value`), as text"
    )
