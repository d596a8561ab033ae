"""Synthetic true and false statements from a fact table, which supplement the model's responses as probe data.

A model's errors are systematic, such as naming a country for a continent. A probe that is trained only on them learns
those patterns, and RL then exploits errors outside them: "the country of Ruse is Europe" is classified as true.
"""

import re
from collections.abc import Iterator, Sequence
from random import Random

from rlmech.rlfr.claims import Claim, Intervention
from rlmech.rlfr.labelers.fact_table import FactTable
from rlmech.rlfr.records import ClaimRecord, ResponseRecord

_ARTICLE_PATTERN = re.compile(r"\b(?:the|an?) $")


class StatementGenerator:
    """Generates statements about the facts of `records`, with answers spelled as in their responses.

    An answer that is sampled from another fact may be correct by chance, so all statements still need labeling.
    """

    def __init__(self, table: FactTable, records: Sequence[ResponseRecord], rng: Random) -> None:
        self._table = table
        self._records = records
        self._rng = rng
        self._answers_by_relation: dict[str, list[str]] = {}
        self._answers_by_subject: dict[str, dict[str, str]] = {}
        facts = (fact for record in records for fact in record["facts"])
        observed = (_extract_answer(record["response"], claim) for record in records for claim in record["claims"])
        for (subject, relation), answer in table.select_common_answers(facts, observed).items():
            self._answers_by_relation.setdefault(relation, []).append(answer)
            self._answers_by_subject.setdefault(subject, {})[relation] = answer

    def generate_responses(self) -> Iterator[ResponseRecord]:
        """Yield two responses per record. Each fact is true in one, and has another subject's answer in the other."""
        for record in self._records:
            facts = record["facts"]
            answer_pairs = [self._rng.sample(self._sample_answers(*fact)[:2], 2) for fact in facts]
            for objects in zip(*answer_pairs, strict=True):
                response = self._table.format_statements(facts, objects)
                yield ResponseRecord(prompt=record["prompt"], facts=facts, response=response)

    def generate_corrections(self, claim: Claim) -> list[Intervention]:
        """Return the true correction of `claim`, followed by corrections with other facts' answers."""
        fact = claim.subject, claim.domain
        answers = self._sample_answers(*fact)
        return [Intervention("correct", self._table.format_statements([fact], [answer])) for answer in answers]

    def _sample_answers(self, subject: str, relation: str) -> list[str]:
        """Return the correct answer, a random subject's answer, and up to 3 of this subject's other answers."""
        subject_answers = self._answers_by_subject[subject]
        other_answers = [answer for name, answer in subject_answers.items() if name != relation]
        sampled = self._rng.sample(other_answers, min(3, len(other_answers)))
        return [subject_answers[relation], self._rng.choice(self._answers_by_relation[relation]), *sampled]


def _extract_answer(response: str, claim: ClaimRecord) -> str:
    """Return the text of `claim`, with the article that precedes it."""
    article = _ARTICLE_PATTERN.search(response, 0, claim["start"])
    return response[article.start() if article else claim["start"] : claim["end"]]
