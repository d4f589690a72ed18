"""The tasks that a run fixed, and those that regressed."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import get_args

from django.db.models import TextField
from django.db.models.fields.json import KeyTextTransform
from django.db.models.functions import Left

from runs.evidence.changes import Change, Kind, changed_pairs, changes_of
from runs.evidence.pairing import Pair, Pairing, pair
from runs.evidence.record import ResultLine
from runs.evidence.sides import Side
from runs.models import Document, Run
from runs.protocol.vocabulary import Phase
from runs.queries.comparison import comparison_of
from runs.queries.results import results_of

REPLY_CHARACTERS = 300
PAIRS_IN_A_DOCUMENT = 1000
_COUNTS = f"{Document.CURRENT}changes.json"


@dataclass(frozen=True)
class Scoring:
    """One phase of one run, as a side of a comparison."""

    run: Run
    phase: Phase

    def side(self) -> Side:
        return Side(results_of(self.run, self.phase), last_look=self.phase == Phase.EVALUATION)

    def results(self, task_ids: list[str], last_step: int | None) -> Iterator[ResultLine]:
        """The attempts at these tasks that were compared."""
        rows = results_of(self.run, self.phase, task_ids)
        return (row for row in rows if self.phase != Phase.EVALUATION or row.step == last_step)

    def replies(self, seqs: list[int]) -> dict[int, str | None]:
        """How each of these attempts' replies begins, where traces were kept."""
        start = Left(KeyTextTransform("output", "trace__content"), REPLY_CHARACTERS, output_field=TextField())
        return dict(self.run.attempts.filter(seq__in=seqs).values_list("seq", start))


@dataclass(frozen=True)
class Changes:
    before: Scoring
    after: Scoring
    counts: dict[Kind, int]
    # So many of the changed pairs of one kind, from a place in their order.
    pairs: Callable[[Kind, int, int], list[Pair]]
    # Of each side's last look.
    steps: tuple[int | None, int | None]
    by_reward: bool

    def page(self, kind: Kind, start: int, size: int) -> list[Change]:
        pairs = self.pairs(kind, start, size)
        task_ids = [each.task_id for each in pairs]
        before, after = self.before.results(task_ids, self.steps[0]), self.after.results(task_ids, self.steps[1])
        return changes_of(pairs, before, after, self.by_reward)


def changes_in(run: Run) -> Changes | None:
    """None while the run's comparison has no figures."""
    if not (comparison := comparison_of(run))["pairs"]:
        return None
    before, after = Scoring(run, Phase.BASELINE), Scoring(run, Phase.EVALUATION)
    if (counts := run.documents.filter(path=_COUNTS).first()) is None:
        # Sealed before the changes were kept. Its next whole check keeps them.
        return changes_between(before, after, pair(before.side(), after.side()))
    steps, by_reward = (None, comparison["step"]), comparison["measure"] == "reward"
    return Changes(before, after, json.loads(bytes(counts.content)), partial(_kept_pairs, run), steps, by_reward)


def changes_between(before: Scoring, after: Scoring, pairing: Pairing) -> Changes:
    changed = {kind: changed_pairs(pairing, kind) for kind in get_args(Kind)}
    return Changes(
        before,
        after,
        counts={kind: len(pairs) for kind, pairs in changed.items()},
        pairs=lambda kind, start, size: changed[kind][start : start + size],
        steps=(pairing.baseline.step, pairing.evaluation.step),
        by_reward=pairing.by_reward,
    )


def change_documents(pairing: Pairing | None) -> dict[str, bytes]:
    """What to keep beside a comparison, so that showing a few of its changes need not pair every task again."""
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
