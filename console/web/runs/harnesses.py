from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET

from console.web.access import MemberRequest, member_required
from recipes.queries.harnesses import known_harnesses


@require_GET
@member_required()
def harnesses(request: MemberRequest) -> HttpResponse:
    return render(request, "runs/harnesses.html", {"harnesses": known_harnesses()})
