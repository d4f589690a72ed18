"""Long lists of runs. Nothing is joined before the sort, so only the runs of one page have their results read."""

from uuid import UUID

from runs.models import Evidence, PhaseTally, Run
from teams.models import User

# As text, since `prefetch_related` takes longer to build these than Postgres does to answer.
_RUNS = """
    SELECT run.*, creator.username
    FROM runs_run AS run LEFT JOIN teams_user AS creator ON creator.id = run.created_by_id WHERE run.id = ANY(%s)
"""
_EVIDENCE = "SELECT run_id, comparison, omitted FROM runs_evidence WHERE run_id = ANY(%s)"
# OFFSET keeps Postgres to the index. With a few thousand runs it would sooner read the whole table.
_TALLIES = """
    SELECT tally.*
    FROM unnest(%s::uuid[]) AS run, LATERAL (SELECT * FROM runs_phasetally WHERE run_id = run OFFSET 0) AS tally
"""


def whole_runs(ids: list[UUID]) -> list[Run]:
    """In that order, each with its creator's name. Sorting ids and then reading these beats sorting whole rows."""
    runs = {run.id: run for run in Run.objects.raw(_RUNS, [ids])}
    names = {run.created_by_id: vars(run)["username"] for run in runs.values() if run.created_by_id}
    creators = {key: User.from_db(None, ["id", "username"], [key, name]) for key, name in names.items()}
    for run in runs.values():
        Run.created_by.field.set_cached_value(run, creators.get(run.created_by_id or 0))
    return [runs[key] for key in ids]


def load_results(runs: list[Run]) -> list[Run]:
    """Gives each run its evidence and its tallies, as `runs_of` would."""
    ids = [run.id for run in runs]
    evidence = {each.run_id: each for each in Evidence.objects.raw(_EVIDENCE, [ids])}
    tallies: dict[UUID, list[PhaseTally]] = {key: [] for key in ids}
    for tally in PhaseTally.objects.raw(_TALLIES, [ids]):
        tallies[tally.run_id].append(tally)
    for run in runs:
        # None is kept too, so that asking for evidence that is not there makes no query.
        Run.evidence.related.set_cached_value(run, evidence.get(run.id))
        run.listed_tallies = tallies[run.id]
    return runs
