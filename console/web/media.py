"""The images and audio that pages show."""

from django.http.response import HttpResponseBase
from django.views.decorators.http import require_GET

from console.downloads import media_response
from console.web.access import MemberRequest, member_required


@require_GET
@member_required()
def media_file(request: MemberRequest, sha256: str) -> HttpResponseBase:
    return media_response(request.member, sha256, request.headers.get("Range", ""))
