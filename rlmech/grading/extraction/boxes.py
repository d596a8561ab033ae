r"""Finds `\boxed{...}` in one pass over a text."""

import re
from typing import NamedTuple

_TOKEN = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>-?\d+(?:\.\d+)?|[A-Za-z]\b)|\\[{}]|[{}]")


class Box(NamedTuple):
    """A box at `text[start:end]`."""

    start: int
    end: int
    content: str | None  # None if the closing brace is missing


def find_boxes(text: str) -> list[Box]:
    r"""Return the outermost boxes of `text`, in order.

    >>> [box.content for box in find_boxes(r"\boxed{\frac{1}{2}}, \boxed 5, \boxed{3")]
    ['\\frac{1}{2}', '5', None]
    """
    boxes = []
    start = content_start = depth = 0
    for token in _TOKEN.finditer(text):
        if depth == 0:
            if token["box"]:
                start, content_start = token.span()
                depth = 1
            elif token["bare"]:
                boxes.append(Box(token.start(), token.end(), token["bare"]))
        elif token[0] == "{" or token["box"]:
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if depth == 0:
                boxes.append(Box(start, token.end(), text[content_start : token.start()].strip()))
    if depth > 0:
        boxes.append(Box(start, len(text), None))
    return boxes
