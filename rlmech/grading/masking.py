"""Replaces each quantity in a text by a one-character mask.

Punctuation inside a formula then splits no sentence or clause, and patterns can match the words around a quantity:
"So, Mia has 19 apples left in her 2 baskets." becomes "So, Mia has ① apples left in her ② baskets."
"""

import re

_FIRST_MASK = 0xE000  # Unicode's private use area, which has 6,400 code points
MASK_REGEX = "[\ue000-\uf8ff]"
_QUANTITY = re.compile(
    r"""\$\$(.{1,400}?)\$\$ | \\\[(.{1,400}?)\\\] | \\\((.{1,400}?)\\\)
    | (?<![\\\d])\$(?!\d)((?:\\.|[^$\\\n]){1,400}+)\$
    | (?<!\\)\$(\d(?:\\.|[^$\\\n]){0,400}+)(?<![\s=+*/(x-])\$(?![\d.]?\d)  # a formula, not two prices
    | ((?<![A-Za-z\d_./^])(?:(?<![)%])[-−])?(?:\\?[$€£]-?)?(?:\.?\d|\\(?:d?frac|sqrt|pi)|[√π])
       (?:[\w^{}\\/%°√]|[.,:](?=\d)|(?<=[{^e])-(?=\d)|\ ?[x×*]\ ?(?=10\^))*+
       (?:\ \d+/\d+|\ (?:thousand|[mb]illion|percent)\b)?)""",
    re.VERBOSE | re.DOTALL,
)
_NUMBERING = re.compile(r"^[#* ]*+\d{1,2}[.)] (?=\S)|^ *[-*] |\b[Ss]tep \d+", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!Mr\.)(?<!Mrs\.)(?<!Ms\.)(?<!Dr\.)\s+|\n")


class MaskedText:
    """The masked `sentences` of a text of a few thousand characters, and the `quantities` that the masks replace.

    List numbers and bullets are removed.

    >>> text = MaskedText("1. She pays $5. Then $x = 2.$")
    >>> [text.restore_quantities(sentence) for sentence in text.sentences], list(text.quantities.values())
    (['She pays $5.', 'Then x = 2.'], ['$5', 'x = 2'])
    """

    def __init__(self, text: str) -> None:
        self.quantities: dict[str, str] = {}
        text = _NUMBERING.sub("", re.sub(rf"(?:[^\S\n]|{MASK_REGEX})+", " ", text))
        masked = _QUANTITY.sub(self._mask_quantity, text)
        masked = re.sub(r"(:\**+|=|\bis)\s+", r"\1 ", masked)  # a sentence continues on the next line after these
        self.sentences = [line.strip() for line in _SENTENCE_END.split(masked) if line.strip()]

    def restore_quantities(self, masked: str) -> str:
        """Replace each mask in `masked` by its quantity."""
        return re.sub(MASK_REGEX, lambda mask: self.quantities[mask[0]], masked)

    def _mask_quantity(self, quantity: re.Match[str]) -> str:
        mask = chr(_FIRST_MASK + len(self.quantities))
        formula = quantity[quantity.lastindex or 0].strip()
        self.quantities[mask] = formula.rstrip(".,")
        return f"{mask}." if formula.endswith(".") else mask
