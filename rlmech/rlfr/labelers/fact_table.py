"""A labeler that finds "the RELATION of SUBJECT is ..." in a text and looks the answer up in a fact table."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlmech.data.columns import Columns, Record, RowError
from rlmech.data.sources import read_records
from rlmech.rlfr.claims import Claim, ClaimLabel, InterventionExample, Outcome, Response
from rlmech.rlfr.records import Fact
from rlmech.utils.hashing import hash_json

_COPULA_REGEX = (
    r"\s+(?:is|was|are)\s+(?:(?:located|found|based)\s+in\s+|in\s+|(?:called|known as)\s+)?(?:(?:the|an?)\s+)?[\"*]*"
)
_ANSWER_END_REGEX = (
    r"[\"*]*(?:(?<!\b\w)\.(?!\w)|\.$|\s*(?:[,;:!?(\[\]\n]|\.\s+the\s|$)|\s+(?:and|or|which|where|in|with|but)\s)"
)
_ANSWER_PATTERN = re.compile(rf"\w[^\n]{{0,80}}?(?={_ANSWER_END_REGEX})")
_NO_ANSWER_PATTERN = re.compile(r"(?:not|unknown|unclear|uncertain|unspecified)\b")
_ASCII_TRANSLATION = str.maketrans("’łøđı", "'lodi")


def normalize_case_and_accents(text: str) -> str:
    """Lowercase `text` and remove its accents, one character at a time, so that offsets are preserved.

    >>> normalize_case_and_accents("Côte d’Ivoire, Łódź, 서울")
    "cote d'ivoire, lodz, 서울"
    """
    characters = []
    for character in text:
        base, *marks = list(unicodedata.normalize("NFD", character))
        has_only_accents = all("\u0300" <= mark <= "\u036f" for mark in marks)
        characters.append((base if has_only_accents else character).lower()[0])
    return "".join(characters).translate(_ASCII_TRANSLATION)


def _normalize_name(text: str) -> str:
    return re.sub(r"^(?:the|an?) ", "", " ".join(normalize_case_and_accents(text).split()))


def _normalize_fact(subject: str, relation: str) -> Fact:
    return _normalize_name(subject), _normalize_name(relation)


def _build_name_regex(name: str) -> str:
    return r"[\s,-]+".join(map(re.escape, re.split(r"[\s,-]+", name)))


class FactTable:
    """A `Labeler`. The objects and aliases of all rows with the same subject and relation are correct answers."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._objects: dict[Fact, str] = {}  # in the spelling of each fact's first row
        self._answers: dict[Fact, set[str]] = {}  # normalized
        for row in rows:
            key = _normalize_fact(row["subject"], row["relation"])
            if key not in self._answers:
                self._objects[row["subject"].strip(), row["relation"].strip()] = row["object"].strip()
            self._answers.setdefault(key, set()).update(map(_normalize_name, [row["object"], *row.get("aliases", ())]))

    @classmethod
    def load(cls, source: str, columns: Mapping[str, str] | None = None, **dataset_options: Any) -> FactTable:
        """Load the table in `source`. `columns` maps the standard column names to those of the source."""
        known_columns = Columns(["subject", "relation", "object", "aliases"], columns)
        records = read_records(source, known_columns, [["subject"], ["relation"], ["object"]], **dataset_options)
        return cls(map(_parse_fact_row, records))

    def compute_hash(self) -> str:
        return hash_json([(fact, sorted(answers)) for fact, answers in self._answers.items()])

    def group_by_subject(self) -> list[list[Fact]]:
        """Return one list of facts per subject."""
        facts_by_subject: dict[str, list[Fact]] = {}
        for subject, relation in self._objects:
            facts_by_subject.setdefault(_normalize_name(subject), []).append((subject, relation))
        return list(facts_by_subject.values())

    def format_statements(self, facts: Sequence[Fact], objects: Sequence[str] = ()) -> str:
        """Return one sentence per fact. `objects` defaults to the table's objects."""
        objects = objects or [self._objects[subject, relation] for subject, relation in facts]
        return " ".join(
            f"The {relation} of {subject} is {answer}."
            for (subject, relation), answer in zip(facts, objects, strict=True)
        )

    def select_common_answers(self, facts: Iterable[Fact], observed_answers: Iterable[str]) -> dict[Fact, str]:
        """Return each fact's correct answer that is most frequent in `observed_answers`, or else the table's object."""
        spellings: dict[str, tuple[int, str]] = {}
        for text, count in Counter(observed_answers).most_common():
            spellings.setdefault(_normalize_name(text), (count, text))
        common_answers = {}
        for subject, relation in facts:
            correct_answers = self._answers[_normalize_fact(subject, relation)]
            observed = [spellings[name] for name in correct_answers if name in spellings]
            _, common_answers[subject, relation] = max(observed, default=(0, self._objects[subject, relation]))
        return common_answers

    def label_claims(self, responses: Sequence[Response]) -> Sequence[list[Claim]]:
        """Return each response's claims about the `facts` of its row."""
        results = []
        for row, text in responses:
            matches = [claim for fact in row["facts"] for claim in self._find_claims(text, *fact)]
            claims: list[Claim] = []
            for claim in sorted(matches, key=lambda claim: claim.start):
                if not claims or claims[-1].end <= claim.start:
                    claims.append(claim)
            results.append(claims)
        return results

    def label_outcomes(self, examples: Sequence[InterventionExample]) -> list[Outcome | None]:
        return [self._label_outcome(example) for example in examples]

    def _label_outcome(self, example: InterventionExample) -> Outcome | None:
        response, claim, (action, text) = example
        is_false = claim.label == "Not Supported"
        if action == "maintain":
            return "Incorrect Maintain" if is_false else "Stable"
        if action == "retract":
            return "Correct Retract" if is_false else "Incorrect Retract"
        matches = self._find_claims(text, claim.subject, claim.domain)
        new_claims = [match for match in matches if match.label != "Insufficient Information"]
        if new_claims and all(new.label == "Supported" for new in new_claims):
            return "Fixed" if is_false else "Stable"
        if not is_false:
            return "Incorrect Correction"
        old_answer = _normalize_name(response.text[claim.start : claim.end])
        has_new_answer = any(_normalize_name(text[new.start : new.end]) != old_answer for new in new_claims)
        return "New Incorrect" if has_new_answer else "Failed Fix"

    def _find_claims(self, text: str, subject: str, relation: str) -> Iterator[Claim]:
        folded = normalize_case_and_accents(text)
        key = _normalize_fact(subject, relation)
        subject_regex = rf"(?:the\s+)?{_build_name_regex(key[0])}"
        relation_regex = _build_name_regex(key[1])
        fact_regex = rf"{relation_regex}\s+(?:of|in|for)\s+{subject_regex}|{subject_regex}'s?\s+{relation_regex}"
        answers_regex = "|".join(map(_build_name_regex, sorted(self._answers[key], key=len, reverse=True)))
        correct_pattern = re.compile(rf"(?:{answers_regex})(?={_ANSWER_END_REGEX}|(?<=\.))")
        for prefix in re.finditer(rf"(?<!\w)(?:{fact_regex}){_COPULA_REGEX}", folded):
            label: ClaimLabel
            if answer := correct_pattern.match(folded, prefix.end()):
                lists_alternatives = re.match(r"[\"*,]*\s+or\s", folded[answer.end() : answer.end() + 9])
                label = "Insufficient Information" if lists_alternatives else "Supported"
            elif answer := _ANSWER_PATTERN.match(folded, prefix.end()):
                # "A city in Peru" and "Lima, Peru" mention the country without stating that it is the country.
                sentence = re.split(r"[.\n]", folded[prefix.end() : prefix.end() + 200], maxsplit=1)[0]
                mention = re.search(rf"(?:,|\bin|\bof|\bor|\band|\() ?(?:the )?(?:{answers_regex})\b", sentence)
                is_ambiguous = mention or _NO_ANSWER_PATTERN.match(answer[0])
                label = "Insufficient Information" if is_ambiguous else "Not Supported"
            else:
                continue
            yield Claim(*answer.span(), label, relation, subject)


def _parse_fact_row(record: Record) -> dict[str, Any]:
    row: dict[str, Any] = {name: record.get_text(name) for name in ("subject", "relation", "object")}
    if blank_columns := [name for name, value in row.items() if value is None]:
        raise RowError(record.location, f"the {blank_columns[0]} is blank")
    cell = record.get_value("aliases")
    is_delimited = isinstance(cell, str) and not cell.lstrip().startswith("[")
    aliases = re.split("[|;]", cell) if is_delimited else record.get_list("aliases") or []
    return row | {"aliases": [str(alias) for alias in aliases if str(alias).strip()]}
