from decimal import Decimal

from runs.models import Run


def ancestors(run: Run, *, deleted: bool = False) -> list[Run]:
    """The runs that this one resumes, oldest first."""
    line: list[Run] = []
    while run.parent:
        run = run.parent
        line.insert(0, run)
    return [each for each in line if deleted or not each.deleted_at]


def line_cost(run: Run) -> Decimal | None:
    """What this run and all that it resumes have cost."""
    costs = [each.cost for each in (*ancestors(run, deleted=True), run) if each.cost is not None]
    return sum(costs, Decimal(0)) if run.cost is not None else None
