"""The tasks that a run fixed, and those that regressed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from runs.evidence.pairing import Change, Kind, Pair, Pairing, changed_pairs, changes_of, illustrated, pair
from runs.evidence.record import ResultLine
from runs.evidence.sides import Side, split_key
from runs.models import Document, Run
from runs.protocol.vocabulary import Phase
from runs.queries.comparison import comparison_of
from runs.queries.results import results_of

PAIRS_IN_A_DOCUMENT = 1000
_COUNTS = f"{Document.CURRENT}changes.json"


@dataclass(frozen=True)
class Scoring:
    """One phase of one run, as a side of a comparison."""

    run: Run
    phase: Phase
    # False drops the names of environments, to pair with a run that has none.
    named: bool = True

    def side(self) -> Side:
        return Side(self.results(), last_look=self.phase == Phase.EVALUATION)

    def results(self, pairs: list[Pair] | None = None) -> Iterator[ResultLine]:
        rows = results_of(self.run, self.phase, None if pairs is None else [split_key(each.key)[1] for each in pairs])
        return rows if self.named else (row.model_copy(update={"environment": None}) for row in rows)


@dataclass(frozen=True)
class Changes:
    before: Scoring
    after: Scoring
    pairing: Pairing

    def counts(self) -> dict[Kind, int]:
        return {kind: len(changed_pairs(self.pairing, kind)) for kind in get_args(Kind)}

    def page(self, kind: Kind, start: int, size: int) -> list[Change]:
        pairs = changed_pairs(self.pairing, kind)[start : start + size]
        return changes_of(self.pairing, pairs, self.before.results(pairs), self.after.results(pairs))


@dataclass(frozen=True)
class KeptChanges:
    """The same for one run's own comparison, from what its latest check kept, so that no view pairs every task."""

    before: Scoring
    after: Scoring
    totals: dict[Kind, int]

    def counts(self) -> dict[Kind, int]:
        return self.totals

    def page(self, kind: Kind, start: int, size: int) -> list[Change]:
        run = self.after.run
        pairs, comparison = _kept_pairs(run, kind, start, size), run.evidence.comparison
        last_look = (row for row in self.after.results(pairs) if row.step == comparison["step"])
        return illustrated(pairs, self.before.results(pairs), last_look, comparison["measure"] == "reward")


def changes_in(run: Run) -> Changes | KeptChanges | None:
    """None while the run's comparison has no figures."""
    if not comparison_of(run)["pairs"]:
        return None
    before, after = Scoring(run, Phase.BASELINE), Scoring(run, Phase.EVALUATION)
    if counts := run.documents.filter(path=_COUNTS).first():
        return KeptChanges(before, after, json.loads(bytes(counts.content)))
    # Sealed before changes were kept. Its next whole check keeps them.
    return Changes(before, after, pair(before.side(), after.side()))


def change_documents(pairing: Pairing | None) -> dict[str, bytes]:
    """What `KeptChanges` reads, by path."""
    if pairing is None:
        return {}
    documents, counts = {}, {}
    for kind in get_args(Kind):
        pairs = changed_pairs(pairing, kind)
        counts[kind] = len(pairs)
        for start in range(0, len(pairs), PAIRS_IN_A_DOCUMENT):
            documents[_path(kind, start)] = json.dumps(pairs[start : start + PAIRS_IN_A_DOCUMENT]).encode()
    return documents | {_COUNTS: json.dumps(counts).encode()}


def _kept_pairs(run: Run, kind: Kind, start: int, size: int) -> list[Pair]:
    skipped = start % PAIRS_IN_A_DOCUMENT
    paths = [_path(kind, first) for first in range(start - skipped, start + size, PAIRS_IN_A_DOCUMENT)]
    kept = dict(run.documents.filter(path__in=paths).values_list("path", "content"))
    pairs = [each for path in paths if path in kept for each in json.loads(bytes(kept[path]))]
    return [Pair(*each) for each in pairs[skipped : skipped + size]]


def _path(kind: Kind, start: int) -> str:
    return f"{Document.CURRENT}{kind}-from-{start}.json"
