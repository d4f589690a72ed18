"""Long lists of runs. Nothing is joined before the sort, so only the runs of one page have their results read."""

from collections.abc import Iterable, Sequence
from uuid import UUID

from django.db.models import JSONField
from msgspec.json import decode

from runs.models import Evidence, PhaseTally, Run
from teams.models import User
from teams.rows import columns_of, fetch, names_of, stored

# As text, since `prefetch_related` takes longer to build these than Postgres does to answer.
_RUNS = """
    SELECT creator.id, creator.username, {columns}
    FROM runs_run AS run LEFT JOIN teams_user AS creator ON creator.id = run.created_by_id WHERE run.id = ANY(%s)
"""
_JSON_COLUMNS = frozenset(field.attname for field in Run._meta.fields if isinstance(field, JSONField))
_HEADLINE = ", ".join(f"{key} jsonb" for key in Evidence.HEADLINE)
_EVIDENCE = f"""
    SELECT run_id, omitted, row_to_json(headline)::text
    FROM runs_evidence, jsonb_to_record(comparison) AS headline({_HEADLINE}) WHERE run_id = ANY(%s)
"""
# OFFSET keeps Postgres to the index. With a few thousand runs it would sooner read the whole table.
_TALLIES = f"""
    SELECT run_id, {columns_of(PhaseTally)} FROM unnest(%s::uuid[]) AS run,
        LATERAL (SELECT * FROM runs_phasetally WHERE run_id = run OFFSET 0) AS runs_phasetally
"""


def whole_runs(ids: list[UUID], only: Sequence[str] | None = None) -> list[Run]:
    """In that order, each with its creator's name. Sorting ids and then reading these beats sorting whole rows."""
    names = [field.attname for field in Run._meta.fields if only is None or field.name in ("id", *only)]
    query = _RUNS.format(columns=", ".join(f"run.{name}" for name in names))
    encoded, runs = _JSON_COLUMNS.intersection(names), {}
    for creator_id, username, *values in fetch(query, [_array(ids)]):
        creator = stored(User, ("id", "username"), (creator_id, username)) if creator_id else None
        run = stored(Run, names, values, created_by=creator)
        for name in encoded:
            if text := getattr(run, name):
                setattr(run, name, decode(text))
        runs[run.id] = run
    return [runs[key] for key in ids if key in runs]


def load_results(runs: list[Run]) -> list[Run]:
    """Gives each run its tallies, and what a list shows of its evidence. The rest of that is read when asked for."""
    ids = _array(run.id for run in runs)
    evidence = {
        key: stored(Evidence, ("run_id", "omitted", "headline"), (key, decode(omitted), decode(headline)))
        for key, omitted, headline in fetch(_EVIDENCE, [ids])
    }
    tallies: dict[UUID, list[PhaseTally]] = {run.id: [] for run in runs}
    for key, *values in fetch(_TALLIES, [ids]):
        tallies[key].append(stored(PhaseTally, names_of(PhaseTally), values))
    for run in runs:
        # None is kept too, so that asking for evidence that is not there makes no query.
        Run.evidence.related.set_cached_value(run, evidence.get(run.id))
        run.listed_tallies = tallies[run.id]
    return runs


def _array(ids: Iterable[UUID]) -> str:
    """The driver would look at each id's type, and quote each."""
    return "{" + ",".join(key.hex for key in ids) + "}"
