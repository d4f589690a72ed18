"""What `heldout demo` does once its console is up. Import it once Django is loaded."""

import contextlib
import time
from decimal import ROUND_UP, Decimal
from typing import Any
from uuid import UUID

from django.db import OperationalError
from django.urls import reverse
from django.utils.html import strip_tags
from rich.console import Console

from console.services.access import sign_in_link
from console.services.folder import ServiceError
from console.services.stack import Stack
from console.templatetags.figures import duration, money, points, rate
from recipes.actions.launch import launch, qualify
from recipes.definition import QUICKSTART, Recipe, find_recipe
from recipes.queries.availability import availability_of
from runs.models import Run
from runs.protocol.vocabulary import UNFINISHED, Status
from runs.queries.comparison import comparison_of
from runs.queries.progress import progress_of, seconds_left
from runs.queries.workers import waiting_for
from teams.actions.teams import first_owner
from teams.models import Membership
from teams.refusals import Refused

MAX_HOURS = 10
POLL_SECONDS = 1.0
# Where the output is a file or a pipe, and a line cannot be drawn over.
LINE_SECONDS = 10.0


def run_quickstart(stack: Stack, price_per_hour: Decimal, settings: dict[str, int | None]) -> bool:
    """Whether the run ended with a verdict."""
    owner, recipe = first_owner(), find_recipe(QUICKSTART)
    assert recipe
    limit = max(price_per_hour * MAX_HOURS, Decimal(1)).quantize(Decimal("0.01"), ROUND_UP)
    limits = {"spending_limit": str(limit), "time_limit": MAX_HOURS * 3600}
    try:
        if not _qualified(stack, owner, recipe):
            return False
        run = launch(owner, {"recipe": recipe.id, "settings": settings, **limits})
    except Refused as refusal:
        raise ServiceError(refusal.message) from None
    _say(f"Training has been launched. This link signs you in, once, and shows it live:\n\n  {_link(owner, run)}\n")
    return _report(stack, _follow(stack, run.id))


def _qualified(stack: Stack, owner: Membership, recipe: Recipe) -> bool:
    if availability_of(recipe).available:
        return True
    run = qualify(owner, recipe)
    _say(f"Qualifying {recipe.id} with a small real run. The first one also downloads {recipe.model.id}.")
    run = _follow(stack, run.id)
    if reason := availability_of(recipe).reason:
        _say(f"{recipe.id} is not available. {reason}\nThis link signs you in, once, and shows the run:\n")
        _say(f"  {_link(owner, run)}\n")
    return reason is None


def _follow(stack: Stack, run_id: UUID) -> Run:
    terminal, next_line = Console(), 0.0
    with terminal.status("") as status:
        while True:
            # The database may be away for a moment; `serve` brings it back.
            with contextlib.suppress(OperationalError):
                run = Run.objects.prefetch_related("phase_tallies").get(pk=run_id)
                # A lost run may never deliver the rest of its events.
                if run.concluded_at or run.status == Status.LOST:
                    return run
                if terminal.is_terminal:
                    status.update(terminal.render_str(_progress(run), markup=False, highlight=False))
                elif time.monotonic() >= next_line:
                    _say(f"  {_progress(run)}")
                    next_line = time.monotonic() + LINE_SECONDS
            stack.serve(POLL_SECONDS)


def _progress(run: Run) -> str:
    if run.status not in UNFINISHED:
        return "Checking the saved evidence"
    begun = [each for each in progress_of(run) if each.tally]
    if not begun:
        return waiting_for(run) or "Loading the model"
    now, left = begun[-1], seconds_left(run)
    remaining = f", about {duration(left)} left" if left and left >= 1 else ""
    return f"{now.phase.capitalize()}: {now.done:,} of {now.planned:,} attempts{remaining}"


def _report(stack: Stack, run: Run) -> bool:
    if run.status != Status.SUCCEEDED:
        _say(f"The run ended as {run.status}, so there is no verdict. Reason: {run.reason}")
        return False
    for each in progress_of(run):
        _say(f"{each.phase.capitalize() + ':':<12}{strip_tags(rate(each.tally))}")
    comparison = comparison_of(run)
    _say(f"Cost:       {money(run.cost)}\n\n{_verdict(comparison)}")
    _say(f"The comparison: {stack.url}{reverse('comparison', kwargs={'run_id': run.id})}\n")
    return comparison["verdict"] != "unavailable"


def _verdict(comparison: dict[str, Any]) -> str:
    if comparison["verdict"] == "unavailable":
        return f"Verdict: unavailable ({comparison['reason']})"
    low, high = comparison["interval"]
    return (
        f"Verdict: {comparison['verdict']} ({comparison['trust']}) on {comparison['pairs']:,} held-out tasks\n"
        f"{comparison['fixed']:,} fixed and {comparison['regressed']:,} regressed: "
        f"{points(comparison['difference'])} points, 95% interval {points(low)} to {points(high)}, "
        f"p = {comparison['p_value']:.2g}"
    )


def _link(owner: Membership, run: Run) -> str:
    return sign_in_link(owner, reverse("run", kwargs={"run_id": run.id}))


def _say(text: str) -> None:
    print(text, flush=True)
