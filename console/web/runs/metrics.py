from uuid import UUID

from django.http import HttpResponse
from django.views.decorators.http import require_GET

from console.web.access import MemberRequest, member_required
from console.web.runs.address import paged, search_text
from console.web.runs.layout import progress_poll, render_tab
from console.web.runs.plots import metric_charts
from runs.queries.access import get_run

SERIES_ON_A_PAGE = 36
# The console may share its cores with the job, so a page of many charts is drawn less often.
POLL_MS_PER_CHART = 100


@require_GET
@member_required()
def metrics(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    series = run.metric_series.filter(name__icontains=search_text(request)).order_by("name", "phase")
    page = paged(request, series, SERIES_ON_A_PAGE, unique=True)
    poll = progress_poll(run, every_ms=POLL_MS_PER_CHART * len(page["rows"]))
    return render_tab(request, run, "runs/metrics.html", page | poll | {"charts": metric_charts(page["rows"])})
